"""Views of DTensors. One that stays within each shard views the shard, and any other views a `Mirror`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch.distributed.tensor import DTensor

from compat.dtensor.layouts import Layout, layout_of
from compat.dtensor.mirrors import Mirror, are_same_strides
from compat.dtensor.rules import name_of
from compat.dtensor.tensor import alias_of, become, mirror_of, wrap_view
from compat.eager.subclasses import counting_changes, like_a_view_of
from compat.ops import name_arguments
from compat.ops.writes import tensors_of

aten = torch.ops.aten
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_SLICES = ("slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")


def alias(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> DTensor:
    with like_a_view_of(args[0]):
        return alias_of(args[0])


def view(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensor, *rest = args
    layout, mirror, local = layout_of(tensor), mirror_of(tensor), tensor._local_tensor
    # The same op on a tensor with no data checks the arguments, and gives the shapes and strides of eager mode.
    probe = torch.empty(1 << 48, dtype=tensor.dtype, device="meta")
    probed = op(probe.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *rest, **kwargs)
    geometries = tensors_of(probed)
    layouts = [_layout_after(op, name_arguments(op, args, kwargs), layout, each) for each in geometries]
    if None in layouts:
        if isinstance(local, FakeTensor) and TracingContext.try_get():
            raise UnsupportedOperatorException(op)  # Dynamo then ends its graph here, and runs the op as it is
        mirror = Mirror(tensor)
        local, layouts = mirror.whole, [layout.replicated(each.shape) for each in geometries]
    with counting_changes():
        if op is aten.as_strided.default:
            views = [_as_strided(tensor, local, geometries[0], mirror)]
        elif op is not aten.view.dtype and name_of(op) in (*_RESHAPES, "expand"):
            shape = layouts[0].local_shape  # type: ignore[union-attr]
            views = [local.expand(shape) if name_of(op) == "expand" else local.view(shape)]
        elif name_of(op) == "slice" and geometries[0].shape == tensor.shape:
            views = [local]
        else:
            views = tensors_of(op(local, *rest, **kwargs))
    with like_a_view_of(tensor):
        results = [wrap_view(*each, mirror) for each in zip(views, layouts, geometries, strict=True)]  # type: ignore[arg-type]
    return results[0] if isinstance(probed, Tensor) else results


def _as_strided(tensor: Tensor, whole: Tensor, geometry: Tensor, mirror: Mirror | None) -> Tensor:
    if not are_same_strides(tensor, whole.stride()) or (mirror and not mirror.has_base_strides):
        raise RuntimeError("as_strided cannot be used on a DTensor that has gaps in memory. Call contiguous() first.")
    offset = whole.storage_offset() + geometry.storage_offset() - tensor.storage_offset()
    return whole.as_strided(geometry.shape, geometry.stride(), offset)


def _layout_after(op: Any, named: Mapping[str, Any], layout: Layout, result: Tensor) -> Layout | None:
    """Return the layout of a view, or None unless it is proved to stay within each shard."""
    if layout.is_pending:
        return None
    follow = _follower(op, named, layout, tuple(result.shape))
    splits = []
    for axis, dim in enumerate(layout.splits):
        splits.append(None if dim is None else follow(dim))
        if dim is not None and splits[-1] is None and layout.mesh.size(axis) > 1:
            return None
    return layout.derived(result.shape, splits)


def _follower(op: Any, named: Mapping[str, Any], layout: Layout, shape: tuple[int, ...]) -> Callable[[int], int | None]:
    """Return a function from a split dimension to the one that it becomes, or to None if the view crosses it."""
    name, ndim = name_of(op), len(layout.shape)
    if op is aten.view.dtype or name in ("expand", "view_as_real", "view_as_complex", "_conj", "_neg_view"):
        added = len(shape) - ndim if name == "expand" else 0
        return lambda dim: dim + added if shape[dim + added : dim + added + 1] == (layout.shape[dim],) else None
    if name in _RESHAPES:
        return lambda dim: _after_reshape(layout, dim, shape)
    if name in _SLICES:
        is_all = name == "slice" and shape == layout.shape
        return lambda dim: dim if is_all or dim != named["dim"] % ndim else None
    match name:
        case "select" | "unbind":
            return lambda dim: None if dim == named["dim"] % ndim else dim - (dim > named["dim"] % ndim)
        case "permute":
            return lambda dim: [each % ndim for each in named["dims"]].index(dim)
        case "t" | "transpose":
            pair = [named.get("dim0", 0), named.get("dim1", -1)]
            return lambda dim: {pair[0] % ndim: pair[1] % ndim, pair[1] % ndim: pair[0] % ndim}.get(dim, dim)
    return lambda dim: None


def _after_reshape(layout: Layout, dim: int, shape: tuple[int, ...]) -> int | None:
    """Return the dimension of the new `shape` that the split `dim` becomes, or None if there is none.

    It must have as many elements before it as `dim` has, and its chunks must end at the same elements.
    """
    old, ranks = layout.shape[dim], math.prod(map(layout.mesh.size, layout.at_home.axes_of(dim)))
    for new, size in enumerate(shape if math.prod(shape) else ()):
        is_even = old % ranks == 0 and size % ranks == 0
        if math.prod(shape[:new]) == math.prod(layout.shape[:dim]) and (size == old or is_even):
            return new
    return None


def in_place(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> DTensor:
    """Run an op that changes a tensor's shape in place, such as `t_`."""
    tensor, name = args[0], name_of(op)
    if name in ("t", "transpose", "squeeze", "unsqueeze"):
        become(tensor, getattr(aten, name)(tensor.detach(), *args[1:], **kwargs))
    elif name != "detach" and not (name == "resize" and tuple(args[1]) == tuple(tensor.shape)):
        raise RuntimeError(f"{op} cannot be used on a DTensor. Assign a new tensor to its .data, or use copy_().")
    return tensor
