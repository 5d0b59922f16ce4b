"""Cut a product whose sum must be reduced into strips, so that most of the reduction runs beside it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from autoparallel.graph.kinds import aten_names
from autoparallel.schedule.phases import COMPUTE, STRIPS, Buffer, Phase, Step, Strips, Transfer
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.layout import splits_of
from autoparallel.sharding.route import REDUCTIONS

LEAST_STRIP_NBYTES, LEAST_STRIP_WIDTH = 8 << 20, 256
_MOST_STRIPS = 4
_PRODUCTS, _RESHAPES = aten_names("mm addmm"), aten_names("view _unsafe_view")


def reduce_in_strips(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> None:
    """`wanted` is what later phases read."""
    if not placed.overlaps_products:
        return
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in phase.steps:
        for buffer in step.inputs:
            readers[buffer].append(step)
    read_later, changed = {*wanted, *phase.sinks.values()}, dict[Step, list[Step]]()
    for product in (step for step in phase.steps if step.kind == COMPUTE and step.node.kind in _PRODUCTS):
        chain = [product]
        while len(readers[made := chain[-1].outputs[0]]) == 1 and made not in read_later and not chain[-1].move:
            (step,) = readers[made]
            if not (step.move or (step.kind == COMPUTE and step.node.kind in _RESHAPES)):
                break
            chain.append(step)
        if strips := _strips(product, chain[-1]):
            changed |= {step: [] for step in chain}
            changed[product] = [Step(STRIPS, product.node, product.inputs, chain[-1].outputs, strips=strips)]
    phase.steps = [each for step in phase.steps for each in changed.get(step, [step])]


def _strips(product: Step, reduction: Step) -> Strips | None:
    move, width = reduction.move, product.node.result.shape[1]
    if any(product.node.args.get(name, 1) != 1 for name in ("alpha", "beta")):
        return None
    if not move or move.kind not in REDUCTIONS or reduction.for_gradient or not product.node.result.is_static:
        return None
    value, columns = reduction.inputs[0].value, [*product.inputs[:-2], product.inputs[-1], *reduction.outputs]
    if any(each.value.shape[-1:] != (width,) for each in columns) or not all(x.is_static for x in product.node.inputs):
        return None
    if any(split.dim == each.value.ndim - 1 for each in columns for _, split in splits_of(each.layout)):
        return None
    most = min(_MOST_STRIPS, reduction.inputs[0].nbytes // LEAST_STRIP_NBYTES)
    count = next((count for count in range(most, 1, -1) if width % (count * LEAST_STRIP_WIDTH) == 0), 0)
    if not count:
        return None
    narrow = replace(value, shape=(*value.shape[:-1], width // count), stride=None)
    sent, received = (
        Buffer(narrow, each.layout, each.dtype, each.nbytes // count)
        for each in (*reduction.inputs, *reduction.outputs)
    )
    return Strips(Transfer(move.kind, move.axes, [[replace(reduction, inputs=[sent], outputs=[received])]]), count)
