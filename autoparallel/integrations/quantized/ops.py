"""The ops on packed weights, with their rules and costs."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost
from autoparallel.integrations.quantized import ao, bnb, rows
from autoparallel.integrations.quantized.library import Scheme
from autoparallel.integrations.quantized.rows import Format, sections_of
from autoparallel.ir.kinds import DEQUANTIZE
from autoparallel.ir.nodes import Graph, Node
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import shard_shapes
from autoparallel.ops.registry import rule
from autoparallel.ops.rule import Rule, make
from compat.eager.autocast import without_autocast

INT8_PRODUCT = "autoparallel::int8_product"
SCHEMES: dict[str, Scheme] = {
    **dict.fromkeys((rows.BNB_NF4, rows.BNB_FP4), bnb.FourBits()),
    rows.BNB_INT8: bnb.EightBits(),
    rows.TORCHAO_NF4: ao.NF4(),
    rows.TORCHAO_INT8: ao.Int8(),
}

_library = torch.library.Library("autoparallel", "FRAGMENT")
_library.define(
    "dequantize(Tensor packed, str kind, int columns, int block, int outer_block, ScalarType original,"
    " ScalarType wanted) -> Tensor"
)
_library.define("int8_product(Tensor x, Tensor packed, Tensor? outliers, float threshold) -> Tensor")


def dequantize(packed: Tensor, form: Format, dtype: torch.dtype) -> Tensor:
    """Return the values of a packed matrix, or of some of its rows."""
    return torch.ops.autoparallel.dequantize(packed, *form, dtype)


def int8_product(x: Tensor, packed: Tensor, threshold: float) -> Tensor:
    """Return `x @ weight.T` as LLM.int8 computes it.

    Its outlier columns depend on all rows, so they are found by ordinary ops, and the product itself is row by row.
    """
    flat = x.reshape(-1, x.shape[-1])
    outliers = (flat.half().abs() >= threshold).any(0) if threshold > 0 else None
    return torch.ops.autoparallel.int8_product(flat, packed, outliers, threshold).view(*x.shape[:-1], packed.shape[0])


def _blank_values(packed: Tensor, kind: str, columns: int, *rest: Any) -> Tensor:
    return packed.new_empty((packed.shape[0], columns), dtype=rest[-1])


def _dequantize(packed: Tensor, *args: Any) -> Tensor:
    if not len(packed):
        return _blank_values(packed, *args)
    form = Format(*args[:-1])
    return SCHEMES[form.kind].dequantize(sections_of(packed, form), form, args[-1])


def _blank_product(x: Tensor, packed: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], packed.shape[0]))


def _int8_product(x: Tensor, packed: Tensor, outliers: Tensor | None, threshold: float) -> Tensor:
    if not (len(x) and len(packed)):
        return _blank_product(x, packed)
    codes, scales = sections_of(packed, Format(rows.BNB_INT8, x.shape[1], x.shape[1], 0, x.dtype))
    with without_autocast():
        return bnb.int8_product(x, codes, scales, outliers, threshold).contiguous()


_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
_library.impl("int8_product", _int8_product, "CompositeExplicitAutograd")
torch.library.register_fake(DEQUANTIZE, _blank_values, lib=_library)
torch.library.register_fake(INT8_PRODUCT, _blank_product, lib=_library)


def _temporary_nbytes(op: ShardedOp, cluster: Cluster) -> int:
    """Return the bytes of the copied sections, and of what a lookup without a fused kernel makes."""
    node, (packed, values) = op.node, (math.prod(shape) for _, shape in shard_shapes(op))
    if node["kind"] != rows.TORCHAO_NF4:
        return packed
    return packed + 2 * values + values * node["original"].itemsize * (node["original"] != node["wanted"])


def _dequantize_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Price the bytes that the kernels read and write. All but bitsandbytes' 4 bits scale in a pass of their own."""
    packed, values = (math.prod(shape) * value.itemsize for value, shape in shard_shapes(op))
    passes = 1 if op.node["kind"] in (rows.BNB_NF4, rows.BNB_FP4) else 3
    moved = packed + 2 * _temporary_nbytes(op, cluster) + passes * values
    launches = 2 * (len(Format(*list(op.node.args.values())[1:-1]).sections) - 1)
    return Cost(kernels.copy_seconds(moved / 2, cluster) + launches * cluster.launch_seconds)


def _details(graph: Graph, *_: Any) -> dict[str, Any]:
    """Return how many weights the packed parameters stand for, so that a report counts those and not their bytes."""
    sizes = {graph.weights.get(node["packed"].node): node.result.numel for node in graph.of_kind(DEQUANTIZE)}
    pairs = [(numel, parameter.result.numel) for parameter, numel in sizes.items() if parameter]
    return {"quantized": {"weights": sum(x for x, _ in pairs), "nbytes": sum(x for _, x in pairs)}}


@rule(DEQUANTIZE, cost=_dequantize_cost, workspace=_temporary_nbytes, details=_details)
def _dequantize_rule(node: Node) -> Rule:
    return make(node, ["j _"], ["j _"])


def _product_nbytes(op: ShardedOp, cluster: Cluster) -> int:
    """Return the bytes of the copied weight, of the input in fp16 and in int8, and of the product in int32."""
    x, packed, *_, product = (math.prod(shape) for _, shape in shard_shapes(op))
    return packed + 3 * x + 4 * product


@rule(INT8_PRODUCT, heavy=True, workspace=_product_nbytes)
def _product_rule(node: Node) -> Rule:
    found = make(node, {"x": "i _", "packed": "j _", "outliers": "_"}, ["i j"])
    return replace(found, flops=2.0 * node.result.numel * node["x"].shape[1])
