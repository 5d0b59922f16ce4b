"""Tensors of the kind that a parallel module makes, in any layout."""

import torch
from torch.distributed.tensor import DTensor

from autoparallel.ir.sharding.placements import dim_of
from autoparallel.runtime.ranks.shards import Sharding, piece_of

LAYOUTS = {
    1: [("S0",), ("S1",), ("R",), ("P",), ("S0@1",), ("S0@0",)],
    2: [
        *[("S0", "S1"), ("S0", "S0"), ("R", "S0"), ("P", "S1"), ("S1", "P"), ("S1", "R"), ("P", "P"), ("R", "R")],
        *[("S0@1", "S0"), ("S0@0", "S1"), ("S0", "S0@1")],
    ],
}


def values(shape, seed=0):
    """Return multiples of 1/64, so that terms of a pending sum add up without rounding. No two are equal."""
    count = torch.Size(shape).numel()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return ((order * 2 - count // 2 * 2 + 1) / 64).view(shape)


def place(whole, mesh, codes):
    """Return `whole` under `codes`. No rank's term of a pending sum is the sum itself, or zero."""
    codes = tuple("R" if code[0] == "S" and dim_of(code) >= whole.ndim else code for code in codes)
    codes = tuple("R" if "@" in code and mesh.size(axis) == 1 else code for axis, code in enumerate(codes))
    whole = whole.detach().to(mesh.device_type)
    for axis, code in enumerate(codes):
        if code == "P":
            whole = torch.full_like(whole, 3) if mesh.get_local_rank(axis) else whole - 3 * (mesh.size(axis) - 1)
    return Sharding(tuple(whole.shape), codes, mesh).shard(whole)


def assert_holds(tensor, expected, note="", **tolerances):
    """Check this rank's part of a tensor, so that replicas are checked too. Only a pending sum communicates."""
    if isinstance(tensor, DTensor):
        assert tensor.shape == expected.shape, note
        mesh, codes = tensor.device_mesh, Sharding.of(tensor).codes
        piece = piece_of(tuple(tensor.shape), codes, tuple(mesh.shape), tuple(mesh.get_coordinate()))
        with torch.no_grad():
            tensor = tensor.full_tensor()[piece] if "P" in codes else tensor.to_local().clone()
        expected = expected[piece]
    torch.testing.assert_close(
        tensor, expected.detach(), equal_nan=True, msg=lambda message: f"{note}: {message}", **tolerances
    )
