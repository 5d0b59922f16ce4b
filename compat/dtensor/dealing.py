"""Bring rows of sharded tensors together on one rank each, and send the results back to the shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from compat.distributed.functional import all_to_all, wait
from compat.dtensor.collectives import broadcast, on_device
from compat.dtensor.layouts import Layout

Shape = tuple[int, ...]


class Slab(NamedTuple):
    """Consecutive rows of a sharded tensor, and the coordinates on the mesh of the rank that works on them."""

    layout: Layout
    start: int
    stop: int
    owner: tuple[int, ...]

    def own_rows(self, local: Tensor) -> Tensor:
        """Return a view of the rows of this rank's shard that lie in the slab."""
        first = self.layout.span(0)[0]
        return local[max(self.start - first, 0) : max(self.stop - first, 0)]

    def shape_at(self, axis: int, coord: int) -> Shape:
        """Return the shape of the part that the mesh's axes up to `axis` leave to the rank at `coord` on that one."""
        coords = (*self.layout.coords[:axis], coord)
        (first, rows), *rest = (self.layout.span(dim, axis + 1, coords) for dim in range(len(self.layout.shape)))
        return max(min(first + rows, self.stop) - max(first, self.start), 0), *(length for _, length in rest)


def nth_rank(layout: Layout, axes: Sequence[int], index: int) -> tuple[int, ...]:
    """Return the coordinates of one of the ranks that differ from this one only along `axes`."""
    coords = list(layout.coords)
    for axis in reversed(axes):
        index, coords[axis] = divmod(index, layout.mesh.size(axis))
    return tuple(coords)


def collect(slabs: Sequence[Slab], parts: Sequence[Tensor], axes: Sequence[int]) -> dict[int, Tensor]:
    """Return the slabs that this rank owns, whole and by their index, given its part of each.

    The parts have one dtype and one mesh. Each axis takes one all-to-all.
    """
    mesh, coords, held = slabs[0].layout.mesh, slabs[0].layout.coords, dict(enumerate(parts))
    for axis in reversed(axes):
        ranks = range(mesh.size(axis))
        dims = {at: dim for at in held if (dim := slabs[at].layout.splits[axis]) is not None}
        sent = [[held[at] for at in dims if slabs[at].owner[axis] == rank] for rank in ranks]
        held = {at: part for at, part in held.items() if slabs[at].owner[axis] == coords[axis]}
        if dims:
            own = [at for at in dims if at in held]
            shapes = [[slabs[at].shape_at(axis, rank) for at in own] for rank in ranks]
            pieces = zip(*_exchange(sent, shapes, parts[0], mesh, axis), strict=True)
            held |= {at: torch.cat(each, dims[at]) for at, each in zip(own, pieces, strict=True)}
    return held


def hand_back(slabs: Sequence[Slab], wholes: dict[int, Tensor], like: Tensor, axes: Sequence[int]) -> list[Tensor]:
    """Undo `collect`, and return this rank's part of each slab. They have the dtype and the device of `like`."""
    mesh, coords, held = slabs[0].layout.mesh, slabs[0].layout.coords, dict(wholes)
    for position, axis in enumerate(axes):
        ranks, coord, later = range(mesh.size(axis)), coords[axis], axes[position + 1 :]
        here = [at for at, slab in enumerate(slabs) if all(slab.owner[each] == coords[each] for each in later)]
        dims = {at: dim for at in here if (dim := slabs[at].layout.splits[axis]) is not None}
        for at in (at for at in here if at not in dims):
            part = held[at] if at in held else like.new_empty(slabs[at].shape_at(axis, coord))
            held[at] = broadcast(part, mesh, axis, slabs[at].owner[axis])
        if dims:
            owned = [[at for at in dims if slabs[at].owner[axis] == rank] for rank in ranks]
            cut = [
                held[at].split([slabs[at].shape_at(axis, rank)[dims[at]] for rank in ranks], dims[at])
                for at in owned[coord]
            ]
            shapes = [[slabs[at].shape_at(axis, coord) for at in each] for each in owned]
            received = _exchange([[pieces[rank] for pieces in cut] for rank in ranks], shapes, like, mesh, axis)
            for indices, pieces in zip(owned, received, strict=True):
                held.update(zip(indices, pieces, strict=True))
    return [held[at] for at in range(len(slabs))]


def _exchange(
    sent: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]], like: Tensor, mesh: DeviceMesh, axis: int
) -> list[list[Tensor]]:
    """Send each rank along an axis its tensors, and return those that came from each, which have these shapes."""
    flat = torch.cat([like.new_empty(0), *(tensor.reshape(-1) for each in sent for tensor in each)])
    given = [sum(tensor.numel() for tensor in each) for each in sent]
    taken = [sum(map(math.prod, each)) for each in shapes]
    flat = wait(all_to_all(on_device(flat, mesh), taken, given, mesh.get_group(axis))).to(like.device)
    pieces = iter(flat.split([0, *(math.prod(shape) for each in shapes for shape in each)])[1:])
    return [[next(pieces).view(shape) for shape in each] for each in shapes]
