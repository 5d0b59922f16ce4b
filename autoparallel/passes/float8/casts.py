"""Split each float8 product into the casts of its operands and the product itself.

A rank casts the shard that it multiplies, with a scale of its own. Products that read the same shard share one cast.
An activation that is gathered only to be multiplied is cast first, so that it travels in half the bytes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from autoparallel.cost.moves import Cost, Interlude
from autoparallel.ir.kinds import FLOAT8_PRODUCT, aten_names
from autoparallel.ir.nodes import Value
from autoparallel.ir.sharding.route import ALL_GATHER, ALL_REDUCE
from autoparallel.ops.cost import CostCache
from autoparallel.passes.float8 import cost, kernels
from autoparallel.schedule.collectives import CALLS_TO_START
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase, move_of
from autoparallel.schedule.lower.emit import Code
from autoparallel.schedule.placed import Placed
from compat.kernels import scaled_mm

_RESHAPES = aten_names("view _unsafe_view t")


@dataclass(eq=False, slots=True)
class Cast(Instruction):
    """Cast a matrix to float8. Its outputs are the scale, and then the values in each of `forms`."""

    dtype: torch.dtype
    is_fused: bool  # whether a compiler takes its maximum in the kernel that writes it
    forms: list[kernels.Form] = field(default_factory=list)

    does_arithmetic = True

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        written = sum(buffer.nbytes for buffer in self.outputs)
        return Cost(cost.cast_seconds(self.inputs[0].nbytes, written, costs.cluster, self.is_fused))

    @property
    def host_calls(self) -> float:
        return cost.CAST_LAUNCHES

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self.dtype, tuple(self.forms)

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        cast = functools.partial(kernels.cast, dtype=self.dtype, forms=tuple(self.forms))
        return code.unpack(code.call(cast, "to_float8", inputs), range(len(self.outputs)))

    def values_for(self, operand: Buffer, form: kernels.Form) -> Buffer:
        if form not in self.forms:
            self.forms.append(form)
            self.outputs.append(_narrow(operand, self.dtype))
        return self.outputs[1 + self.forms.index(form)]


@dataclass(eq=False, slots=True)
class CastToGather(Instruction):
    """Cast a shard to float8 with the same scale as the ranks on `axes`. Its outputs are the scale and the values."""

    axes: tuple[int, ...]

    does_arithmetic = True

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        seconds = cost.cast_seconds(self.inputs[0].nbytes, self.outputs[1].nbytes, costs.cluster)
        return Cost(seconds + costs.cluster.launch_seconds, [Interlude(ALL_REDUCE, (x,), 4) for x in self.axes])

    @property
    def host_calls(self) -> float:
        return cost.CAST_LAUNCHES + CALLS_TO_START * len(self.axes)

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self.axes

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        rank, axes, dtype = code.rank, self.axes, self.outputs[1].dtype
        assert dtype is not None

        def largest(bits: Tensor) -> Tensor:
            return functools.reduce(lambda own, axis: rank.all_reduce(own, "max", axis), axes, bits)

        return code.unpack(code.call(lambda x: kernels.cast_alike(x, dtype, largest), "to_float8", inputs), range(2))


@dataclass(eq=False, slots=True)
class Reorder(Instruction):
    """Copy a gathered float8 matrix into the memory order that a product needs."""

    form: kernels.Form

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self.form

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return [code.call(functools.partial(kernels.in_form, form=self.form), "reorder", inputs)]


def _narrow(like: Buffer, dtype: torch.dtype) -> Buffer:
    return Buffer(replace(like.value, dtype=dtype), like.layout, dtype, like.numel)


def _scale(like: Buffer) -> Buffer:
    return Buffer(Value(like.value.node, (), torch.float32), (None,) * len(like.layout), torch.float32, 4)


def _multiply(dtype: Any, left_scale: Tensor, right_scale: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return scaled_mm(left, right, left_scale, right_scale, dtype)


@dataclass(eq=False, slots=True)
class ScaledProduct(Compute):
    """Multiply two float8 matrices. Its inputs are their scales, and then the matrices."""

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        return Cost(cost.multiply_seconds(placed.op(self.node), costs.cluster))

    @property
    def multiply(self) -> Callable[..., Tensor]:
        return functools.partial(_multiply, self.node.result.dtype)

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return [code.call(self.multiply, "scaled_mm", inputs)]


def _identity(buffer: Buffer, makers: Mapping[Buffer, Instruction], placed: Placed) -> tuple[Hashable, bool]:
    """Return a key that is equal for equal views of one buffer, and whether this is the transpose of such a view."""
    is_transposed, steps = False, list[Hashable]()
    while (view := makers.get(buffer)) and view.is_view and len(view.inputs) == len(view.outputs) == 1:
        if view.node.kind == "aten::t" and not steps:
            is_transposed = not is_transposed
        else:
            steps.append((placed.graph.signatures[view.node], buffer.layout))
        buffer = view.inputs[0]
    return (buffer, *steps), is_transposed


def _dtype_for(reader: Instruction, buffer: Buffer) -> torch.dtype | None:
    """Return the float8 dtype in which an instruction multiplies a buffer, or None if it reads it in another way."""
    if not (isinstance(reader, Compute) and reader.node.kind == FLOAT8_PRODUCT and reader.inputs.count(buffer) == 1):
        return None
    return reader.node["right" if reader.inputs.index(buffer) else "left"]


def _cast_before_gathers(phase: Phase, wanted: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """Cast each activation that only float8 products read before it is gathered. Return the gathered ones' scales."""
    dtypes: dict[Buffer, set[torch.dtype | None]] = defaultdict(set)
    views: dict[Buffer, list[Buffer]] = defaultdict(list)
    for buffer in filter(None, (*wanted, *phase.sinks.values())):
        dtypes[buffer.root].add(None)
    for instr in phase.instructions:
        if instr.is_view and instr.node.kind in _RESHAPES:
            views[instr.inputs[0].root] += instr.outputs
        else:
            for buffer in instr.inputs:
                dtypes[buffer.root].add(_dtype_for(instr, buffer))
    ordered, scales = list[Instruction](), dict[Buffer, Buffer]()
    for instr in phase.instructions:
        if (move := move_of(instr)) and move.kind == ALL_GATHER and not instr.inputs[0].is_weight:
            (shard,), (whole,) = instr.inputs, instr.outputs
            if len(dtypes[whole]) == 1 and (dtype := dtypes[whole].pop()):
                scales[whole], instr.inputs = _scale(shard), [_narrow(shard, dtype)]
                ordered.append(CastToGather(instr.node, [shard], [scales[whole], *instr.inputs], move.axes))
                for each in (whole, *views[whole]):
                    each.nbytes, each.value, each.dtype = each.numel, replace(each.value, dtype=dtype), dtype
        ordered.append(instr)
    phase.instructions = ordered
    return scales


class _Caster:
    """Gives a phase's products their float8 operands, and lists the instructions that make those."""

    def __init__(self, phase: Phase, scales: Mapping[Buffer, Buffer], placed: Placed) -> None:
        self.ordered, self._scales, self._placed = list[Instruction](), scales, placed
        self._makers = {buffer: instr for instr in phase.instructions for buffer in instr.outputs}
        self._casts: dict[Hashable, tuple[Cast, bool]] = {}
        self._copies: dict[Hashable, Buffer] = {}

    def operand(self, product: Instruction, at: int) -> tuple[Buffer, Buffer]:
        """Return the scale and the float8 values of one of a product's matrices."""
        operand, placed = product.inputs[at], self._placed
        key, is_transposed = _identity(operand, self._makers, placed)
        if operand.root in self._scales:
            return self._scales[operand.root], self._reordered(product, at, (key, is_transposed, at))
        if cost.is_float8(operand.value):
            return product.inputs[2], operand
        dtype = product.node["right" if at else "left"]
        key = key, dtype, placed.segments.index[product.node]
        if key not in self._casts:
            maker = self._makers.get(operand.root)
            is_near = isinstance(maker, Compute) and maker.piece_key(placed) == product.piece_key(placed)
            is_fused = bool(maker and is_near and placed.compiles and maker.fuses(placed))
            self._casts[key] = Cast(product.node, [operand], [_scale(operand)], dtype, is_fused), is_transposed
            self.ordered.append(self._casts[key][0])
        cast, was_transposed = self._casts[key]
        return cast.outputs[0], cast.values_for(operand, (is_transposed != was_transposed, bool(at)))

    def _reordered(self, product: Instruction, at: int, key: Hashable) -> Buffer:
        operand = product.inputs[at]
        if not operand.dtype or not operand.value.stride or operand.value.stride[1 - at] == 1:
            return operand
        if key not in self._copies:
            self._copies[key] = _narrow(operand, operand.dtype)
            self.ordered.append(Reorder(product.node, [operand], [self._copies[key]], (False, bool(at))))
        return self._copies[key]


def share_casts(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> None:
    """Replace each float8 product with a `ScaledProduct`. `wanted` holds the buffers that later phases read."""
    if not placed.graph.of_kind(FLOAT8_PRODUCT):
        return
    caster = _Caster(phase, _cast_before_gathers(phase, wanted), placed)
    for instr in phase.instructions:
        if isinstance(instr, Compute) and instr.node.kind == FLOAT8_PRODUCT:
            scales, matrices = zip(caster.operand(instr, 0), caster.operand(instr, 1), strict=True)
            instr = ScaledProduct(instr.node, [*scales, *matrices], instr.outputs)
        caster.ordered.append(instr)
    read = {*wanted, *phase.sinks.values(), *(buffer for instr in caster.ordered for buffer in instr.inputs)}
    # A view that is no longer read would keep the wide tensor alive.
    phase.instructions = [instr for instr in caster.ordered if not (instr.is_view and read.isdisjoint(instr.outputs))]
