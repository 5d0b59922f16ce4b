"""The local copies that a collective needs besides its communication.

The solver and the simulator price them, and `Exchange` in `schedule/lower/transfer.py` makes them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from autoparallel.ir.sharding.layout import Layout, MeshShape, Split, splits_of
from autoparallel.ir.sharding.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, Move


class Packing(NamedTuple):
    reorders: bool  # the pieces are copied into rank order before they are sent
    restores: bool  # what arrives is copied into the order of the tensor
    in_place: bool  # the collective works in place on a copy, which becomes the result
    repeats: bool  # the gather runs as an all-to-all of one copy for each rank
    keeps_own: bool  # that all-to-all has no copy for the rank itself
    sums_locally: bool  # the reduce-scatter runs as an all-to-all, and each rank adds up what it gets


def packing_of(move: Move, mesh: MeshShape, is_shared: bool = False, on_gloo: bool = False) -> Packing:
    """Return the copies that a move needs. `is_shared` says whether the tensor shares a packet with others.

    On gloo, gathers and reduce-scatters run as all-to-alls: gloo's gather can corrupt its heap, and its reduce-scatter
    is an all-reduce, which moves twice the bytes.
    """
    is_joined = move.kind in (ALL_GATHER, ALL_TO_ALL) and (is_shared or _is_strided(move.source, move.axes[0], mesh))
    repeats = on_gloo and move.kind == ALL_GATHER
    return Packing(
        reorders=_is_strided(move.target, move.axes[0], mesh),
        restores=is_joined,
        in_place=move.kind == ALL_REDUCE,
        repeats=repeats,
        keeps_own=repeats and is_shared,
        sums_locally=on_gloo and move.kind == REDUCE_SCATTER,
    )


def _is_strided(layout: Layout, axis: int, mesh: MeshShape) -> bool:
    """Return whether the shards on `axis`, laid end to end in memory, differ from the tensor that they make up."""
    split = layout[axis]
    if not isinstance(split, Split):
        return False
    outside = math.prod(s.size for _, s in splits_of(layout) if s.dim == split.dim and s.outer < split.outer)
    return split.dim > 0 or split.outer > outside or split.size != mesh[axis]
