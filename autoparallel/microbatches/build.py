"""Write the graph of one microbatch, between a prologue and an epilogue. It is planned like any other.

A value enters the loop through a share, or through the taking of its rows. It leaves through an accumulator. The
layouts that the solver gives those say what is gathered or reduced once a step, and what for each microbatch.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from autoparallel.ir.kinds import ELEMENTWISE_LOSSES
from autoparallel.ir.nodes import (
    ADD_PART,
    AFTER,
    BEFORE,
    LOOP,
    PUT_PART,
    SHARE,
    SINKS,
    TAKE_PART,
    Graph,
    Node,
    Value,
    is_inexact,
    is_plain_sum,
    viewed,
    without_dead,
)
from autoparallel.ir.rewrite import MEAN
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ir.strides import dense_order
from autoparallel.microbatches.loop import Loop, Parts
from autoparallel.microbatches.one_loss import OneLoss
from autoparallel.microbatches.proof import Proof, State, mixes_samples
from autoparallel.ops.registry import is_heavy
from autoparallel.ops.slots import Shrinking, Slot, may_split, shrinking, slot_of
from autoparallel.ops.stretches import Stretch
from compat import ops

aten = torch.ops.aten
_SHAPE_ARGUMENTS = ("size", "shape", "input_sizes", "input_size")


def looped_graph(step: OneLoss, proof: Proof, loop: Loop, parts: Parts, size: int, evaluated: Collection[str]) -> Graph:
    """Return the graph for microbatches of `size` rows. Those for other sizes have the same nodes in the same order."""
    builder = _Builder(step, proof, loop, parts, size)
    for node in step.nodes:
        if node in proof.looped:
            builder.in_loop(node, proof.looped[node])
        else:
            builder.once(node)
    nodes = without_dead([new for node in step.nodes for new in builder.made[node]])
    outputs = {path: list(map(builder.any_of, values)) for path, values in step.module_outputs.items()}
    return Graph(nodes, outputs, evaluated)


class _Builder:
    def __init__(self, step: OneLoss, proof: Proof, loop: Loop, parts: Parts, size: int) -> None:
        self._rules, self._proof, self._loop = step.rules, proof, loop
        self._ways, self._rows, self._size, self._is_split = parts.ways, parts.rows, size, len(parts.ranges) > 1
        self.made: dict[Node, list[Node]] = defaultdict(list)  # by the node whose place they take
        self._copies: dict[Node, Node] = {}
        self._wholes: dict[Value, Value] = {}
        self._parts: dict[tuple[Value, Stretch | None], Value] = {}
        self._totals: dict[Value, Value] = {}
        self._estimates: dict[Value, Value] = {}

    def any_of(self, value: Value) -> Value:
        """Return the new graph's version of a value, per microbatch if there is one, for pins on a module's output."""
        stretch = self._proof.stretches.get(value)
        return self._parts.get((value, stretch)) or self._parts.get((value, None)) or self._wholes[value]

    def _add(self, after: Value, suffix: str, kind: str, op: Any, time: int, like: Value, /, **args: Any) -> Value:
        node = after.node.sibling(f"{suffix}{after.index}", kind, op, args)
        node.time, node.checkpointed, node.hoisted = time, False, after.node.hoisted
        self.made[after.node].append(node)
        value = node.add_result(like.shape, like.dtype, like.stride if kind == SHARE else None)
        value.ragged = like.ragged
        return value

    def _copy(self, node: Node, time: int, operands: list[Value], scalars: list[Value]) -> Node:
        copy = node.copy()
        copy.time, copy.leader = time, node.leader and self._copies[node.leader]
        copy.replace_inputs(operands, scalars)
        self.made[node].append(copy)
        self._copies.setdefault(node, copy)
        return copy

    def once(self, node: Node) -> None:
        is_late = node.kind in SINKS or any(self._proof.states[value] is State.LATE for value in node.values)
        if node.kind == "parameter_gradient" and node.leader:
            operands = [self._gradient(node.operands[0], self._copies[node.leader])]
        else:
            operands = list(map(self._whole, node.operands))
        copy = self._copy(node, AFTER if is_late else BEFORE, operands, list(map(self._whole, node.scalars)))
        self._wholes.update(zip(node.values, copy.values, strict=True))

    def _gradient(self, value: Value, parameter: Node) -> Value:
        """Return a parameter's total gradient. Stages may each have a term, and those are added where it is stored."""
        node = value.node
        if self._proof.states[value] not in (State.SUM, State.OWN):
            return self._whole(value)
        is_looped = all(self._proof.states[each] in (State.SUM, State.OWN) for each in node.operands)
        if self._loop.stage_axis is None or not (is_plain_sum(node) and is_looped):
            return self._total(value)
        copy = self._copy(node, AFTER, [self._gradient(each, parameter) for each in node.operands], [])
        copy.name, copy.leader = f"{node.name}.{parameter.key}", parameter
        copy.result.dtype, copy.result.stride = copy.operands[0].dtype, None
        return copy.result

    def _total(self, value: Value) -> Value:
        """Return the value's sum over the microbatches, which for floats is kept in at least float32."""
        if value not in self._totals:
            term = self._parts[value, None]
            if self._proof.states[value] is State.OWN and self._is_split and value.numel:
                if not is_inexact(value.dtype):
                    raise mixes_samples(value.node)
                term = self._scaled(value, term, "share", self._size / self._rows)
            total = self._totals[value] = self._add(value, "total", ADD_PART, None, LOOP, value, self=term)
            if value.dtype in (torch.float16, torch.bfloat16):
                total.dtype = torch.float32
        return self._totals[value]

    def _scaled(self, value: Value, term: Value, suffix: str, factor: float) -> Value:
        return self._add(value, suffix, "aten::mul", aten.mul.Tensor, LOOP, term, self=term, other=factor)

    def _whole(self, value: Value) -> Value:
        if value not in self._wholes:
            if self._proof.states[value] is State.PART:
                stretch = self._proof.stretches[value]
                args = {"self": self._parts[value, stretch], **self._place(stretch)}
                whole = self._add(value, "whole", PUT_PART, None, LOOP, value, **args)
            elif (whole := self._total(value)).dtype != value.dtype:
                args = {"self": whole, "dtype": value.dtype}
                whole = self._add(value, "narrow", "aten::_to_copy", aten._to_copy.default, AFTER, value, **args)
            self._wholes[value] = whole
        return self._wholes[value]

    def _place(self, stretch: Stretch) -> dict[str, int]:
        return {"dim": stretch.dim, "outer": stretch.outer, "ways": self._ways, "rows": self._rows}

    def in_loop(self, node: Node, found: Shrinking | None, suffix: str = "") -> None:
        proof, is_split = self._proof, found is not None
        found = found or Shrinking([None] * len(node.operands), [None] * len(node.values))

        def given(value: Value, stretch: Stretch | None) -> Value:
            if proof.states[value] is not State.SUM or node in proof.passes:
                return self._part(value, stretch)
            if stretch:
                raise mixes_samples(value.node)
            if value not in self._estimates:
                self._estimates[value] = self._scaled(value, self._part(value, None), "all", self._rows / self._size)
            return self._estimates[value]

        operands = [
            self._counted(node, value, stretch) if stretch and at == found.counter else given(value, stretch)
            for at, (value, stretch) in enumerate(zip(node.operands, found.operands, strict=True))
        ]
        copy = self._copy(node, LOOP, operands, [self._part(value, None) for value in node.scalars])
        copy.name += suffix
        for value, result, stretch in zip(node.values, copy.values, found.values, strict=True):
            if stretch:
                self._shrink(result, stretch)
            # An average is over the microbatch, and must be over the batch.
            is_average = node.kind == "aten::mean" and not stretch
            if is_split and (is_average or (node.kind in ELEMENTWISE_LOSSES and node["reduction"] == MEAN)):
                result = self._scaled(value, result, f"average{suffix}", self._size / self._rows)
            self._parts[value, stretch] = result
        if copy.result.shape != node.result.shape and node.kind.startswith("aten::"):
            lists = (name for name in _SHAPE_ARGUMENTS if isinstance(node.args.get(name), list | tuple))
            copy.set_args(copy.args | {name: list(copy.result.shape) for name in lists})

    def _counted(self, reader: Node, index: Value, stretch: Stretch) -> Value:
        """Return the indices of a microbatch's rows, shaped to replace `index`, which has those of the whole batch."""
        count = index.numel // self._rows * self._size
        shape = [count if dim == stretch.dim else 1 for dim in range(index.ndim)]
        numbers = reader.sibling("numbers", "aten::arange", aten.arange.default, {"end": count, "dtype": index.dtype})
        args = {"self": numbers.add_result((count,), index.dtype), "size": shape}
        view = reader.sibling("numbers.view", "aten::view", aten.view.default, args, is_view=True)
        self.made[reader] += numbers, view
        return view.add_result(shape, index.dtype)

    def _shrink(self, value: Value, stretch: Stretch) -> None:
        shape = list(value.shape)
        shape[stretch.dim] = shape[stretch.dim] // self._rows * self._size
        value.shape, value.stride = tuple(shape), value.stride and _restrided(value.shape, value.stride, tuple(shape))

    def _part(self, value: Value, stretch: Stretch | None) -> Value:
        """Return the value as one microbatch sees it: its rows along `stretch`, or all of it."""
        if (value, stretch) in self._parts:
            return self._parts[value, stretch]
        node, rule, is_early = value.node, self._rules[value.node], self._proof.states[value] is State.EARLY
        slot = stretch and slot_of(rule, rule.results[value.index], stretch)
        if is_early and not value.is_static:
            return self._wholes[value]
        is_light = node.is_view or node.kind == SHARE or (self._loop.recasts and _casts_weight(node))
        if self._may_repeat(node, slot) if stretch else is_light and not node.manual:
            self.in_loop(node, slot and shrinking(node, rule, slot, self._rows), f".again{slot.factor if slot else ''}")
        elif not is_early:
            raise mixes_samples(node)
        elif stretch:
            args = {"self": self._wholes[value], **self._place(stretch)}
            taken = self._add(value, f"part{stretch.dim}.", TAKE_PART, None, LOOP, value, **args)
            self._shrink(taken, stretch)
            self._parts[value, stretch] = taken
        else:
            self._parts[value, None] = self._add(value, "once", SHARE, None, BEFORE, value, self=self._wholes[value])
        return self._parts[value, stretch]

    def _may_repeat(self, node: Node, slot: Slot | None) -> bool:
        """Return whether each microbatch can compute its own rows of the node's result, so the whole is never made."""
        is_plain = node.kind == SHARE or (node.kind.startswith("aten::") and not is_heavy(node))
        is_steady = is_plain and len(node.values) == 1 and not ops.has_tag(node.op, "nondeterministic_seeded")
        return is_steady and not node.leader and slot is not None and may_split(node, self._rules[node], slot)


def _casts_weight(node: Node) -> bool:
    if node.kind != "aten::_to_copy":
        return False
    source = viewed(node.operands[0]).node
    return source.kind == "parameter" or _casts_weight(source)


@functools.lru_cache(maxsize=1 << 10)
def _restrided(shape: Shape, stride: Shape, smaller: Shape) -> Shape:
    """Return strides for the `smaller` shape in the same dimension order. Strides with gaps stay as they are."""
    order = dense_order(shape, stride)
    if order is None:
        return stride
    return tuple(math.prod(smaller[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))
