"""Check a call's tensors against the plan, before any collective starts."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from autoparallel.ir.sharding.layout import MeshShape, Shape
from autoparallel.ir.sharding.placements import Codes, pieces_along, spell
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.shards import Sharding, piece_of
from compat.distributed.dtensors import shards_of
from compat.eager.autocast import autocast_dtype

_DYNAMIC_HINT = " Plan with dynamic=True, or with pad, to vary sizes."


class Mode(NamedTuple):
    """The global settings that select a graph."""

    grad: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype


def current_mode(device: torch.device) -> Mode:
    return Mode(torch.is_grad_enabled(), autocast_dtype(device.type), torch.get_default_dtype())


class Expected(NamedTuple):
    name: str
    sharding: Sharding
    dtypes: Collection[torch.dtype | None]


def sample_of(leaf: Any, shape: Shape | None) -> Any:
    return (
        leaf if shape is None else torch.empty(shape, dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad)
    )


def check_input(tensor: torch.Tensor, expected_input: Expected, device: torch.device, dynamic: bool) -> None:
    name, sharding, dtypes = expected_input
    if isinstance(tensor, DTensor) and not sharding.holds(tensor):
        raise ValueError(
            f"Input {name} has placements {tensor.placements} on {tensor.device_mesh}, but the plan expects "
            f"{spell(sharding.codes)} on {sharding.mesh}."
        )
    if tensor.dtype not in dtypes:
        raise ValueError(f"Input {name} has dtype {tensor.dtype}, but the plan expects {next(iter(dtypes))}.")
    if tensor.device.type != device.type:
        raise ValueError(f"Input {name} is on {tensor.device}, but the mesh is on {device.type}.")
    expected = sharding.shape if isinstance(tensor, DTensor) else sharding.local_shape
    if tensor.ndim != len(expected) or not (dynamic or tensor.shape == expected):
        shard = f", this rank's shard of {sharding.shape} under {spell(sharding.codes)}"
        raise ValueError(
            f"Input {name} has shape {tuple(tensor.shape)}, but the plan expects {expected}"
            f"{'' if isinstance(tensor, DTensor) else shard}.{_DYNAMIC_HINT * (tensor.ndim == len(expected))}"
        )


def meta_constant(name: str) -> ValueError:
    return ValueError(
        f"The model's tensor {name} is on the meta device and is no parameter or buffer, so nothing can give it "
        "values. Register it as a buffer, or create it on the CPU."
    )


def check_updates(updated: Sequence[int], leaves: Sequence[Any], names: Sequence[str]) -> None:
    """Raise if the caller would not see forward's in-place change of an input as in eager mode."""
    tensors = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    storages = {at: shard.untyped_storage() for at, shard in zip(tensors, shards_of(tensors.values()), strict=True)}
    for at in updated:
        if leaves[at].requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"Forward changes its input {names[at]}, which requires grad. Clone it in forward.")
        for other, storage in storages.items():
            if other != at and storage is storages[at]:
                raise ValueError(
                    f"Forward changes its input {names[at]}, which shares memory with {names[other]}. Pass a clone."
                )


def whole_shapes(
    by_rank: Sequence[Mapping[str, Shape]], codes: Mapping[str, Codes], mesh: MeshShape
) -> dict[str, Shape]:
    """Return the global shapes of which each rank holds its `torch.chunk`, or raise on every rank if there are none.

    If all ranks hold the same shapes, `by_rank` may have just one rank's.
    """
    shapes = {}
    for name, first in by_rank[0].items():
        means = [Fraction(sum(held[name][dim] for held in by_rank), len(by_rank)) for dim in range(len(first))]
        shapes[name] = shape = tuple(int(mean * pieces_along(codes[name], dim, mesh)) for dim, mean in enumerate(means))
        for held, coords in zip(by_rank, itertools.product(*map(range, mesh)), strict=False):
            if held[name] != tuple(part.stop - part.start for part in piece_of(shape, codes[name], mesh, coords)):
                raise ValueError(
                    f"The ranks' shapes of input {name}, {[held[name] for held in by_rank]}, are not the shards of one "
                    f"tensor under {spell(codes[name])}. Shards must follow torch.chunk."
                )
    return shapes


def place_inputs(tensors: Mapping[str, torch.Tensor], planned: Mapping[str, Expected], job: Job) -> dict[str, Sharding]:
    """Return the sharding of each input of a call that no capture serves. Every rank calls this.

    A local tensor that the plan does not know is split where it has, on every rank, the size of a split input.
    """
    with job.peers.together():
        for name in tensors.keys() & planned.keys():
            check_input(tensors[name], planned[name], job.rank.device, job.resizes)
        given = {name: Sharding.of(tensor) for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    by_rank = job.peers.gather(
        {name: tuple(local.shape) for name, local in zip(tensors, shards_of(tensors.values()), strict=True)}
    )
    codes = {name: planned[name].sharding.codes for name in tensors if name in planned}
    split = [name for name in codes if set(codes[name]) != {"R"}]

    def code(name: str, axis: int) -> str:
        for other in split:
            if (theirs := codes[other][axis])[0] == "S":
                dim = slice(int(theirs[1:]), int(theirs[1:]) + 1)
                if all(held[name][dim] == held[other][dim] for held in by_rank):
                    return theirs
        return "R"

    codes |= {name: tuple(code(name, axis) for axis in range(job.mesh.ndim)) for name in tensors.keys() - codes.keys()}
    local = [name for name in tensors if name not in given]
    shapes = whole_shapes([{name: held[name] for name in local} for held in by_rank], codes, job.mesh.shape)
    given |= {name: replace(given[name], codes=codes[name]) for name in given.keys() & planned.keys()}
    return {
        name: replace(given[name], mesh=job.mesh) if name in given else Sharding(shapes[name], codes[name], job.mesh)
        for name in tensors
    }
