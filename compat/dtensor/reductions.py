"""Reductions over a split dimension. The ranks' results are combined at once, so one rank alone can read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compat.dtensor import general
from compat.dtensor.collectives import broadcast, moved, stacked, summed
from compat.dtensor.layouts import Layout, layout_of
from compat.dtensor.rules import name_of, reduced_dims
from compat.dtensor.tensor import wrap
from compat.ops import call_arguments, name_arguments

aten = torch.ops.aten
SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)


def norm_of_norms(norms: Tensor, order: float) -> Tensor:
    return norms.sum(0) if order == 0 else torch.linalg.vector_norm(norms, order, 0)


# How the results of the shards, stacked in the first dimension, give that of the whole.
COMBINED: dict[Any, Callable[[Tensor, Mapping[str, Any]], Tensor]] = {
    **dict.fromkeys([aten.amax.default, aten.max.default], lambda parts, _: parts.amax(0)),
    **dict.fromkeys([aten.amin.default, aten.min.default], lambda parts, _: parts.amin(0)),
    **dict.fromkeys([aten.any.default, aten.any.dim, aten.any.dims], lambda parts, _: parts.any(0)),
    **dict.fromkeys([aten.all.default, aten.all.dim, aten.all.dims], lambda parts, _: parts.all(0)),
    aten._is_any_true.default: lambda parts, _: parts.any(0),
    aten._is_all_true.default: lambda parts, _: parts.all(0),
    aten.count_nonzero.default: lambda parts, _: parts.sum(0),
    aten.count_nonzero.dim_IntList: lambda parts, _: parts.sum(0),
    aten.linalg_vector_norm.default: lambda parts, named: norm_of_norms(parts, named["ord"]),
}


def reduce(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    named = name_arguments(op, args, kwargs)
    tensor = named["self"]
    if op in SUMS and not named.get("dim"):  # autograd passes an empty list for all of them
        named = named | {"dim": None}
    layout, dims = layout_of(tensor).summed(), reduced_dims(named)
    # The maximum of an empty shard does not exist. Such a dimension is short, so gathering it costs little.
    if not dims or not layout.axes_of(*dims) or (op not in SUMS and any(map(layout.has_empty_shards, dims))):
        return general.run(op, args, kwargs)
    local = moved(tensor._local_tensor, layout_of(tensor), layout)
    if op in SUMS:
        result = _sum(local, layout, dims, named, name_of(op) == "mean")
    else:
        result = _combined(op, local, layout, dims, named)
    kept = [dim for dim in range(tensor.ndim) if dim not in dims or named.get("keepdim")]
    shape = tuple(1 if dim in dims else layout.shape[dim] for dim in kept)
    splits = tuple(None if dim is None or dim in dims else kept.index(dim) for dim in layout.splits)
    return wrap(result, layout.derived(shape, splits))


def _combined(op: Any, local: Tensor, layout: Layout, dims: list[int], named: Mapping[str, Any]) -> Tensor:
    home = layout.home if layout.home and layout.splits[layout.home.axis] in dims else None
    if home and not layout.is_here:  # this only finds the shape and the dtype of what the tensor's stage will send
        local = local.new_zeros([1 if dim in dims else size for dim, size in enumerate(local.shape)])
    local_args, local_kwargs = call_arguments(op, {**named, "self": local})
    result = op(*local_args, **local_kwargs)
    for axis in layout.at_home.axes_of(*dims):
        result = COMBINED[op](stacked(result, layout.mesh, axis), named)
    return broadcast(result, layout.mesh, *home) if home else result


def _sum(local: Tensor, layout: Layout, dims: list[int], named: Mapping[str, Any], is_mean: bool) -> Tensor:
    dtype = named.get("dtype") or local.dtype
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if is_mean and not is_inexact:
        raise RuntimeError(f"mean() needs a floating point or complex dtype, but got {dtype}.")
    wide = (
        torch.promote_types(dtype, torch.float32) if is_inexact else torch.int64
    )  # a shard's sum may overflow float16
    total = local.to(dtype).sum(dims, keepdim=bool(named.get("keepdim")), dtype=wide)
    for axis in layout.axes_of(*dims):
        total = summed(total, layout.mesh, axis)
    total = total / math.prod(layout.shape[dim] for dim in dims) if is_mean else total
    return total.to(dtype) if is_inexact or named.get("dtype") else total
