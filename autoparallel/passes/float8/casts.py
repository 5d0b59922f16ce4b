"""Split each float8 product into the casts of its operands and the product itself.

A rank casts the shard that it multiplies, after any move, so no activation's scale needs a collective. Products that
read the same shard share one cast.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from autoparallel.cost.moves import Cost
from autoparallel.ir.kinds import FLOAT8_PRODUCT
from autoparallel.ir.nodes import Value
from autoparallel.ops.cost import CostCache
from autoparallel.passes.float8 import cost, kernels
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.lower.emit import Code
from autoparallel.schedule.placed import Placed
from compat.kernels import scaled_mm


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
            value = replace(operand.value, dtype=self.dtype, stride=None)
            self.outputs.append(Buffer(value, operand.layout, self.dtype, operand.numel))
        return self.outputs[1 + self.forms.index(form)]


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


def _identity(buffer: Buffer, views: Mapping[Buffer, Instruction], placed: Placed) -> tuple[Hashable, bool]:
    """Return a key that is equal for equal views of one buffer, and whether this is the transpose of such a view."""
    is_transposed, steps = False, list[Hashable]()
    while (view := views.get(buffer)) and len(view.inputs) == len(view.outputs) == 1:
        if view.node.kind == "aten::t" and not steps:
            is_transposed = not is_transposed
        else:
            steps.append((placed.graph.signatures[view.node], buffer.layout))
        buffer = view.inputs[0]
    return (buffer, *steps), is_transposed


def share_casts(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> None:
    if not placed.graph.of_kind(FLOAT8_PRODUCT):
        return
    views = {buffer: instr for instr in phase.instructions if instr.is_view for buffer in instr.outputs}
    fused = {x: instr for instr in phase.instructions if placed.compiles and instr.fuses(placed) for x in instr.outputs}
    casts: dict[Hashable, tuple[Cast, bool]] = {}
    ordered: list[Instruction] = []

    def narrow(product: Instruction, at: int) -> tuple[Buffer, Buffer]:
        """Return the scale and the float8 values of a product's operand."""
        operand, dtype = product.inputs[at], product.node["right" if at else "left"]
        if cost.is_float8(operand.value):
            return product.inputs[2], operand
        key, is_transposed = _identity(operand, views, placed)
        key = key, dtype, placed.segments.index[product.node]
        if key not in casts:
            scale = Buffer(Value(product.node, (), torch.float32), (None,) * len(placed.mesh), torch.float32, 4)
            maker = fused.get(operand.root)
            is_fused = isinstance(maker, Compute) and maker.piece_key(placed) == product.piece_key(placed)
            casts[key] = Cast(product.node, [operand], [scale], dtype, is_fused), is_transposed
            ordered.append(casts[key][0])
        cast, was_transposed = casts[key]
        return cast.outputs[0], cast.values_for(operand, (is_transposed != was_transposed, bool(at)))

    for instr in phase.instructions:
        if isinstance(instr, Compute) and instr.node.kind == FLOAT8_PRODUCT:
            scales, matrices = zip(narrow(instr, 0), narrow(instr, 1), strict=True)
            instr = ScaledProduct(instr.node, [*scales, *matrices], instr.outputs)
        ordered.append(instr)
    read = {*wanted, *phase.sinks.values(), *(buffer for instr in ordered for buffer in instr.inputs)}
    # A view that is no longer read would keep the wide tensor alive.
    phase.instructions = [instr for instr in ordered if not (instr.is_view and read.isdisjoint(instr.outputs))]
