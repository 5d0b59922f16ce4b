"""Let a product add to its sum over the microbatches, so that it is not written out and read again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import torch

from autoparallel.graph.kinds import ADD_PART
from autoparallel.graph.nodes import SHARE, Node
from autoparallel.schedule.phases import ACCUMULATE, COMPUTE, Buffer, Phase, Step
from autoparallel.schedule.placed import Placed


def sum_dtype(term: torch.dtype) -> torch.dtype:
    """Return the dtype in which terms are summed: float32 for half precision, and otherwise their own."""
    return torch.float32 if term.is_floating_point and term.itemsize < 4 else term


def can_add_product(term: torch.dtype, total: torch.dtype, for_gpu: bool) -> bool:
    """Return whether a matrix product can add to a sum as it goes. Only a GPU's products can widen."""
    return term == total or (for_gpu and total == sum_dtype(term))


def product_of(node: Node, for_gpu: bool) -> Node | None:
    """Return the matrix product that the node sums over the microbatches, if it can add to that sum itself."""
    if node.kind != ADD_PART:
        return None
    value, total = node.operands[0], node.result
    while value.node.kind == SHARE or (value.node.kind == "aten::_to_copy" and value.dtype == total.dtype):
        (value,) = value.node.operands
    if value.node.kind == "aten::mm" and value.is_static and value.dtype and total.dtype:
        return value.node if can_add_product(value.dtype, total.dtype, for_gpu) else None
    return None


def with_products_adding(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> Phase:
    """Of an arranged phase. `wanted` is what later phases read."""
    reads = Counter(buffer for step in phase.steps for buffer in step.inputs)
    makers = {
        buffer: step for step in phase.steps if step.kind == COMPUTE for buffer in step.outputs if buffer not in wanted
    }
    changed: dict[Step, list[Step]] = {}
    for step in (step for step in phase.steps if step.kind == ACCUMULATE):
        product, chain = product_of(step.node, placed.for_gpu), [step]
        while product and reads[read := chain[-1].inputs[-1]] == 1 and read in makers:
            chain.append(maker := makers[read])
            if maker.node is product:
                changed |= {each: [] for each in chain}
                changed[maker] = [replace(step, inputs=[step.inputs[0], *maker.inputs], product=maker)]
                break
    steps = [each for step in phase.steps for each in changed.get(step, [step])]
    return replace(phase, steps=_after_compiled(steps, placed) if placed.compiles else steps, windows={})


def _after_compiled(steps: list[Step], placed: Placed) -> list[Step]:
    """No compiler takes such a product, so it waits until what is compiled together has run."""
    ordered, waiting = list[Step](), list[Step]()
    for step in steps:
        if waiting and (step.exchange or placed.segments.index[step.node] != placed.segments.index[waiting[0].node]):
            ordered, waiting = ordered + waiting, []
        (waiting if step.product else ordered).append(step)
    return ordered + waiting
