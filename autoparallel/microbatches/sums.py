"""Add up results over the microbatches. A product adds to its sum itself, and so is not written and read again."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from torch import fx

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds
from autoparallel.cost.moves import Cost
from autoparallel.ir.kinds import FLOAT8_PRODUCT
from autoparallel.ir.nodes import ADD_PART, SHARE, Node
from autoparallel.microbatches.rows import Accumulator
from autoparallel.ops.aten.matmul import can_add_product
from autoparallel.ops.cost import CostCache
from autoparallel.passes.async_tp import AsyncProduct
from autoparallel.schedule.collectives import Collective
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.lower.emit import Code
from autoparallel.schedule.placed import Placed
from compat.kernels import can_add_scaled_product


@dataclass(eq=False, slots=True)
class Accumulate(Instruction):
    """Hand a microbatch's result to the `Accumulator` that is the first input."""

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        return costs.of(placed.op(self.node))

    @property
    def gains_from_compiling(self) -> bool:
        return False

    def piece_key(self, placed: Placed) -> Hashable:
        return Accumulate

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return [code.call(Accumulator.add, "add_part", inputs)]


@dataclass(eq=False, slots=True)
class AccumulateProduct(Accumulate):
    """Compute `product` straight into the accumulator's sum, which it reads and writes while it multiplies."""

    product: Instruction

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        nbytes = self.product.outputs[0].numel * self.node.result.itemsize
        return Cost(math.hypot(self.product.cost(placed, costs).seconds, copy_seconds(nbytes, costs.cluster)))

    def workspace_nbytes(self, placed: Placed, cluster: Cluster) -> int:
        """Return the bytes of the product if it must be widened: an older torch makes it first, and then adds it."""
        (term,) = self.product.outputs
        return term.nbytes * (term.dtype != self.node.result.dtype)

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return [code.call(Accumulator.add_product, "add_product", inputs)]


def product_of(node: Node, for_gpu: bool) -> Node | None:
    """Return the matrix product that the node sums over the microbatches, if it can add to that sum itself."""
    if node.kind != ADD_PART:
        return None
    value, total = node.operands[0], node.result
    while value.node.kind == SHARE or (value.node.kind == "aten::_to_copy" and value.dtype == total.dtype):
        (value,) = value.node.operands
    is_product = value.node.kind == "aten::mm" or (value.node.kind == FLOAT8_PRODUCT and can_add_scaled_product())
    if is_product and value.is_static and value.dtype and total.dtype:
        return value.node if can_add_product(value.dtype, total.dtype, for_gpu) else None
    return None


def with_products_adding(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> Phase:
    """Return an arranged phase in which products add straight into their accumulators, where they can.

    `wanted` holds the buffers that later phases read.
    """
    reads = Counter(buffer for instr in phase.instructions for buffer in instr.inputs)
    makers = {
        buffer: instr
        for instr in phase.instructions
        if isinstance(instr, Compute)
        for buffer in instr.outputs
        if buffer not in wanted
    }
    changed: dict[Instruction, list[Instruction]] = {}
    for instr in (instr for instr in phase.instructions if isinstance(instr, Accumulate)):
        product, chain = product_of(instr.node, placed.for_gpu), list[Instruction]([instr])
        while product and reads[read := chain[-1].inputs[-1]] == 1 and read in makers:
            chain.append(maker := makers[read])
            if maker.node is product:
                changed |= {each: [] for each in chain}
                changed[maker] = [
                    AccumulateProduct(
                        instr.node, [instr.inputs[0], *maker.inputs], instr.outputs, maker, for_gradient=True
                    )
                ]
                break
    instructions = [each for instr in phase.instructions for each in changed.get(instr, [instr])]
    return replace(
        phase, instructions=_after_compiled(instructions, placed) if placed.compiles else instructions, windows={}
    )


def _after_compiled(instructions: list[Instruction], placed: Placed) -> list[Instruction]:
    """Delay each `AccumulateProduct`, which no compiler takes, until the instructions compiled together have run."""
    ordered, waiting = list[Instruction](), list[Instruction]()
    for instr in instructions:
        if waiting and (
            isinstance(instr, Collective | AsyncProduct)
            or placed.segments.index[instr.node] != placed.segments.index[waiting[0].node]
        ):
            ordered, waiting = ordered + waiting, []
        (waiting if isinstance(instr, AccumulateProduct) else ordered).append(instr)
    return ordered + waiting
