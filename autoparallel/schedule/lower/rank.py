"""This process's place in a device mesh."""

from __future__ import annotations

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from autoparallel.ir.sharding.layout import Coords
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.schedule.lower.transfer import as_bytes, viewed_as
from compat.distributed import functional as collectives
from compat.distributed.groups import data_group

_MADE: weakref.WeakKeyDictionary[Any, dict[Hashable, ProcessGroup]] = weakref.WeakKeyDictionary()


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


class ProcessRankGroup:
    """A `RankGroup` over a process group."""

    def __init__(self, group: ProcessGroup, members: Sequence[Coords], place: int) -> None:
        self._group, self.members, self.place = group, members, place

    def send(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], torch.Tensor]:
        """Start the all-to-all. The rows travel as bytes, since gloo rejects the rarer dtypes."""
        dtype, shape = rows.dtype, rows.shape[1:]
        width = math.prod(shape) * dtype.itemsize
        flat = as_bytes(rows)
        arriving = collectives.all_to_all(flat, [n * width for n in received], [n * width for n in sent], self._group)
        return lambda: viewed_as(collectives.wait(arriving), dtype).view(sum(received), *shape)


class MeshRank:
    """This rank's coordinates, device and process groups in a mesh.

    `agree` is a consistency check: it returns once every rank of the mesh has called it, and raises if one has failed.
    """

    def __init__(self, mesh: DeviceMesh, agree: Callable[[], object]) -> None:
        coords = mesh.get_coordinate()
        if coords is None:
            raise ValueError("This rank is not part of the mesh.")
        self.coords = tuple(coords)
        self.groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]
        if any(group.rank() != coord for group, coord in zip(self.groups, coords, strict=True)):
            raise ValueError(f"Ranks must ascend along every axis of the mesh, but they are {mesh.mesh.tolist()}.")
        self.device, self._grid, self._agree = device_of(mesh), np.array(mesh.mesh.tolist()), agree
        self._whole_axes: dict[tuple[int, ...], ProcessGroup] = {
            (axis,): group for axis, group in enumerate(self.groups)
        }
        # A group orders its members by rank.
        self.can_flatten = bool((np.diff(self._grid.ravel()) > 0).all())

    def divided(self, sub_axes: SubAxes) -> MeshRank:
        """Return this rank in the mesh whose axes are divided into `sub_axes`. Every rank must call this."""
        if not sub_axes.divides:
            return self
        other = copy.copy(self)
        other._grid = self._grid.reshape(sub_axes.shape)
        other.coords = tuple(np.argwhere(other._grid == dist.get_rank())[0].tolist())
        other._whole_axes = {
            tuple(at for at, parent in enumerate(sub_axes.parents) if parent == axis): group
            for axis, group in enumerate(self.groups)
        }
        other.groups = [other.group((axis,)) for axis in range(len(sub_axes.shape))]
        return other

    def in_chunk(self, chunk: int) -> MeshRank:
        """Return this rank with the chunk's index as one more coordinate. That axis has no process group."""
        other = copy.copy(self)
        other.coords = (*self.coords, chunk)
        return other

    def group(self, axes: tuple[int, ...]) -> ProcessGroup:
        """Return the process group over `axes`. Every rank must ask for the same groups in the same order."""
        if axes in self._whole_axes:
            return self._whole_axes[axes]
        known, key = _MADE.setdefault(dist.group.WORLD, {}), (str(self._grid.tolist()), axes, self.device.type)
        if key not in known:
            self._agree()
            line = tuple(slice(None) if axis in axes else coord for axis, coord in enumerate(self.coords))
            known[key] = data_group(self._grid[line].flatten().tolist(), self.groups, self.device, key)
        return known[key]

    def rank_group(self, axes: tuple[int, ...]) -> ProcessRankGroup:
        lines = [range(ranks) if axis in axes else [self.coords[axis]] for axis, ranks in enumerate(self._grid.shape)]
        members = sorted(itertools.product(*lines), key=self._grid.__getitem__)
        return ProcessRankGroup(self.group(axes), members, members.index(self.coords))

    def all_reduce(self, tensor: torch.Tensor, reduction: str, axis: int) -> torch.Tensor:
        return collectives.wait(collectives.all_reduce([tensor.contiguous()], self.groups[axis], reduction)[0])

    def collective(
        self, x: torch.Tensor, kind: str, axis: int, ranks: int, received: Sequence[int], sent: Sequence[int]
    ) -> torch.Tensor:
        """Run a collective that the user wrote, along the first dimension, and return its result."""
        group, dense = self.groups[axis], x.resolve_conj().contiguous()
        real = torch.view_as_real(dense) if x.is_complex() else dense
        if kind == "all_to_all":
            result = collectives.all_to_all(real, received, sent, group)
        else:
            (result,) = getattr(collectives, kind)([real], group)
        result = collectives.wait(result)
        return torch.view_as_complex(result) if x.is_complex() else result
