"""Check that tensors which several ranks are meant to hold alike really are alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from autoparallel.graph.nodes import is_inexact
from autoparallel.ranks.job import Job
from autoparallel.sharding.placements import Codes
from compat.python.guards import checksum

FIRST_CALLS = 3
_SMALL_NUMEL, _SAMPLE_NUMEL = 1 << 12, 1 << 20
_ROUNDINGS = 8  # a GPU may compute a replica in another order


class Replicated(NamedTuple):
    name: str
    shard: torch.Tensor
    codes: Codes


class _Sketch(NamedTuple):
    projection: float
    tolerance: float  # how far rounding may move it
    text: str  # of a single number
    codes: Codes


def has_replicas(codes: Codes, mesh: Sequence[int]) -> bool:
    return any(code == "R" and ranks > 1 for code, ranks in zip(codes, mesh, strict=True))


def quick_digest(tensors: Sequence[Replicated]) -> int:
    """Of those that every rank holds whole, and that cost nearly nothing to read. Every meeting can carry it."""
    cheap = (t.shard for t in tensors if t.shard.is_cpu and t.shard.numel() <= _SMALL_NUMEL and set(t.codes) == {"R"})
    return hash(tuple(map(checksum, cheap))) >> 2


def require_alike(tensors: Sequence[Replicated], job: Job, advice: str) -> None:
    """Every rank calls this, and every rank raises."""
    if job.peers.group is None:
        return
    by_rank = job.peers.gather({name: _sketch(shard, codes) for name, shard, codes in tensors})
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


def _sketch(tensor: torch.Tensor, codes: Codes) -> _Sketch:
    flat = tensor.detach().reshape(-1)
    sample = flat[:: math.ceil(flat.numel() / _SAMPLE_NUMEL) | 1].cpu()
    text = str(sample.item()) if flat.numel() == 1 else ""
    if not is_inexact(tensor.dtype):
        return _Sketch(checksum(sample), 0, text, codes)
    real = torch.view_as_real(sample.resolve_conj()).flatten() if sample.is_complex() else sample
    real = real.double().nan_to_num(0.5, 1.5, -1.5).clamp(-1e9, 1e9)  # a mask's lowest number would hide the rest
    weights = torch.arange(len(real), dtype=torch.float64, device="cpu").square().cos()
    tolerance = max(_ROUNDINGS * torch.finfo(tensor.dtype).eps, 1e-5) * float(real.norm())
    return _Sketch(float(real @ weights), tolerance, text, codes)
