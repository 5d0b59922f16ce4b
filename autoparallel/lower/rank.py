"""This process's place in a device mesh."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh

from compat.distributed import functional as collectives


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


class MeshRank:
    def __init__(self, mesh: DeviceMesh) -> None:
        coords = mesh.get_coordinate()
        if coords is None:
            raise ValueError("This rank is not part of the mesh.")
        self.coords = tuple(coords)
        self.groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]
        if any(group.rank() != coord for group, coord in zip(self.groups, coords, strict=True)):
            raise ValueError(f"Ranks must ascend along every axis of the mesh, but they are {mesh.mesh.tolist()}.")
        self.device = device_of(mesh)

    def all_reduce(self, tensor: torch.Tensor, reduction: str, axis: int) -> torch.Tensor:
        return collectives.wait(collectives.all_reduce([tensor.contiguous()], self.groups[axis], reduction)[0])

    def collective(
        self, x: torch.Tensor, kind: str, axis: int, ranks: int, received: Sequence[int], sent: Sequence[int]
    ) -> torch.Tensor:
        """A collective that the user wrote, along the first dimension."""
        group, dense = self.groups[axis], x.resolve_conj().contiguous()
        real = torch.view_as_real(dense) if x.is_complex() else dense
        if kind == "all_to_all":
            result = collectives.all_to_all(real, received, sent, group)
        else:
            (result,) = getattr(collectives, kind)([real], group)
        result = collectives.wait(result)
        return torch.view_as_complex(result) if x.is_complex() else result
