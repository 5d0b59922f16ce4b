"""The moves that take a tensor from one layout to another."""

from __future__ import annotations

import functools
from typing import NamedTuple

from autoparallel.ir.sharding.layout import PENDING, Layout, MeshShape, Split, Spread, joined_split

SLICE, ZERO = "slice", "zero"
ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, ALL_TO_ALL = "all_gather", "reduce_scatter", "all_reduce", "all_to_all"
LOCAL_MOVES = (SLICE, ZERO)
REDUCTIONS = (REDUCE_SCATTER, ALL_REDUCE)


class Move(NamedTuple):
    """A change of layout on one axis or several neighbouring axes.

    A ZERO move turns a replica into a pending sum: all ranks but one replace it with zeros.
    """

    kind: str
    axes: tuple[int, ...]
    source: Layout
    target: Layout


@functools.lru_cache(maxsize=1 << 16)
def route(
    source: Layout, target: Layout, mesh: MeshShape, flattens: bool = False, stage_axis: int | None = None
) -> tuple[Move, ...]:
    """Return the moves from `source` to `target`. They shrink first and grow last, so collectives carry little.

    With `flattens`, collectives of one kind on several axes become one, on those axes' flattened group. On the axis of
    a pipeline's stages a tensor is gathered first and sliced last, since only one stage has it in between.
    """
    if source == target:
        return ()
    kind, axis, spread = _next_move(source, target, mesh, stage_axis)
    first = Move(kind, (axis,), source, (*source[:axis], spread, *source[axis + 1 :]))
    rest = route(first.target, target, mesh, flattens, stage_axis)
    if flattens and rest and rest[0].kind == kind:
        both = Move(kind, tuple(sorted((axis, *rest[0].axes))), source, rest[0].target)
        if _is_one_collective(both, mesh) and stage_axis not in both.axes:
            return (both, *rest[1:])
    return (first, *rest)


def _is_one_collective(move: Move, mesh: MeshShape) -> bool:
    first, last = move.axes[0], move.axes[-1]
    if move.axes != tuple(axis for axis in range(first, last + 1) if mesh[axis] > 1):
        return False
    if move.kind in (ALL_GATHER, REDUCE_SCATTER):
        return joined_split(move.source if move.kind == ALL_GATHER else move.target, move.axes, mesh) is not None
    return move.kind == ALL_REDUCE


def before_agreeing(source: Layout, target: Layout, mesh: MeshShape) -> Layout:
    """Return `target` with a pending sum on each axis where ranks would keep replicas that each computed itself.

    The route through this layout keeps the first rank's replica and sends it to the others.
    """
    return tuple(
        PENDING if have is None and want is None and ranks > 1 else want
        for have, want, ranks in zip(source, target, mesh, strict=True)
    )


def _next_move(now: Layout, target: Layout, mesh: MeshShape, stage_axis: int | None) -> tuple[str, int, Spread]:
    # Later axes are the faster ones: they take the large early reductions and the large late gathers.
    candidates: list[tuple[int, int, str, int, Spread]] = []
    for axis, (have, want) in enumerate(zip(now, target, strict=True)):
        if have == want:
            continue
        ready = isinstance(want, Split) and _can_add(now, target, want)
        if have is None:
            if ready and axis != stage_axis:
                return SLICE, axis, want
            if ready:
                candidates.append((6, axis, SLICE, axis, want))
            if isinstance(want, str):
                candidates.append((5, axis, ZERO, axis, want))
        elif isinstance(have, str):
            if ready:
                candidates.append((0, -axis, REDUCE_SCATTER, axis, want))
            else:
                candidates.append((4 if isinstance(want, Split) else 2, -axis, ALL_REDUCE, axis, None))
        elif not any(isinstance(other, Split) and axis in other.within for other in now):
            if ready and _is_even(have, mesh[axis]) and _is_even(want, mesh[axis]):
                candidates.append((1, axis, ALL_TO_ALL, axis, want))
            else:
                candidates.append((-1 if axis == stage_axis else 3, axis, ALL_GATHER, axis, None))
    return min(candidates)[2:]


def _is_even(split: Spread, ranks: int) -> bool:
    return isinstance(split, Split) and split.size == ranks and not split.within


def _can_add(now: Layout, target: Layout, new: Split) -> bool:
    for axis, old in enumerate(now):
        if axis in new.within:
            if old != target[axis]:
                return False
        elif isinstance(old, Split) and old.dim == new.dim:
            apart = new.outer % (old.outer * old.size) == 0 or old.outer % (new.outer * new.size) == 0
            if not apart or old[1:3] == new[1:3]:
                return False
    return True
