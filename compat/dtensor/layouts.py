"""Describe which part of a tensor each rank holds."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from compat.dtensor.on_stage import OnStage

# For each mesh axis: the dimension that it splits, None if it replicates, or PENDING if its ranks hold terms of a sum.
Splits = tuple[int | None, ...]
PENDING = -1

_OWN_LOSSES = "_autoparallel_own_losses"
_CACHE_SIZE = 1 << 14
# Both caches are keyed by identity, because two equal meshes may have different process groups.
_by_value: dict[tuple[int, tuple[int, ...], Splits, Home | None], Layout] = {}
_by_spec: dict[int, tuple[DTensorSpec, Layout]] = {}


class Home(NamedTuple):
    """The mesh axis of a pipeline, and the stage that gets all of the dimension that this axis splits."""

    axis: int
    stage: int


class Layout:
    """A whole tensor's shape, and how a mesh splits it. `layout_for` caches layouts, so most compare by identity."""

    def __init__(self, mesh: DeviceMesh, shape: tuple[int, ...], splits: Splits, home: Home | None) -> None:
        self.mesh, self.shape, self.splits, self.home = mesh, shape, splits, home
        self.arrangement = splits, home  # equal for two layouts of one tensor if every rank holds the same part
        self.is_pending = PENDING in splits
        self.is_replicated = all(dim is None for dim in splits)
        self.is_number = self.is_replicated and not shape
        self._specs: dict[tuple[torch.dtype, tuple[int, ...] | None], DTensorSpec] = {}

    def equals(self, other: Layout | None) -> bool:
        if other is self or other is None:
            return other is self
        return (other.shape, other.arrangement, other.mesh) == (self.shape, self.arrangement, self.mesh)

    def with_splits(self, splits: Sequence[int | None], home: Home | None) -> Layout:
        return layout_for(self.mesh, self.shape, tuple(splits), home)

    def derived(self, shape: Sequence[int], splits: Sequence[int | None]) -> Layout:
        """Return the layout of a tensor of another shape, whose parts lie on the ranks that hold this one's."""
        return layout_for(self.mesh, tuple(shape), tuple(splits), self.home)

    def replicated(self, shape: Sequence[int] | None = None) -> Layout:
        return layout_for(self.mesh, self.shape if shape is None else tuple(shape), (None,) * len(self.splits))

    def summed(self) -> Layout:
        """Return this layout with its pending sums reduced."""
        return self.with_splits([None if dim == PENDING else dim for dim in self.splits], self.home)

    def stage_on(self, axis: int) -> int | None:
        """Return the one rank of a mesh axis that holds the tensor, or None if the axis has no such rank."""
        return self.home.stage if self.home and self.home.axis == axis else None

    @functools.cached_property
    def is_here(self) -> bool:
        """Whether this rank belongs to the stage that holds the tensor. Without a home, every rank does."""
        return self.home is None or self.coords[self.home.axis] == self.home.stage

    @functools.cached_property
    def at_home(self) -> Layout:
        """The layout as the stage that holds the tensor sees it. Moves from it involve no other stage."""
        splits = (dim if self.stage_on(axis) is None else None for axis, dim in enumerate(self.splits))
        return self.with_splits(list(splits), None)

    def axes_of(self, *dims: int | None) -> list[int]:
        """Return the mesh axes of more than one rank that split one of `dims`."""
        return [axis for axis, dim in enumerate(self.splits) if dim in dims and self.mesh.size(axis) > 1]

    def span(self, dim: int, before: int | None = None, coords: Sequence[int] = ()) -> tuple[int, int]:
        """Return the start and length of this rank's part of `dim`, or of that of the rank at `coords`.

        With `before`, only earlier mesh axes count.
        """
        start, length = 0, self.shape[dim]
        for axis, split in enumerate(self.splits[:before]):
            if split == dim and (stage := self.stage_on(axis)) is not None:
                length *= (coords or self.coords)[axis] == stage
            elif split == dim:
                chunk = -(-length // self.mesh.size(axis))
                skipped = min(chunk * (coords or self.coords)[axis], length)
                start, length = start + skipped, min(chunk, length - skipped)
        return start, length

    def has_empty_shards(self, dim: int) -> bool:
        """Return whether a rank holds none of `dim`, though it belongs to the stage that holds the tensor."""
        length = self.shape[dim]
        for axis in self.at_home.axes_of(dim):  # the last rank's part is the shortest
            ranks = self.mesh.size(axis)
            length = max(length - -(-length // ranks) * (ranks - 1), 0)
        return length == 0

    @functools.cached_property
    def as_number(self) -> Layout:
        """The layout of a replicated tensor with no dimensions, on the same mesh."""
        return self.replicated(())

    @functools.cached_property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(_placement(dim, self.stage_on(axis)) for axis, dim in enumerate(self.splits))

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


def _placement(dim: int | None, stage: int | None) -> Placement:
    if dim is None or dim == PENDING:
        return Replicate() if dim is None else Partial()
    return Shard(dim) if stage is None else OnStage(stage, dim)


def _are_numbers(sizes: Sequence[int]) -> bool:
    """Return whether all sizes are plain ints, and not symbols of `torch.compile`, which cannot be hashed."""
    return all(type(size) is int for size in sizes)


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _CACHE_SIZE:
        cache.clear()
    cache[key] = value


def layout_for(mesh: DeviceMesh, shape: tuple[int, ...], splits: Splits, home: Home | None = None) -> Layout:
    home = None if home is None or splits[home.axis] in (None, PENDING) else home
    if not _are_numbers(shape):
        return Layout(mesh, shape, splits, home)
    key = id(mesh), shape, splits, home
    if key not in _by_value:
        _remember(_by_value, key, Layout(mesh, shape, splits, home))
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
    is_sum = type(placement) is Partial and placement.reduce_op == "sum"
    return is_sum or type(placement) in (Replicate, Shard, OnStage)


def layout_under(mesh: DeviceMesh, shape: Sequence[int], placements: Sequence[Placement]) -> Layout:
    homes = [Home(axis, each.stage) for axis, each in enumerate(placements) if isinstance(each, OnStage)]
    if not all(map(is_supported, placements)) or len(homes) > 1:
        raise NotImplementedError(
            f"Only Shard, Replicate, a Partial sum and one OnStage are supported, but got {placements}."
        )
    splits = (
        each.dim % len(shape) if isinstance(each, Shard) else PENDING if each.is_partial() else None
        for each in placements
    )
    return layout_for(mesh, tuple(shape), tuple(splits), *homes)


def layout_of(tensor: DTensor) -> Layout:
    spec = tensor._spec
    known = _by_spec.get(id(spec))
    if known is not None:
        return known[1]
    layout = layout_under(spec.mesh, tensor.shape, spec.placements)
    if getattr(spec, "shard_order", None) != getattr(layout.spec(tensor.dtype), "shard_order", None):
        raise NotImplementedError("A DTensor that is sharded in another order than its mesh's axes is not supported.")
    if _are_numbers(layout.shape):
        _remember(_by_spec, id(spec), (spec, layout))
    return layout
