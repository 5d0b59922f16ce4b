"""Carry what the model's code writes to a gathered parameter, as Gemma 3n's clamp does, back to this rank's shard."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoparallel.runtime.python.units import Unit
from autoparallel.runtime.ranks.peers import stable_hash
from compat.distributed.dtensors import shards_of
from compat.python.guards import checksum


def digest(changes: Sequence[tuple[Unit, int, Tensor]]) -> int:
    """Return a number that ranks share if they have given the same parameters the same values, or 0 for none."""
    return stable_hash(sorted((unit.number, at, checksum(whole)) for unit, at, whole in changes)) if changes else 0


def _shard_and_piece(unit: Unit, at: int, whole: Tensor) -> tuple[Tensor, Tensor]:
    return shards_of([unit.parameters[at]])[0].data, whole.detach()[unit.shardings[at].piece]


def would_change(unit: Unit, at: int, whole: Tensor) -> bool:
    shard, piece = _shard_and_piece(unit, at, whole)
    return not torch.equal(shard.to(piece.dtype), piece)


def store(unit: Unit, at: int, whole: Tensor) -> None:
    """Write this rank's piece of a gathered parameter back to its shard.

    The gathered copy may have a narrower dtype, so only changed elements are written. The rest keep their precision.
    """
    shard, piece = _shard_and_piece(unit, at, whole)
    shard.copy_(torch.where(shard.to(piece.dtype) == piece, shard, piece))
