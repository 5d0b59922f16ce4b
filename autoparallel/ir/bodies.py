"""Find which segments of a graph are equal, and build a shorter graph that leaves out most of the copies.

Equal segments are instances of one "body". Two segments are equal only if their ops, arguments, strides and wiring are
equal, forward and backward.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autoparallel.ir.blocks import Segments
from autoparallel.ir.nodes import Graph, Node, Value, in_order

LONGEST_PERIOD = 12
_MARGIN = 2  # Periods kept on each side of the period that stands for the rest, so that its neighbours are typical.


class Repeat(NamedTuple):
    """A repeating run: the `period` segments from `start` on, then `copies` equal periods that are left out."""

    start: int
    period: int
    copies: int

    @property
    def left_out(self) -> range:
        return range(self.start + self.period, self.start + self.period * (1 + self.copies))


@dataclass(frozen=True)
class Shortened:
    graph: Graph
    segments: Segments  # numbered as in the whole graph
    repeats: tuple[Repeat, ...]
    originals: dict[Node, Node]  # maps each node of the short graph to its node in the whole graph
    counts: dict[Node, int]  # how many nodes of the whole graph each one stands for
    members: Sequence[Sequence[Node]] = ()  # the nodes of each segment of the whole graph

    @cached_property
    def standing_for(self) -> dict[Node, Node]:
        """A map from each node of the whole graph to the node of the short graph that stands for it."""
        found = {node: clone for clone, node in self.originals.items()}
        for repeat in self.repeats:
            for segment in repeat.left_out:
                typical = self.members[repeat.start + (segment - repeat.start) % repeat.period]
                found.update(zip(self.members[segment], [found[node] for node in typical], strict=True))
        return found


class Bodies:
    def __init__(self, graph: Graph, segments: Segments) -> None:
        self._graph, self._segments = graph, segments
        self.members = segments.members
        self._slots = {node: slot for nodes in self.members for slot, node in enumerate(nodes)}
        self._shortened: dict[tuple[Repeat, ...], Shortened] = {}
        numbers: dict[Hashable, int] = {}
        self.of_segment = [numbers.setdefault(body, len(numbers)) for body in self._bodies()]

    def _bodies(self) -> list[Hashable]:
        graph, index, slots = self._graph, self._segments.index, self._slots
        wiring: list[list[Hashable]] = [[] for _ in self.members]
        for node in graph.nodes:
            own = index[node]
            row = wiring[own]
            row += graph.signatures[node], node.backward, node.checkpointed, node.time, node.runs_in_chunks
            row += [value.stride for value in node.values]
            for value in node.inputs:
                distance = index[value.node] - own
                if abs(distance) <= 1:
                    row.append((distance, slots[value.node], value.index))
                else:
                    row.append(value)
                    wiring[own + distance].append(node)  # a segment read by a distant one equals no other
        return list(map(tuple, wiring))

    def repeats(self, *traits: Callable[[Node], Hashable]) -> tuple[Repeat, ...]:
        """Return the longest runs of segments in which the bodies, and the `traits` of their nodes, repeat."""
        numbers: dict[Hashable, int] = {}
        seen = [tuple(tuple(map(trait, nodes)) for trait in traits) for nodes in self.members]
        kinds = [numbers.setdefault(pair, len(numbers)) for pair in zip(self.of_segment, seen, strict=True)]
        found, at = [], 0
        while at < len(kinds):
            options = (_repeat_from(kinds, at, period) for period in range(1, LONGEST_PERIOD + 1))
            best = max(options, key=lambda repeat: len(repeat.left_out))
            if best.copies > 0:
                found.append(best)
            at = best.left_out.stop + _MARGIN * best.period if best.copies > 0 else at + 1
        return tuple(found)

    def counts(self, repeats: Sequence[Repeat]) -> dict[Node, int]:
        """Return the nodes that are kept, in order, each with the number of nodes that it stands for."""
        by_segment, index = [1] * len(self.members), self._segments.index
        for repeat in repeats:
            by_segment[repeat.start : repeat.left_out.start] = [1 + repeat.copies] * repeat.period
            by_segment[repeat.left_out.start : repeat.left_out.stop] = [0] * len(repeat.left_out)
        kept = [node for nodes, count in zip(self.members, by_segment, strict=True) if count for node in nodes]
        return {node: by_segment[index[node]] for node in sorted(kept, key=self._graph.position.__getitem__)}

    def shortened(self, repeats: tuple[Repeat, ...]) -> Shortened:
        if repeats not in self._shortened:
            self._shortened[repeats] = self._shorten(repeats)
        return self._shortened[repeats]

    def _shorten(self, repeats: tuple[Repeat, ...]) -> Shortened:
        index, counts = self._segments.index, self.counts(repeats)
        clones = {node: node.copy() for node in counts} if repeats else dict(zip(counts, counts, strict=True))
        gaps = {segment: repeat for repeat in repeats for segment in repeat.left_out}

        def across(reader: Node, value: Value) -> Value:
            node, own = value.node, index[value.node]
            if own in gaps:
                jump = len(gaps[own].left_out)
                node = self.members[own + jump if index[reader] < own else own - jump][self._slots[node]]
            return clones[node].results[value.index] or value

        for node, clone in clones.items() if repeats else ():
            clone.leader = node.leader and clones.get(node.leader)
            clone.substitute({value: across(node, value) for value in node.inputs})
        signatures = {clone: self._graph.signatures[node] for node, clone in clones.items()}
        graph = Graph(in_order(clones.values()), {}, signatures=signatures) if repeats else self._graph
        segments = Segments(self._segments.names, {clone: index[node] for node, clone in clones.items()}, {})
        originals = {clone: node for node, clone in clones.items()}
        return Shortened(graph, segments, repeats, originals, {clones[n]: counts[n] for n in counts}, self.members)


def _repeat_from(kinds: Sequence[int], at: int, period: int) -> Repeat:
    end = at + period
    while end < len(kinds) and kinds[end] == kinds[end - period]:
        end += 1
    return Repeat(at + _MARGIN * period, period, (end - at) // period - 2 * _MARGIN - 1)
