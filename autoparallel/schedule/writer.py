"""Turn each node into the instructions that redistribute its operands and compute it, in the graph's order."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from autoparallel.ir.nodes import SHARE, SINKS, SOURCES, Node, Value, is_plain_sum
from autoparallel.ir.sharding.layout import Layout, local_shape, within_stage
from autoparallel.ir.sharding.route import REDUCTIONS, before_agreeing
from autoparallel.ops.registry import spec_of
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Add, Buffer, Copy, Phase, Redistribute, Zeros
from autoparallel.schedule.offload.copies import HostCopy, is_offloadable, on_host
from autoparallel.schedule.placed import Placed


class Carrying(NamedTuple):
    """Parameters' gradients that are `held` as pending sums, and those that are `resumed` from an earlier such sum."""

    held: frozenset[Node] = frozenset()
    resumed: frozenset[Node] = frozenset()


NOTHING_CARRIED = Carrying()


class Writer:
    """A writer of one phase's instructions: of backward if it is given the `forward` writer, and else of forward."""

    def __init__(
        self,
        placed: Placed,
        forward: Writer | None = None,
        idle: Collection[Node] = (),
        carrying: Carrying = NOTHING_CARRIED,
    ) -> None:
        self.placed, self.forward, self.idle, self.carrying = placed, forward, idle, carrying
        self.phase = Phase()
        self.made: dict[Value, Buffer] = {}
        self.moved: dict[tuple[Buffer, Layout], Buffer] = {}
        self.claimed: set[Buffer] = set()
        self._copied: dict[Buffer, Buffer] = {}  # to the host, or from it

    def write(self) -> Phase:
        graph, backward = self.placed.graph, self.forward is not None
        for node in graph.nodes:
            if node.backward != backward:
                continue
            if node.kind not in SINKS and node not in self.idle:
                self.write_node(node)
                # A gradient is reduced where it is produced, so that its full-size buffer dies early.
                for sink in (user for value in node.values for user in graph.users[value]):
                    if sink.kind == "parameter_gradient" and backward:
                        self.write_sink(sink)
            elif node.kind in SINKS and node not in self.phase.sinks:
                self.write_sink(node)
        self.phase.sinks = dict(sorted(self.phase.sinks.items(), key=lambda item: graph.position[item[0]]))
        return self.phase

    def buffer(self, value: Value, layout: Layout, dtype: torch.dtype | None = None) -> Buffer:
        dtype, numel = dtype or value.dtype, math.prod(local_shape(value.shape, layout, self.placed.mesh))
        return Buffer(value, layout, dtype, numel * dtype.itemsize if dtype else 0)

    def write_node(self, node: Node) -> None:
        placed = self.placed
        if node.kind in SOURCES:
            buffer = self.buffer(node.result, placed.layout(node.result))
            buffer.is_weight = node in placed.graph.weights
            buffer = on_host(buffer) if placed.is_weight_on_host(node) else buffer
            self.made[node.result] = self.phase.sources[node] = buffer
            return
        live = [value for value in node.operands if value.node not in self.idle]
        if node.kind == SHARE or (len(live) < len(node.operands) and is_plain_sum(node)):
            layout, held = placed.layout(node.result), self.held(live[0]) if node in placed.graph.weights else None
            stays = held and held.is_on_host and held.layout == layout  # each phase that reads it fetches it
            self.made[node.result] = held if held and stays else self.need(live[0], layout, node)
            return
        inputs = [self.need(value, placed.operand_layout(node, at), node) for at, value in enumerate(node.operands)]
        inputs += [self.source(value) for value in node.scalars]
        outputs = [self.buffer(value, placed.layout(value)) for value in node.values]
        for value, buffer in zip(node.values, outputs, strict=True):
            buffer.base = inputs[0].root if node.is_view else None
            buffer.is_weight = node in placed.graph.weights
            self.made[value] = buffer
        self.phase.instructions.append(Compute(node, inputs, outputs))

    def kept(self, value: Value) -> Buffer | None:
        """Return the buffer that an earlier phase has made for the value, or None if this phase must recompute it."""
        assert self.forward is not None
        return None if value.node in self.placed.recomputed else self.forward.made[value]

    def source(self, value: Value) -> Buffer:
        """Return the value's buffer on the device, in its own node's layout."""
        found = self.held(value)
        if (forward := self.forward) and forward.made.get(value) is found and value.node in self.placed.offloaded:
            is_whole = found.nbytes == found.root.nbytes
            found = forward._copy(found) if is_whole and is_offloadable(value, self.placed.graph) else found
        return self._copy(found) if found.is_on_host else found

    def _copy(self, buffer: Buffer) -> Buffer:
        """Return this phase's copy of a buffer on the other side of the host's link."""
        if buffer not in self._copied:
            other = self.buffer(buffer.value, buffer.layout, buffer.dtype) if buffer.is_on_host else on_host(buffer)
            other.is_weight, self._copied[buffer] = buffer.is_weight, other
            self.phase.instructions.append(HostCopy(buffer.value.node, [buffer], [other]))
        return self._copied[buffer]

    def held(self, value: Value) -> Buffer:
        """Return the value's buffer wherever it is, recomputing it if it is neither made here nor kept."""
        if found := self.made.get(value) or self.kept(value):
            return found
        missing, waiting = set(), [value]
        while waiting:
            wanted = waiting.pop()
            if wanted.node not in missing and wanted not in self.made and not self.kept(wanted):
                missing.add(wanted.node)
                waiting += wanted.node.inputs
        for node in sorted(missing, key=self.placed.graph.position.__getitem__):
            self.write_node(node)
        return self.made[value]

    def need(self, value: Value, layout: Layout, user: Node) -> Buffer:
        if value.node in self.idle:
            zeros = self.buffer(value, layout)
            self.phase.instructions.append(Zeros(user, [], [zeros]))
            return zeros
        start = self.source(value)
        if user.kind == "input_gradient" and self.placed.replicas_drift and value.is_static:
            # Replicas of this gradient that differ by a rounding would make the upstream replicas drift apart.
            start = self._move(start, value, before_agreeing(start.layout, layout, self.placed.mesh), user)
        return self._move(start, value, layout, user)

    def _move(self, start: Buffer, value: Value, layout: Layout, user: Node) -> Buffer:
        buffer = start
        if start.layout == layout:
            return start
        if (start, layout) not in self.moved:
            for move in self.placed.route(start.layout, layout):
                reached = self.buffer(value, move.target)
                reached.is_weight = start.is_weight
                self.phase.instructions.append(Redistribute(user, [buffer], [reached], move))
                buffer = reached
            self.moved[start, layout] = buffer
        return self.moved[start, layout]

    def write_sink(self, node: Node) -> None:
        (value,), layout = node.operands, self.placed.operand_layout(node, 0)
        if node in self.idle:
            self.phase.sinks[node] = None
        elif node.kind == "parameter_gradient":
            self.phase.sinks[node] = self._gradient(node, self.source(value), layout)
        else:
            self.phase.sinks[node] = self.need(value, layout, node)

    def _gradient(self, node: Node, buffer: Buffer, layout: Layout) -> Buffer:
        assert node.leader is not None
        stored, value = node.leader.result.dtype, buffer.value
        wire = self.placed.reduce_dtype if stored and stored.is_floating_point else None
        if node in self.carrying.resumed:
            earlier, total = (self.buffer(value, buffer.layout, stored) for _ in range(2))
            self.phase.sources[node] = earlier
            self.phase.instructions.append(Add(node, [earlier, buffer], [total], for_gradient=True))
            buffer = total
        # Nothing else would bring a parameter's replicas together again, once their gradients differ by a rounding.
        placed = self.placed
        mesh = placed.mesh if placed.home(node) is None else within_stage(placed.mesh, placed.stage_axis)
        middle = before_agreeing(buffer.layout, layout, mesh) if placed.replicas_drift else layout
        if node in self.carrying.held:
            middle = layout = buffer.layout
        for move in (*placed.route(buffer.layout, middle), *placed.route(middle, layout)):
            reached = self.buffer(value, move.target, (move.kind in REDUCTIONS and wire) or buffer.dtype)
            self.phase.instructions.append(Redistribute(node, [buffer], [reached], move, for_gradient=True))
            buffer = reached
        # Optimizers write into gradients, so each needs memory of its own.
        origin = buffer.root.value.node
        shared = buffer.root in self.claimed or not origin.backward or origin.kind == "tangent"
        self.claimed.add(buffer.root)
        if buffer.dtype != stored or shared:
            copy = self.buffer(value, layout, stored)
            self.phase.instructions.append(Copy(node, [buffer], [copy], for_gradient=True))
            return copy
        return buffer


def drop_unread(phase: Phase, saved: Collection[Buffer]) -> None:
    """Remove the instructions whose results reach neither a sink nor a `saved` buffer."""
    read = {*saved, *phase.sinks.values()}
    kept = []
    for instr in reversed(phase.instructions):
        if any(buffer in read for buffer in instr.outputs):
            if isinstance(instr, Compute):
                instr.only_state = spec_of(instr.node).makes_state_alone and read.isdisjoint(instr.outputs[:-1])
            read.update(instr.inputs)
            kept.append(instr)
    phase.instructions = kept[::-1]
