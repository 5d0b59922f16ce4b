"""Choose where a pipeline cuts the loop's forward into chunks."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from autoparallel.ir.nodes import ACCUMULATORS, LOOP, SHARE, Node, Value
from autoparallel.microbatches.balance import balanced
from autoparallel.microbatches.chunks import Chunks, floating_nodes, is_sendable
from autoparallel.microbatches.loop import Order
from autoparallel.ops.registry import is_heavy
from autoparallel.search.workload import Workload

_MOST_PLACES = 1024
_UNSENDABLE = 1 << 80
_SPARE_SHARE = 0.25  # the share of a chunk's time that sending more than usual may take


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

    @functools.cached_property
    def _units(self) -> dict[Node, int]:
        """For each node of the loop, the index of the last place before it. Backward's nodes follow forward's."""
        return Chunks(self._workload.graph, list(self.places)[1:]).of

    @functools.cached_property
    def _between_segments(self) -> list[int]:
        nodes, index = self._workload.graph.nodes, self._workload.segments.index
        return list({index[nodes[at]]: at for at in reversed(self.places)}.values())

    @functools.cached_property
    def _usual_nbytes(self) -> int:
        return statistics.median_high(self.places[at] for at in self._between_segments)

    def sent_between_segments(self) -> list[Value]:
        """Return the values, forward's and backward's, that would be sent if each segment were a chunk."""
        users, starts = self._workload.graph.users, np.isin(list(self.places), self._between_segments).cumsum().tolist()
        chunks = {node: starts[unit] for node, unit in self._units.items()}
        return [
            value
            for node, chunk in chunks.items()
            for value in node.values
            if any(chunks.get(user, chunk) != chunk for user in users[value])
        ]

    def has_wide(self, cuts: Sequence[int]) -> bool:
        """Return whether a cut inside a segment sends more than is sent between two."""
        inside = (self.places.keys() & cuts) - {*self._between_segments}
        return any(self.places[at] > self._usual_nbytes for at in inside)

    @functools.cached_property
    def _is_narrowest(self) -> np.ndarray:
        """For each place, whether it sends the least among those between two heavy ops. The others gain little.

        Of equal ones it is the last between two modules. A cut inside a layer could part a weight from its gradient.
        """
        nodes = self._workload.graph.nodes
        inside = {at for before, at in itertools.pairwise(self.places) if nodes[before].module == nodes[at].module}
        runs = itertools.groupby(self.places, np.cumsum([False, *map(is_heavy, nodes)]).__getitem__)
        best = [min(run, key=lambda at: (self.places[at], at in inside, -at)) for _, run in runs]
        return np.isin(list(self.places), best)

    def cuts(
        self,
        stages: int,
        order: Order,
        count: int,
        seconds: Callable[[Node], float],
        per_byte: float,
        toll: float,
        may_widen: bool,
    ) -> tuple[int, ...]:
        """Return the graph position at which each chunk but the first begins.

        A usual cut sends no more than is sent between two segments. `per_byte` is the time to send a byte, and `toll`
        the share of that time that a stage loses. Unless `may_widen` is set, all cuts are usual ones.
        """
        chunks = stages * order.rounds
        if not self.places:
            return (0,) * (chunks - 1)
        places, nbytes = np.array(list(self.places)), np.array(list(self.places.values()), dtype=float)
        costs = np.bincount(list(self._units.values()), list(map(seconds, self._units)), len(places))
        is_usual = np.isin(places, self._between_segments) | (self._is_narrowest & (nbytes <= self._usual_nbytes))
        is_usual |= is_usual.sum() < chunks
        extra = np.maximum(nbytes - self._usual_nbytes, 0) * per_byte
        is_cheap = self._is_narrowest & (extra <= _SPARE_SHARE * costs.sum() / chunks) & may_widen
        (worth,) = np.nonzero(is_usual | is_cheap)
        (usual,) = np.nonzero(is_usual[worth])
        tolls = extra[worth] * toll
        units = np.add.reduceat(costs, worth).tolist()
        found = balanced(units, stages, order, count, usual[:: -(-len(usual) // _MOST_PLACES)].tolist(), tolls.tolist())
        ends = [*places[worth].tolist(), len(self._workload.graph.nodes)]
        return tuple(ends[unit] for unit in found)
