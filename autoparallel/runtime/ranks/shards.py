"""Convert between whole tensors, local shards and DTensors."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from autoparallel.ir.sharding.layout import Coords, MeshShape, Shape, span
from autoparallel.ir.sharding.placements import Codes, at_home, axes_of, decode, dim_of, encode, stage_of
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.lower.transfer import as_bytes
from compat.distributed.groups import is_fake
from compat.dtensor import Layout, layout_under, wrap


def piece_of(shape: Shape, codes: Codes, mesh: MeshShape, coords: Coords) -> tuple[slice, ...]:
    """Return the slices of a whole tensor that the rank at `coords` holds."""
    spans = (span(size, axes_of(codes, dim), mesh, coords) for dim, size in enumerate(shape))
    away = {dim_of(code) for code, coord in zip(codes, coords, strict=False) if stage_of(code) not in (None, coord)}
    return tuple(slice(start, start + length * (dim not in away)) for dim, (start, length) in enumerate(spans))


@dataclass(frozen=True)
class Sharding:
    """One tensor's global shape and placements."""

    shape: Shape
    codes: Codes
    mesh: DeviceMesh

    @staticmethod
    def of(tensor: DTensor) -> Sharding:
        mesh = tensor.device_mesh
        return Sharding(tuple(tensor.shape), encode(tensor.placements, mesh.ndim, "A DTensor"), mesh)

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        return decode(self.codes)

    @cached_property
    def piece(self) -> tuple[slice, ...]:
        return piece_of(self.shape, self.codes, tuple(self.mesh.shape), tuple(self.mesh.get_coordinate() or ()))

    @property
    def pieces(self) -> int:
        return math.prod(ranks for ranks, code in zip(self.mesh.shape, self.codes, strict=True) if code[0] == "S")

    @cached_property
    def local_shape(self) -> Shape:
        return tuple(part.stop - part.start for part in self.piece)

    @cached_property
    def layout(self) -> Layout:
        return layout_under(self.mesh, self.shape, self.placements)

    @cached_property
    def at_home(self) -> Sharding:
        """The sharding as the pipeline stage that holds the tensor sees it."""
        return replace(self, codes=at_home(self.codes))

    def wrap(self, local: torch.Tensor) -> DTensor:
        """Wrap this rank's shard as a DTensor, outside autograd."""
        return wrap(local, self.layout)

    def holds(self, tensor: DTensor) -> bool:
        """Return whether `tensor` has this mesh and these placements. On an axis of one rank, all placements match."""
        if tensor.placements == self.placements:
            return tensor.device_mesh == self.mesh
        sizes = self.mesh.shape
        pairs = zip(tensor.placements, self.placements, sizes, strict=False)
        return tensor.device_mesh == self.mesh and all(ours == theirs or size == 1 for ours, theirs, size in pairs)

    def shard(self, whole: torch.Tensor) -> DTensor:
        """Return a DTensor with a copy of this rank's piece of `whole`, which must be the same on every rank."""
        return self.wrap(whole[self.piece].clone(memory_format=torch.contiguous_format))


def from_first_rank(tensor: torch.Tensor, rank: MeshRank) -> torch.Tensor:
    """Return a copy, on this rank's device, of the tensor that the mesh's first rank holds."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=rank.device)
    if not tensor.is_meta:
        copy.copy_(tensor.detach())
    for group in rank.groups:
        if group.size() > 1 and copy.numel() and not is_fake(group):
            dist.broadcast(as_bytes(copy), dist.get_global_rank(group, 0), group)
    return copy


def whole_of(shard: torch.Tensor, sharding: Sharding, rank: MeshRank) -> torch.Tensor:
    """Return the whole tensor on every rank, given each rank's shard. It travels as bytes, so any dtype works."""
    whole = shard.new_zeros(sharding.shape)
    whole[sharding.piece] = shard
    for group, code in zip(rank.groups, sharding.codes, strict=True):
        if code != "R" and group.size() > 1 and whole.numel() and not is_fake(group):
            dist.all_reduce(as_bytes(whole), dist.ReduceOp.MAX, group)
    return whole
