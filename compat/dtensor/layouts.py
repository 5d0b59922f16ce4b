"""Describe which part of a tensor each rank holds."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

# For each mesh axis: the dimension that it splits, None if it replicates, or PENDING if its ranks hold terms of a sum.
Splits = tuple[int | None, ...]
PENDING = -1

_OWN_LOSSES = "_autoparallel_own_losses"
_CACHE_SIZE = 1 << 14
# Both caches are keyed by identity, because two equal meshes may have different process groups.
_by_value: dict[tuple[int, tuple[int, ...], Splits], Layout] = {}
_by_spec: dict[int, tuple[DTensorSpec, Layout]] = {}


class Layout:
    """A whole tensor's shape, and how a mesh splits it. `layout_for` caches layouts, so most compare by identity."""

    def __init__(self, mesh: DeviceMesh, shape: tuple[int, ...], splits: Splits) -> None:
        self.mesh, self.shape, self.splits = mesh, shape, splits
        self.is_pending = PENDING in splits
        self.is_replicated = all(dim is None for dim in splits)
        self.is_number = self.is_replicated and not shape
        self._specs: dict[tuple[torch.dtype, tuple[int, ...] | None], DTensorSpec] = {}

    def equals(self, other: Layout | None) -> bool:
        if other is self or other is None:
            return other is self
        return (other.shape, other.splits, other.mesh) == (self.shape, self.splits, self.mesh)

    def with_splits(self, splits: Sequence[int | None]) -> Layout:
        return layout_for(self.mesh, self.shape, tuple(splits))

    def replicated(self, shape: Sequence[int] | None = None) -> Layout:
        return layout_for(self.mesh, self.shape if shape is None else tuple(shape), (None,) * len(self.splits))

    def summed(self) -> Layout:
        """Return this layout with its pending sums reduced."""
        return self.with_splits([None if dim == PENDING else dim for dim in self.splits])

    def axes_of(self, *dims: int | None) -> list[int]:
        """Return the mesh axes of more than one rank that split one of `dims`."""
        return [axis for axis, dim in enumerate(self.splits) if dim in dims and self.mesh.size(axis) > 1]

    def span(self, dim: int, before: int | None = None, coords: Sequence[int] = ()) -> tuple[int, int]:
        """Return the start and length of this rank's part of `dim`, or of that of the rank at `coords`.

        With `before`, only earlier mesh axes count.
        """
        start, length = 0, self.shape[dim]
        for axis, split in enumerate(self.splits[:before]):
            if split == dim:
                chunk = -(-length // self.mesh.size(axis))
                skipped = min(chunk * (coords or self.coords)[axis], length)
                start, length = start + skipped, min(chunk, length - skipped)
        return start, length

    def has_empty_shards(self, dim: int) -> bool:
        length = self.shape[dim]
        for axis in self.axes_of(dim):  # the last rank's part is the shortest
            ranks = self.mesh.size(axis)
            length = max(length - -(-length // ranks) * (ranks - 1), 0)
        return length == 0

    @functools.cached_property
    def as_number(self) -> Layout:
        """The layout of a replicated tensor with no dimensions, on the same mesh."""
        return self.replicated(())

    @functools.cached_property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(Replicate() if dim is None else Partial() if dim == PENDING else Shard(dim) for dim in self.splits)

    @functools.cached_property
    def coords(self) -> tuple[int, ...]:
        return tuple(self.mesh.get_coordinate() or ())

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(self.span(dim)[1] for dim in range(len(self.shape)))

    def spec(self, dtype: torch.dtype, stride: tuple[int, ...] | None = None) -> DTensorSpec:
        """Return torch's description of a tensor with this layout. Without `stride` it is contiguous."""
        if stride is not None and not _are_numbers(stride):
            return self._new_spec(dtype, stride)
        if (dtype, stride) not in self._specs:
            self._specs[dtype, stride] = self._new_spec(dtype, stride)
        return self._specs[dtype, stride]

    def _new_spec(self, dtype: torch.dtype, stride: tuple[int, ...] | None) -> DTensorSpec:
        stride = tuple(torch._prims_common.make_contiguous_strides_for(self.shape)) if stride is None else stride
        return DTensorSpec(self.mesh, self.placements, TensorMeta(torch.Size(self.shape), stride, dtype))


def _are_numbers(sizes: Sequence[int]) -> bool:
    """Return whether all sizes are plain ints, and not symbols of `torch.compile`, which cannot be hashed."""
    return all(type(size) is int for size in sizes)


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _CACHE_SIZE:
        cache.clear()
    cache[key] = value


def layout_for(mesh: DeviceMesh, shape: tuple[int, ...], splits: Splits) -> Layout:
    if not _are_numbers(shape):
        return Layout(mesh, shape, splits)
    key = id(mesh), shape, splits
    if key not in _by_value:
        _remember(_by_value, key, Layout(mesh, shape, splits))
    return _by_value[key]


def with_own_losses(mesh: DeviceMesh) -> DeviceMesh:
    """Return an equal mesh for ranks that each have a batch and a loss of their own, as under DDP.

    On it, an op between a DTensor and a plain tensor gives a plain one, and the ranks' gradients are averaged.
    """
    other = mesh if has_own_losses(mesh) else copy.copy(mesh)
    vars(other)[_OWN_LOSSES] = True
    return other


def has_own_losses(mesh: DeviceMesh) -> bool:
    return _OWN_LOSSES in vars(mesh)


def is_supported(placement: Placement) -> bool:
    return type(placement) in (Replicate, Shard) or (type(placement) is Partial and placement.reduce_op == "sum")


def splits_of(placements: Sequence[Placement], ndim: int) -> Splits:
    if not all(map(is_supported, placements)):
        raise NotImplementedError(f"Only Shard, Replicate and a Partial sum are supported, but got {placements}.")
    return tuple(
        each.dim % ndim if isinstance(each, Shard) else PENDING if each.is_partial() else None for each in placements
    )


def layout_of(tensor: DTensor) -> Layout:
    spec = tensor._spec
    known = _by_spec.get(id(spec))
    if known is not None:
        return known[1]
    layout = layout_for(spec.mesh, tuple(tensor.shape), splits_of(spec.placements, tensor.ndim))
    if getattr(spec, "shard_order", None) != getattr(layout.spec(tensor.dtype), "shard_order", None):
        raise NotImplementedError("A DTensor that is sharded in another order than its mesh's axes is not supported.")
    if _are_numbers(layout.shape):
        _remember(_by_spec, id(spec), (spec, layout))
    return layout
