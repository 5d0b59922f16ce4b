"""The schedule of a step with microbatches: a prologue, each microbatch's turns in order, and an epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from autoparallel.ir.nodes import AFTER, BEFORE, SINKS, TAKE_PART, Value
from autoparallel.microbatches.body import Body
from autoparallel.microbatches.chunks import Chunks
from autoparallel.microbatches.ends import epilogues, prologues
from autoparallel.microbatches.execution import Microbatching
from autoparallel.microbatches.timetable import Link, Timetable, timetable
from autoparallel.schedule.instructions import Buffer, Phase
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.writer import Writer, drop_unread


class _OnceWriter(Writer):
    def __init__(self, placed: Placed, time: int, earlier: Mapping[Value, Buffer]) -> None:
        super().__init__(placed)
        self._earlier = earlier
        for node in placed.graph.nodes:
            if node.time == time and node.kind in SINKS:
                self.write_sink(node)
            elif node.time == time and (node.kind != "tangent" or placed.graph.users[node.result]):
                self.write_node(node)

    def kept(self, value: Value) -> Buffer:
        return self._earlier[value]


class Microbatch:
    """The prologue and the body for one microbatch size.

    `taken` has, for each node that takes a microbatch's rows, the whole buffer that it takes them from.
    """

    def __init__(self, placed: Placed) -> None:
        self.before = _OnceWriter(placed, BEFORE, {})
        takes = placed.graph.of_kind(TAKE_PART)
        self.taken = {node: self.before.need(node.operands[0], placed.operand_layout(node, 0), node) for node in takes}
        self.body = Body(placed, Chunks(placed.graph, Microbatching.of(placed).cuts), self.before.made)

    def needs(self, stage: int) -> list[Buffer]:
        """Return the prologue's buffers that one stage's loop reads."""
        found: dict[Buffer, None] = {}
        for turn, phase in self.body.phases.items():
            if self.body.stage_of(turn.chunk) == stage:
                found |= dict.fromkeys(filter(self.early.__contains__, phase.borrowed()))
                found |= dict.fromkeys(self.taken[node] for node in phase.sources if node in self.taken)
        return list(found)

    @cached_property
    def early(self) -> set[Buffer]:
        return set(self.before.phase.made())


class LoopSchedule:
    """The phases of a step with microbatches, on all stages.

    `prologues`, `epilogues` and `lasting` are lists by stage. `lasting` has the buffers that a prologue leaves.
    """

    def __init__(self, placed: Placed) -> None:
        self.placed, self.microbatching = placed, Microbatching.of(placed)
        self.largest = largest = Microbatch(placed)
        body = largest.body
        after = _OnceWriter(placed, AFTER, {**largest.before.made, **body.totals}).phase
        drop_unread(after, [])
        self.homes = {total: body.stage_of(chunk) for total, chunk in body.homes.items()}
        self.epilogues = epilogues(after, self.homes, placed)
        self.lasting = [
            list(dict.fromkeys([*largest.needs(stage), *filter(largest.early.__contains__, phase.borrowed())]))
            for stage, phase in enumerate(self.epilogues)
        ]
        self.prologues = prologues(largest.before.phase, self.lasting, placed)
        self.ends = Phase(largest.before.phase.sources, sinks=after.sinks)

    def timetable(self, links: Mapping[Link, object] | None = None, count: int | None = None) -> Timetable:
        body, count = self.largest.body, count or self.microbatching.iterations
        ordered = tuple(sorted(body.crossings if links is None else links))
        return timetable(self.placed.stages, count, self.microbatching.order, tuple(body.phases), ordered)
