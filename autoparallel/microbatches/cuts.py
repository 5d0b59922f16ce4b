"""Choose where a pipeline cuts the loop's forward into chunks."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from autoparallel.ir.nodes import ACCUMULATORS, LOOP, SHARE, Node
from autoparallel.microbatches.chunks import floating_nodes, is_sendable
from autoparallel.microbatches.loop import Order
from autoparallel.microbatches.timetable import pace
from autoparallel.search.workload import Workload

_MOST_PLACES = 1024
_UNSENDABLE = 1 << 80
_WORTH_MOVING = 0.01  # a cut must gain this share of a stage's cost: cutting inside a block costs compile time
_SPARE_SHARE = 0.02  # the share of a chunk's time that sending more than usual may take
_EARLY_WEIGHT = 1 + 1e-6  # breaks ties towards light first chunks, whose activations wait longest
_CHUNK_WEIGHT = 0.1  # an uneven chunk delays a few turns, and an uneven stage every microbatch


def balanced(costs: Sequence[float], stages: int, order: Order, usual: Sequence[int] | None = None) -> list[int]:
    """Return how many units lie before each cut, for units with these `costs`.

    The chunks are made even among the `usual` cuts, and then the stages, if that quickens the pipeline's pace.
    """
    everywhere = np.cumsum([0.0, *costs])
    allowed = sorted({0, *(range(len(costs)) if usual is None else usual), len(costs)})
    sums = everywhere[allowed]
    squares = np.where(np.tri(len(sums), dtype=bool), (sums[:, None] - sums) ** 2, np.inf)  # by end, then start
    best, starts = squares[:, 0], []
    for _ in range(stages * order.rounds - 1):
        options = squares + best * _EARLY_WEIGHT
        starts.append(options.argmin(1))
        best = options.min(1)
    edges = [len(sums) - 1]
    for start in reversed(starts):
        edges.append(int(start[edges[-1]]))
    even = [0, *(allowed[edge] for edge in reversed(edges))]
    owners = [order.stage_of(chunk, stages) for chunk in range(stages * order.rounds)]
    levelled = _levelled(list(even), everywhere, owners)
    if levelled == even:
        return even[1:-1]
    before, after = (pace(np.diff(everywhere[each]).tolist(), stages, order) for each in (even, levelled))
    return (levelled if after < (1 - _WORTH_MOVING) * before else even)[1:-1]


def _loads(edges: list[int], sums: np.ndarray, owners: Sequence[int]) -> np.ndarray:
    return np.bincount(owners, np.diff(sums[edges]))


def _levelled(edges: list[int], sums: np.ndarray, owners: Sequence[int]) -> list[int]:
    """Move one cut after another while that clearly lowers the stages' squared costs, and return the edges."""
    loads, has_moved = _loads(edges, sums, owners), True
    while has_moved:
        has_moved = False
        for at in range(1, len(edges) - 1):
            (start, cut, end), before, after = sums[edges[at - 1 : at + 2]], owners[at - 1], owners[at]
            gained = sums[edges[at - 1] : edges[at + 1] + 1] - cut
            of_stages = (loads[before] - loads[after] + gained) * (before != after)
            changes = gained * (_CHUNK_WEIGHT * (2 * cut - start - end + gained) + of_stages)
            if changes.min() < -((_WORTH_MOVING * loads.mean()) ** 2):
                edges[at], has_moved = edges[at - 1] + int(changes.argmin()), True
                np.add.at(loads, [before, after], gained[changes.argmin()] * np.array([1, -1]))
    return edges


class Cutter:
    """A chooser of the positions at which a pipeline cuts one workload.

    `places` has the positions at which a chunk may begin, and the bytes that forward would send there.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload, graph = workload, workload.graph
        floating, crossing = floating_nodes(graph), 0
        ending: dict[int, int] = defaultdict(int)
        self.places: dict[int, int] = {}
        for at, node in enumerate(graph.nodes):
            if node.time == LOOP and not node.backward and node not in floating:
                if crossing < _UNSENDABLE and node.kind not in (SHARE, *ACCUMULATORS):
                    self.places[at] = crossing
                for value in () if node.kind in ACCUMULATORS else node.values:
                    last = max((graph.position[user] for user in graph.users[value] if not user.backward), default=at)
                    nbytes = value.nbytes if is_sendable(value) else _UNSENDABLE
                    crossing, ending[last] = crossing + nbytes, ending[last] + nbytes
            crossing -= ending.pop(at, 0)

    @functools.cached_property
    def first_reads(self) -> dict[Node, int]:
        """For each node that runs once or in any chunk, the position of the first op of a chunk that needs it."""
        graph, found = self._workload.graph, dict[Node, int]()
        floating = floating_nodes(graph)
        for node in (node for node in reversed(graph.nodes) if not node.backward):
            if node.time == LOOP and node not in floating:
                found[node] = graph.position[node]
            elif reads := [found[user] for value in node.values for user in graph.users[value] if user in found]:
                found[node] = min(reads)
        return found

    def _candidates(self, chunks: int, spare_nbytes: float) -> tuple[list[int], list[int]]:
        """Return the positions worth cutting at, and the indices of the usual ones among them.

        A usual cut sends no more than is sent between two segments.
        """
        nodes, index, between = self._workload.graph.nodes, self._workload.segments.index, dict[int, int]()
        for at in self.places:
            between.setdefault(index[nodes[at]], at)
        narrow = statistics.median_high(self.places[at] for at in between.values())
        usual = {*between.values(), *(at for at, nbytes in self.places.items() if nbytes <= narrow)}
        usual = usual if len(usual) >= chunks else set(self.places)
        found = [at for at, nbytes in self.places.items() if at in usual or nbytes <= narrow + spare_nbytes]
        units = [unit for unit, at in enumerate(found) if at in usual]
        return found, units[:: -(-len(units) // _MOST_PLACES)]

    def cuts(self, stages: int, order: Order, seconds: Callable[[Node], float], per_byte: float) -> tuple[int, ...]:
        """Return the graph position at which each chunk but the first begins.

        A segment's backward time is assumed to be spread as its forward time is. `per_byte` is the time to send a byte.
        """
        nodes, index = self._workload.graph.nodes, self._workload.segments.index
        rounds = order.rounds
        if not self.places:
            return (0,) * (stages * rounds - 1)
        own = {node: seconds(node) for node in nodes if node.time == LOOP}
        totals = np.zeros((2, len(self._workload.segments.names)))
        for node, each in own.items():
            totals[int(node.backward), index[node]] += each
        weights = (1 + totals[1] / np.maximum(totals[0], 1e-30)).tolist()
        places, usual = self._candidates(stages * rounds, _SPARE_SHARE * totals.sum() / (stages * rounds * per_byte))
        ends = [*places, len(nodes)]
        costs = [
            sum(own[node] * weights[index[node]] for node in nodes[start:end] if node in own and not node.backward)
            for start, end in itertools.pairwise(ends)
        ]
        return tuple(ends[unit] for unit in balanced(costs, stages, order, usual))
