"""Write the instructions of one microbatch, as a phase for each turn of each chunk, and what passes between chunks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from autoparallel.ir.nodes import ACCUMULATORS, ADD_PART, LOOP, TAKE_PART, Node, Value
from autoparallel.ir.sharding.route import REDUCTIONS
from autoparallel.microbatches.chunks import Chunks, is_sendable
from autoparallel.microbatches.execution import Microbatching
from autoparallel.microbatches.loop import NoMicrobatchesError
from autoparallel.microbatches.sums import Accumulate, with_products_adding
from autoparallel.microbatches.timetable import BACKWARD, FORWARD, WEIGHTS, Link, Turn
from autoparallel.passes.order import run_schedule_passes
from autoparallel.passes.overlap import arrange
from autoparallel.schedule.instructions import Buffer, Copy, Redistribute
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.writer import Writer, drop_unread


class Crossing(NamedTuple):
    sent: Buffer
    received: Buffer


def require_sendable(value: Value) -> None:
    if not is_sendable(value):
        node = value.node
        raise NoMicrobatchesError(
            f"The result of {node.kind} in {node.module or 'the model'} ({node.source}) is a Python number, "
            "or has a size that depends on data, so it cannot pass between the stages of a pipeline."
        )


class Body:
    """The phases of one microbatch, by turn, and the tensors that cross between chunks.

    `early` has the prologue's buffers. `kept` has, for each turn, the buffers that it leaves for later turns or for
    other chunks.
    """

    def __init__(self, placed: Placed, chunks: Chunks, early: Mapping[Value, Buffer]) -> None:
        self.placed, self.chunks, self.early = placed, chunks, early
        self.totals: dict[Value, Buffer] = {}
        self.homes: dict[Buffer, int] = {}  # the chunk of each total
        self._crossings: dict[Link, list[Crossing]] = defaultdict(list)
        self._writers: dict[Turn, _TurnWriter] = {}
        for turn, nodes in self._members().items():
            writer = self._writers[turn] = _TurnWriter(self, turn)
            writer.write_all(nodes)
        wanted: set[Buffer] = set()
        self.crossings: dict[Link, list[Crossing]] = {}
        for turn, writer in reversed(self._writers.items()):
            drop_unread(writer.phase, wanted)
            run_schedule_passes(writer.phase, wanted, placed)
            wanted.update(writer.phase.borrowed())
            for link in (link for link in self._crossings if link.target == turn):
                if crossings := [each for each in self._crossings[link] if each.received in wanted]:
                    self.crossings[link] = crossings
                    wanted.update(each.sent for each in crossings)
        self.phases = {
            turn: with_products_adding(arrange(writer.phase, placed), wanted, placed)
            for turn, writer in self._writers.items()
        }
        self.kept = {
            turn: [buffer for buffer in phase.made() if buffer in wanted] for turn, phase in self.phases.items()
        }

    def stage_of(self, chunk: int) -> int:
        return Microbatching.of(self.placed).order.stage_of(chunk, self.placed.stages)

    def _members(self) -> dict[Turn, list[Node]]:
        """Return the nodes of each turn, with the turns in the order in which one microbatch goes through them."""
        graph, chunks, microbatching = self.placed.graph, self.chunks, Microbatching.of(self.placed)
        urgent, stages = chunks.urgent() if microbatching.order.defers else set(), self.placed.stages
        members: dict[Turn, set[Node]] = {Turn(FORWARD, chunk): set() for chunk in range(chunks.count)}
        for chunk in reversed(range(chunks.count)) if microbatching.loss is not None else ():
            members[Turn(BACKWARD, chunk)] = set()
            if microbatching.order.splits_backward(chunk, stages):
                members[Turn(WEIGHTS, chunk)] = set()
        for node, chunk in chunks.of.items():
            waits = node.backward and node not in urgent and Turn(WEIGHTS, chunk) in members
            members[Turn(WEIGHTS if waits else BACKWARD if node.backward else FORWARD, chunk)].add(node)
        for turn, nodes in members.items():
            earlier, waiting = members[turn._replace(kind=BACKWARD)] if turn.kind == WEIGHTS else (), list(nodes)
            while waiting:
                for source in (value.node for value in waiting.pop().inputs):
                    is_ours = source in chunks.floating and source.backward == (turn.kind != FORWARD)
                    if is_ours and source not in nodes and source not in earlier:
                        nodes.add(source)
                        waiting.append(source)
        return {turn: sorted(nodes, key=graph.position.__getitem__) for turn, nodes in members.items()}

    def earlier(self, turn: Turn) -> list[_TurnWriter]:
        """Return the writers of the same chunk's earlier turns, the latest first."""
        kinds = {FORWARD: (), BACKWARD: (FORWARD,), WEIGHTS: (BACKWARD, FORWARD)}[turn.kind]
        return [self._writers[turn._replace(kind=kind)] for kind in kinds]

    def receive(self, value: Value, turn: Turn) -> Buffer:
        require_sendable(value)
        source = Turn(BACKWARD if value.node.backward else FORWARD, self.chunks.of[value.node])
        writer = self._writers[source]
        sent = writer.source(value) if writer.made[value].is_on_host else writer.made[value]
        if sent not in writer.phase.made():  # the chunk only passes it on
            writer.phase.instructions.append(Copy(value.node, [sent], [sent := writer.buffer(value, sent.layout)]))
        received = Buffer(value, sent.layout, sent.dtype, sent.nbytes)
        self._crossings[Link(source, turn)].append(Crossing(sent, received))
        return received


class _TurnWriter(Writer):
    def __init__(self, body: Body, turn: Turn) -> None:
        self._body, self.turn, self._earlier = body, turn, body.earlier(turn)
        super().__init__(body.placed, self._earlier[-1] if self._earlier else None)

    def write_all(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.result not in self.made:
                self.write_node(node)

    def write_node(self, node: Node) -> None:
        if node.kind == TAKE_PART:
            self.made[node.result] = self.phase.sources[node] = self.buffer(
                node.result, self.placed.layout(node.result)
            )
        elif node.kind in ACCUMULATORS:
            self._accumulate(node)
        else:
            super().write_node(node)

    def _accumulate(self, node: Node) -> None:
        """Write the instructions that hand a value to its accumulator.

        The accumulator is a source, and what it returns is a sink. Neither counts towards the phase's memory.
        """
        placed, (value,) = self.placed, node.operands
        buffer, layout = self.source(value), placed.operand_layout(node, 0)
        is_gradient = node.differentiates and node.kind == ADD_PART and value.dtype and value.dtype.is_floating_point
        for move in placed.route(buffer.layout, layout):
            wire = placed.reduce_dtype if is_gradient and move.kind in REDUCTIONS else None
            reached = self.buffer(value, move.target, wire or buffer.dtype)
            self.phase.instructions.append(Redistribute(node, [buffer], [reached], move, for_gradient=True))
            buffer = reached
        accumulator, done = (Buffer(node.result, layout, None, 0) for _ in range(2))
        self.phase.sources[node], self.phase.sinks[node] = accumulator, done
        self.phase.instructions.append(Accumulate(node, [accumulator, buffer], [done], for_gradient=True))
        total = self._body.totals[node.result] = self.buffer(node.result, placed.layout(node.result))
        self._body.homes[total] = self.turn.chunk

    def kept(self, value: Value) -> Buffer | None:
        node, chunks = value.node, self._body.chunks
        if node.time != LOOP:
            return self._body.early[value]
        is_ours = node in chunks.floating or chunks.of[node] == self.turn.chunk
        is_redone = is_ours and self.turn.kind != FORWARD and node in self.placed.recomputed
        for writer in self._earlier:
            if value in writer.made and not (is_redone and writer.turn.kind == FORWARD):
                return writer.made[value]
        if is_redone or node in chunks.floating:
            return None
        self.made[value] = self._body.receive(value, self.turn)
        return self.made[value]
