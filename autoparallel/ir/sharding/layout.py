"""How one tensor is spread over a mesh, and which elements each rank then holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from autoparallel.ir.sharding.placements import Codes, axes_of

Shape: TypeAlias = tuple[int, ...]
MeshShape: TypeAlias = tuple[int, ...]
Coords: TypeAlias = tuple[int, ...]


class Split(NamedTuple):
    """A sharding in which dimension `dim`, viewed as (outer, size, rest), is cut along `size` as by `torch.chunk`.

    An even split always has the size of its mesh axis, so that equal layouts compare equal. An uneven one lists in
    `within` the earlier axes that have already chunked the same stretch.
    """

    dim: int
    outer: int
    size: int
    within: tuple[int, ...] = ()


# A layout has one entry per mesh axis: None for a replica, a Split, or PENDING for a term of an unreduced sum.
PENDING = "sum"
Spread: TypeAlias = Split | str | None
Layout: TypeAlias = tuple[Spread, ...]
Splits: TypeAlias = Sequence[tuple[int, Split]]


def splits_of(layout: Layout) -> list[tuple[int, Split]]:
    return [(axis, spread) for axis, spread in enumerate(layout) if isinstance(spread, Split)]


def nest(dim: int, outer: int, size: int, axes: Iterable[int], mesh: MeshShape) -> dict[int, Split]:
    """Return the splits, by axis, that chunk one stretch of a dimension over each of `axes` in turn."""
    splits: dict[int, Split] = {}
    within: tuple[int, ...] = ()
    for axis in axes:
        ranks = mesh[axis]
        if ranks == 1 or size == 0:
            continue
        if not within and size % ranks == 0:
            splits[axis] = Split(dim, outer, ranks)
            outer, size = outer * ranks, size // ranks
        else:
            splits[axis] = Split(dim, outer, size, within)
            within += (axis,)
    return splits


def joined_split(layout: Layout, axes: Sequence[int], mesh: MeshShape) -> Split | None:
    """Return the single split that the splits on `axes` amount to.

    Return None unless each of them evenly chunks what the one before it has left.
    """
    first = layout[axes[0]]
    if not isinstance(first, Split) or len(axes) == 1:
        return first if isinstance(first, Split) else None
    ranks = math.prod(mesh[axis] for axis in axes)
    nested = nest(first.dim, first.outer, ranks, axes, mesh)
    return Split(first.dim, first.outer, ranks) if all(layout[axis] == nested[axis] for axis in axes) else None


def span(size: int, axes: Iterable[int], mesh: MeshShape, coords: Coords) -> tuple[int, int]:
    """Return the start and length of a rank's piece of `size` elements that are chunked over `axes` in turn."""
    start = 0
    for axis in axes:
        chunk = -(-size // mesh[axis])
        skipped = min(chunk * coords[axis], size)
        start, size = start + skipped, min(chunk, size - skipped)
    return start, size


def extent(size: int, splits: Splits, mesh: MeshShape, coords: Coords) -> int:
    """Return the local length of a stretch of `size` elements that contains all of `splits`."""
    deepest: dict[tuple[int, int], tuple[int, ...]] = {}
    for axis, split in splits:
        key = (split.outer, split.size)
        deepest[key] = max(deepest.get(key, ()), (*split.within, axis), key=len)
    for (_, whole), axes in deepest.items():
        size = size // whole * span(whole, axes, mesh, coords)[1]
    return size


@functools.lru_cache(maxsize=1 << 16)
def local_shape(shape: Shape, layout: Layout, mesh: MeshShape, coords: Coords | None = None) -> Shape:
    """Return the shard's shape on the rank at `coords`, or by default on the first rank, whose shard is largest."""
    return _shape_under(shape, splits_of(layout), mesh, coords or (0,) * len(mesh))


def _shape_under(shape: Shape, splits: Splits, mesh: MeshShape, coords: Coords) -> Shape:
    sizes = list(shape)
    for dim in {split.dim for _, split in splits}:
        sizes[dim] = extent(shape[dim], [pair for pair in splits if pair[1].dim == dim], mesh, coords)
    return tuple(sizes)


def share(layout: Layout, mesh: MeshShape) -> float:
    """Return the fraction of a tensor that its largest shard holds."""
    fraction, first = 1.0, (0,) * len(mesh)
    for axis, split in splits_of(layout):
        before = span(split.size, split.within, mesh, first)[1]
        fraction *= -(-before // mesh[axis]) / before
    return fraction


class Cut(NamedTuple):
    """A local tensor seen as (before, length, after), about to be chunked along `length` into `ranks` pieces."""

    before: int
    length: int
    after: int
    ranks: int
    coord: int
    piece_shape: Shape

    @property
    def chunk(self) -> int:
        return -(-self.length // self.ranks)

    @property
    def start(self) -> int:
        return min(self.chunk * self.coord, self.length)

    @property
    def held(self) -> int:
        return min(self.chunk, self.length - self.start)


def cut(shape: Shape, applied: Splits, axis: int, split: Split, mesh: MeshShape, coords: Coords) -> Cut:
    """Return where `split` cuts the local tensor that remains after the `applied` splits."""
    whole = _shape_under(shape, applied, mesh, coords)
    others = [(a, s) for a, s in applied if s.dim == split.dim and a not in split.within]
    outside = [(a, s) for a, s in others if s.outer * s.size <= split.outer]
    inside = [pair for pair in others if pair not in outside]
    inner = shape[split.dim] // (split.outer * split.size)
    return Cut(
        before=math.prod(whole[: split.dim]) * extent(split.outer, outside, mesh, coords),
        length=span(split.size, split.within, mesh, coords)[1],
        after=extent(inner, inside, mesh, coords) * math.prod(whole[split.dim + 1 :]),
        ranks=mesh[axis],
        coord=coords[axis],
        piece_shape=_shape_under(shape, [*applied, (axis, split)], mesh, coords),
    )


def layout_of(codes: Codes, shape: Shape, mesh: MeshShape) -> Layout:
    """Return the layout of a DTensor whose placements have these codes."""
    spreads: dict[int, Spread] = {axis: PENDING for axis, code in enumerate(codes) if code == "P" and mesh[axis] > 1}
    for dim, size in enumerate(shape):
        spreads |= nest(dim, 1, size, axes_of(codes, dim), mesh)
    return tuple(spreads.get(axis) for axis in range(len(mesh)))


def within_stage(mesh: MeshShape, stage_axis: int | None) -> MeshShape:
    """Return the mesh shape of one pipeline stage, in which the stages' axis has size 1."""
    return tuple(1 if axis == stage_axis else ranks for axis, ranks in enumerate(mesh))
