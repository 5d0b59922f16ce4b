"""Where a pipeline cuts the loop's forward."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from autoparallel.graph.kinds import ACCUMULATORS
from autoparallel.graph.nodes import LOOP, SHARE, Node
from autoparallel.pipeline.chunks import floating_nodes
from autoparallel.planner.workload import Workload

_MOST_PLACES = 512


def balanced(costs: Sequence[float], chunks: int) -> list[int]:
    """How many units lie before each cut. The chunks' costs have the least sum of squares."""
    sums = np.cumsum([0.0, *costs])
    squares = np.where(np.tri(len(sums), dtype=bool), (sums[:, None] - sums) ** 2, np.inf)  # by end, then start
    best, starts = squares[:, 0], []
    for _ in range(chunks - 1):
        options = squares + best
        starts.append(options.argmin(1))
        best = options.min(1)
    cuts = [len(costs)]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return cuts[:0:-1]


class Cutter:
    """`places` are the positions at which a chunk may begin: no size that depends on data is in use there."""

    def __init__(self, workload: Workload) -> None:
        self._workload, graph = workload, workload.graph
        floating, held_until = floating_nodes(graph), -1
        self.places: list[int] = []
        for at, node in enumerate(graph.nodes):
            if node.time == LOOP and not node.backward and node not in floating:
                if at > held_until and node.kind not in (SHARE, *ACCUMULATORS):
                    self.places.append(at)
                for value in (value for value in node.values if not value.is_static):
                    readers = (graph.position[user] for user in graph.users[value] if not user.backward)
                    held_until = max(held_until, max(readers, default=-1))

    def cuts(self, chunks: int, seconds: Callable[[Node], float]) -> tuple[int, ...]:
        """Between segments, so that copies of a block stay alike, unless there are too few."""
        graph, index = self._workload.graph, self._workload.segments.index
        if chunks == 1 or not self.places:
            return (0,) * (chunks - 1)
        looped, starts, units = [node for node in graph.nodes if node.time == LOOP], list[int](), dict[int, int]()
        for at in self.places:
            if index[graph.nodes[at]] not in units:
                units[index[graph.nodes[at]]] = len(starts)
                starts.append(at)
        costs: dict[int, float] = defaultdict(float)
        if len(starts) >= chunks:
            for node in looped:
                costs[units.get(index[node], -1)] += seconds(node)
        else:
            starts = self.places[:: -(-len(self.places) // _MOST_PLACES)]
            for unit, (start, end) in enumerate(itertools.pairwise([*starts, len(graph.nodes)])):
                costs[unit] = sum(seconds(n) for n in graph.nodes[start:end] if n.time == LOOP and not n.backward)
        ends = [*starts, len(graph.nodes)]
        return tuple(ends[unit] for unit in balanced([costs[unit] for unit in range(len(starts))], chunks))
