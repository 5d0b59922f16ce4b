"""Async tensor parallelism: compute a product in chunks of its columns, and reduce each while the next is computed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds, stream_seconds
from autoparallel.cost.moves import Cost, Interlude
from autoparallel.ir.kinds import FLOAT8_PRODUCT, aten_names
from autoparallel.ir.sharding.layout import Shape, local_shape, splits_of
from autoparallel.ir.sharding.route import REDUCTIONS
from autoparallel.ops.cost import CostCache
from autoparallel.passes.float8.casts import ScaledProduct
from autoparallel.schedule.collectives import CALLS_TO_START, Transfer, staging_of
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase, Redistribute
from autoparallel.schedule.lower.emit import Code
from autoparallel.schedule.lower.transfer import Exchange
from autoparallel.schedule.placed import Placed

LEAST_CHUNK_NBYTES, LEAST_CHUNK_WIDTH = 8 << 20, 256
_MOST_CHUNKS = 4
_PRODUCTS, _RESHAPES = aten_names("mm addmm") | {FLOAT8_PRODUCT}, aten_names("view _unsafe_view")


@dataclass(eq=False, slots=True)
class AsyncProduct(Instruction):
    """A matrix product and the reduction of its sum, in `count` chunks. `transfer` reduces one chunk."""

    product: Compute
    transfer: Transfer
    count: int

    does_arithmetic = True

    def group_axes(self, placed: Placed) -> tuple[int, ...]:
        return self.transfer.axes

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        """Return the cost of all chunks.

        Nothing hides the last chunk's reduction, and each chunk reads the left operand again.
        """
        cluster, transfer, count = costs.cluster, self.transfer, self.count
        staging, launch = staging_of(transfer, placed.mesh, cluster), cluster.launch_seconds
        whole = self.product.cost(placed, costs).seconds
        chunk = math.hypot(whole / count, stream_seconds(self.inputs[-2].nbytes, cluster)) + 3 * launch
        chunk += staging.packing_seconds
        joining = count * staging.unpacking_seconds + launch + copy_seconds(self.outputs[0].nbytes, cluster)
        besides = [chunk * cluster.overlaps] * (count - 1) + [0.0]
        return Cost(
            count * chunk + joining, [Interlude(transfer.kind, transfer.axes, staging.wire, x) for x in besides]
        )

    def workspace_nbytes(self, placed: Placed, cluster: Cluster) -> int:
        """Return the bytes of all chunks, which may be in flight at once and are joined when all have arrived."""
        (move,), scratch = self.transfer.moves, staging_of(self.transfer, placed.mesh, cluster).scratch
        own = self.product.workspace_nbytes(placed, cluster)
        return own + self.count * (move.inputs[0].nbytes + move.outputs[0].nbytes + scratch)

    @property
    def host_calls(self) -> float:
        return self.count * (CALLS_TO_START + 2)

    def sends(self, placed: Placed) -> bool:
        return True

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self.transfer.form

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        (sent,), exchange = self.transfer.moves[0].inputs, self.transfer.exchange(code)
        shape = local_shape(sent.value.shape, sent.layout, code.placed.mesh, code.rank.coords)
        multiply = self.product.multiply if isinstance(self.product, ScaledProduct) else _multiply
        return [code.call(lambda *x: multiply_in_chunks(multiply, exchange, shape, *x), "async_product", inputs)]


def _multiply(*operands: Tensor) -> Tensor:
    return torch.addmm(*operands) if len(operands) == 3 else torch.mm(*operands)


def multiply_in_chunks(multiply: Callable[..., Tensor], exchange: Exchange, shape: Shape, *operands: Tensor) -> Tensor:
    """Return the reduced product. `shape` is that of one chunk as it is sent. A bias or scales precede the matrices."""
    *others, left, right = operands
    started = []
    for start in range(0, right.shape[-1], shape[-1]):
        *own, columns = (each.narrow(-1, start, shape[-1]) if each.ndim else each for each in (*others, right))
        started.append(exchange.start(multiply(*own, left, columns).view(shape)))
    return torch.cat([exchange.finish(each)[0] for each in started], -1)


def overlap_reductions(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> None:
    """Replace each large product whose sum goes straight to a reduction with an `AsyncProduct`.

    `wanted` holds the buffers that later phases read.
    """
    if not placed.overlaps_products:
        return
    readers: dict[Buffer, list[Instruction]] = defaultdict(list)
    for instr in phase.instructions:
        for buffer in instr.inputs:
            readers[buffer].append(instr)
    read_later, changed = {*wanted, *phase.sinks.values()}, dict[Instruction, list[Instruction]]()
    for product in (each for each in phase.instructions if isinstance(each, Compute) and each.node.kind in _PRODUCTS):
        chain: list[Instruction] = [product]
        while len(readers[made := chain[-1].outputs[0]]) == 1 and made not in read_later:
            (reader,) = readers[made]
            chain.append(reader)
            if isinstance(reader, Redistribute) and (joined := _in_chunks(product, reader)):
                changed |= {instr: [] for instr in chain} | {product: [joined]}
            if not (isinstance(reader, Compute) and reader.node.kind in _RESHAPES):
                break
    phase.instructions = [each for instr in phase.instructions for each in changed.get(instr, [instr])]


def _in_chunks(product: Compute, reduction: Redistribute) -> AsyncProduct | None:
    move, width = reduction.move, product.node.result.shape[1]
    if any(product.node.args.get(name, 1) != 1 for name in ("alpha", "beta")):
        return None
    if move.kind not in REDUCTIONS or reduction.for_gradient or not product.node.result.is_static:
        return None
    bias = [] if isinstance(product, ScaledProduct) else product.inputs[:-2]
    value, columns = reduction.inputs[0].value, [*bias, product.inputs[-1], *reduction.outputs]
    if any(each.value.shape[-1:] != (width,) for each in columns) or not all(x.is_static for x in product.node.inputs):
        return None
    if any(split.dim == each.value.ndim - 1 for each in columns for _, split in splits_of(each.layout)):
        return None
    most = min(_MOST_CHUNKS, reduction.inputs[0].nbytes // LEAST_CHUNK_NBYTES)
    count = next((count for count in range(most, 1, -1) if width % (count * LEAST_CHUNK_WIDTH) == 0), 0)
    if not count:
        return None
    narrow = replace(value, shape=(*value.shape[:-1], width // count), stride=None)
    sent, received = (
        Buffer(narrow, each.layout, each.dtype, each.nbytes // count)
        for each in (*reduction.inputs, *reduction.outputs)
    )
    transfer = Transfer(move.kind, move.axes, [[replace(reduction, inputs=[sent], outputs=[received])]])
    return AsyncProduct(product.node, product.inputs, reduction.outputs, product, transfer, count)
