"""Check that tensors which several ranks are meant to hold alike really are alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from autoparallel.ir.nodes import is_inexact
from autoparallel.ir.sharding.placements import Codes
from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.ranks.peers import stable_hash
from compat.python.guards import checksum

FIRST_CALLS = 3  # the number of calls in which the ranks compare replicas before any work starts, on any device
_SMALL_NUMEL, _CHUNK_NUMEL = 1 << 12, 1 << 20
_SCRAMBLE, _PRIME = 0x2545F4914F6CDD1D, (1 << 53) - 111  # a remainder modulo the prime fits a float64
_ROUNDINGS = 8  # a GPU may compute a replica in another order


class Replicated(NamedTuple):
    name: str
    shard: torch.Tensor
    codes: Codes


class _Sketch(NamedTuple):
    projection: float
    tolerance: float  # how far rounding may move it
    text: str  # the value as text, if the tensor is a single number
    codes: Codes


def has_replicas(codes: Codes, mesh: Sequence[int]) -> bool:
    return any(code == "R" and ranks > 1 for code, ranks in zip(codes, mesh, strict=True))


def _is_cheap(tensor: Replicated) -> bool:
    return tensor.shard.is_cpu and tensor.shard.numel() <= _SMALL_NUMEL and set(tensor.codes) == {"R"}


def quick_digest(tensors: Sequence[Replicated]) -> int:
    """Return a digest for a consistency check. It covers all names, and the values that cost nearly nothing to read."""
    return stable_hash([(each.name, _is_cheap(each) and checksum(each.shard)) for each in tensors])


def require_alike(tensors: Sequence[Replicated], job: Team, advice: str) -> None:
    """Raise on every rank if the replicas of a tensor differ by more than rounding. Every rank calls this."""
    if job.peers.group is not None:
        pairs = ((each, _project(each.shard).tolist()) for each in tensors)
        own = {each.name: _Sketch(x, y, _text(each.shard), each.codes) for each, (x, y) in pairs}
        _judge(job.peers.gather(own), job, advice)


def start_comparing(tensors: Sequence[Replicated], job: Team, advice: str) -> Callable[[], None]:
    """Compare what `quick_digest` leaves out, right after a consistency check found the ranks' digests equal.

    Tensors on the CPU are compared at once. For others, call the result once the step's work is queued: the host then
    waits for their sketches while the device is busy.
    """
    costly = [each for each in tensors if not _is_cheap(each)]
    if not costly or job.peers.group is None:
        return lambda: None
    device = _accelerator_of(costly)
    numbers = torch.stack([_project(each.shard).to(device, non_blocking=True) for each in costly])
    numbers, arrived = numbers.to("cpu", non_blocking=True), torch.get_device_module(numbers.device.type).Event()
    arrived.record()

    def finish() -> None:
        arrived.synchronize()
        if device is not None:
            job.peers.agree()
        table = np.full((len(job.peers.ranks), *numbers.shape), np.iinfo(np.int64).min)
        table[job.peers.index] = numbers.numpy().view(np.int64)
        rows = (zip(costly, row, strict=True) for row in job.peers.largest(table).view(np.float64).tolist())
        _judge([{each.name: _Sketch(x, y, "", each.codes) for each, (x, y) in row} for row in rows], job, advice)

    if device is not None:
        return finish
    finish()
    return lambda: None


def _accelerator_of(tensors: Sequence[Replicated]) -> torch.device | None:
    return next((each.shard.device for each in tensors if not each.shard.is_cpu), None)


def _judge(by_rank: Sequence[Mapping[str, _Sketch]], job: Team, advice: str) -> None:
    places = list(itertools.product(*map(range, job.mesh.shape)))
    for name, any_one in {name: sketch for sketches in by_rank for name, sketch in sketches.items()}.items():
        firsts: dict[tuple[int, ...], int] = {}
        for at, place in enumerate(places):
            piece = tuple(coord for coord, code in zip(place, any_one.codes, strict=True) if code != "R")
            first = firsts.setdefault(piece, at)
            ours, theirs = by_rank[first].get(name), by_rank[at].get(name)
            if ours is theirs or (ours and theirs and abs(ours.projection - theirs.projection) <= ours.tolerance):
                continue
            one, other = job.peers.ranks[first], job.peers.ranks[at]
            how = f"differs between rank {one} and"
            if ours and theirs and ours.text:
                how = f"is {ours.text} on rank {one} and {theirs.text} on"
            raise ValueError(f"{name} {how} rank {other}, but both must hold the same values. {advice}")


def _text(tensor: torch.Tensor) -> str:
    return str(tensor.item()) if tensor.numel() == 1 else ""


def _project(tensor: torch.Tensor) -> torch.Tensor:
    """Return a weighted sum of all elements and how far rounding may move it, on the tensor's device."""
    flat = tensor.detach().resolve_conj().reshape(-1)
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    is_exact = not is_inexact(tensor.dtype)
    total = flat.new_zeros(2, dtype=torch.int64 if is_exact else torch.float64)
    for start in range(0, len(flat), _CHUNK_NUMEL):
        chunk = flat[start : start + _CHUNK_NUMEL].to(total.dtype)
        places = torch.arange(start, start + len(chunk), dtype=total.dtype, device=flat.device)
        if is_exact:
            total[0] += (chunk * (2 * places.square() * _SCRAMBLE + 1)).sum()
        else:
            chunk = chunk.nan_to_num(0.5, 1.5, -1.5).clamp(-1e9, 1e9)  # a mask's lowest number would hide the rest
            total += torch.stack([chunk @ places.square().cos(), chunk @ chunk])
    if is_exact:
        return (total % _PRIME).double()
    return torch.stack([total[0], max(_ROUNDINGS * torch.finfo(tensor.dtype).eps, 1e-5) * total[1].sqrt()])
