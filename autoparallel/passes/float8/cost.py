"""What float8 products and their casts cost."""

from __future__ import annotations

import math

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost, Interlude
from autoparallel.ir.nodes import Value
from autoparallel.ir.sharding.route import ALL_REDUCE
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import VECTOR_NBYTES, shard_shapes
from compat.kernels import FLOAT8_ALIGNMENT

CAST_LAUNCHES = 3  # two for the maximum, and one to scale and narrow


def is_float8(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point and value.itemsize == 1


def cast_seconds(nbytes: float, written: float, cluster: Cluster, is_fused: bool = False) -> float:
    """Return the time to read a tensor once for its maximum, and again to write its float8 copies.

    With `is_fused`, the kernel that writes the tensor takes its maximum.
    """
    launches, reads = CAST_LAUNCHES - is_fused, 2 - is_fused
    return launches * cluster.launch_seconds + kernels.stream_seconds(reads * nbytes + written, cluster)


def pass_seconds(nbytes: float, cluster: Cluster) -> float:
    return cluster.launch_seconds + kernels.stream_seconds(nbytes, cluster)


def product_seconds(rows: int, depth: int, columns: int, itemsize: int, cluster: Cluster) -> float:
    """Return the time of a product of float8 matrices, whose result has `itemsize` bytes in each element."""
    nbytes = (rows + columns) * depth + rows * columns * itemsize
    return kernels.matmul_seconds(rows * columns, depth, nbytes, 1, VECTOR_NBYTES, cluster)


def _copies(op: ShardedOp) -> list[int]:
    """Return the bytes of each copy that pads a matrix, or gives a float8 operand the kernel's memory order."""
    (rows, depth), (_, columns), *_ = op.operand_shapes()
    is_shallow, is_narrow = depth % FLOAT8_ALIGNMENT, columns % FLOAT8_ALIGNMENT
    left, right = (
        is_float8(value) and value.stride and value.stride[dim] != 1
        for value, dim in zip(op.node.operands, (1, 0), strict=False)
    )
    copies = [
        (rows * depth, left or is_shallow),
        (depth * columns, right or is_shallow or is_narrow),
        (rows * columns * op.node.result.itemsize, is_narrow),
    ]
    return [nbytes for nbytes, is_made in copies if is_made]


def copied_nbytes(op: ShardedOp, cluster: Cluster) -> int:
    return sum(_copies(op))


def multiply_seconds(op: ShardedOp, cluster: Cluster) -> float:
    """Return the time of a float8 product, without the casts of its operands."""
    (rows, depth), (_, columns), *_ = op.operand_shapes()
    copying = sum(pass_seconds(2 * nbytes, cluster) for nbytes in _copies(op))
    if op.node.result.itemsize == 4 and any(scale.numel > 1 for scale in op.node.operands[2:]):
        copying += 2 * pass_seconds(8 * rows * columns, cluster)  # a float32 result gets its rows' scales afterwards
    return copying + product_seconds(rows, depth, columns, op.node.result.itemsize, cluster)


def product_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the solver's price, with an even share of the casts that several products are expected to read."""
    casts = sum(
        cast_seconds(math.prod(shape) * value.itemsize, math.prod(shape), cluster) / op.node["readers"][at]
        for at, (value, shape) in enumerate(shard_shapes(op)[:2])
        if not is_float8(value)
    )
    return Cost(casts + multiply_seconds(op, cluster))


def stream_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    return Cost(pass_seconds(sum(math.prod(shape) * value.itemsize for value, shape in shard_shapes(op)), cluster))


def maximum_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the cost of a reduction, with one all-reduce of its result for each axis that splits what it reduces."""
    nbytes = 4 * math.prod(shard_shapes(op)[-1][1])
    reductions = [Interlude(ALL_REDUCE, (axis,), nbytes) for axis in op.strategies.exchanges[op.choice]]
    launches = 1 + 2 * bool(reductions)
    return Cost(stream_cost(op, cluster).seconds + launches * cluster.launch_seconds, reductions)


def gain_seconds(rows: int, depth: int, columns: int, itemsize: int, readers: int, cluster: Cluster) -> float:
    """Return the time that float8 saves in the three products of a linear layer, after all their casts.

    The casts of its input are shared by that many `readers`.
    """
    products = (rows, depth, columns), (rows, columns, depth), (columns, rows, depth)
    nbytes = (rows * depth + rows * columns + depth * columns) * itemsize
    wide = sum(kernels.matmul_seconds(i * j, k, nbytes, itemsize, VECTOR_NBYTES, cluster) for i, k, j in products)
    narrow = sum(product_seconds(*sizes, itemsize, cluster) for sizes in products)
    inputs, gradients, weights = rows * depth, rows * columns, depth * columns
    casts = 2 * cast_seconds(inputs * itemsize, inputs, cluster) / readers  # once in forward, and once in backward
    casts += cast_seconds(gradients * itemsize, 2 * gradients, cluster)
    casts += cast_seconds(weights * itemsize, weights, cluster) + pass_seconds(2 * weights, cluster)
    return wide - narrow - casts
