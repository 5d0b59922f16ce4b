"""Carry out moves on one rank's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch.distributed import ProcessGroup

from autoparallel.ir.sharding.layout import (
    Coords,
    Cut,
    Layout,
    MeshShape,
    Shape,
    cut,
    joined_split,
    local_shape,
    splits_of,
)
from autoparallel.ir.sharding.packing import packing_of
from autoparallel.ir.sharding.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, SLICE, Move
from compat.distributed import functional as collectives

if TYPE_CHECKING:
    from autoparallel.schedule.collectives import Transfer
    from autoparallel.schedule.instructions import Redistribute

Tensor = torch.Tensor
_PORTABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8)


def _cut(
    shape: Shape, layout: Layout, others: Layout, axes: Sequence[int], mesh: MeshShape, coords: Coords
) -> Cut | None:
    """Return how `layout` cuts a tensor that `others` has already split, with `axes` counted as one more axis."""
    split = joined_split(layout, axes, mesh)
    if split is None:
        return None
    applied = [(a, s) for a, s in splits_of(others) if a not in axes or s != layout[a]]
    ranks, place = _flattened(axes, mesh, coords)
    return cut(shape, applied, len(mesh), split, (*mesh, ranks), (*coords, place))


def _flattened(axes: Sequence[int], mesh: MeshShape, coords: Coords) -> tuple[int, int]:
    """Return the size of the process group over `axes`, and this rank's index in it."""
    sizes = [mesh[axis] for axis in axes]
    return math.prod(sizes), int(np.ravel_multi_index([coords[axis] for axis in axes], sizes))


def take_piece(tensor: Tensor, where: Cut) -> Tensor:
    """Return a copy of this rank's piece of the tensor, so that the piece does not keep the whole alive."""
    piece = tensor.reshape(where.before, where.length, where.after).narrow(1, where.start, where.held)
    return piece.clone(memory_format=torch.contiguous_format).view(where.piece_shape)


def local_move(shape: Shape, move: Move, mesh: MeshShape, coords: Coords) -> Callable[[Tensor], Tensor]:
    if move.kind == SLICE:
        where = _cut(shape, move.target, move.source, move.axes, mesh, coords)
        assert where is not None
        return lambda tensor: take_piece(tensor, where)
    return torch.zeros_like if coords[move.axes[0]] else torch.clone


@dataclass(frozen=True)
class Item:
    """One tensor in a packet. It is cut up before it is sent, or put together after it arrives, or both."""

    scatter: Cut | None
    gather: Cut | None
    shape: Shape  # of the result

    @property
    def numel(self) -> int:
        """The number of elements that go to, or come from, each rank."""
        where = self.scatter or self.gather
        return where.before * where.chunk * where.after if where else math.prod(self.shape)

    def pack(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the tensor as rows of `numel` elements: one row per rank if it is scattered, and otherwise one."""
        if where := self.scatter:
            tensor = _padded(tensor.reshape(where.before, where.length, where.after), where.chunk * where.ranks)
            tensor = tensor.reshape(where.before, where.ranks, where.chunk * where.after).transpose(0, 1)
        elif (where := self.gather) and where.held < where.chunk:
            tensor = _padded(tensor.reshape(where.before, where.held, where.after), where.chunk)
        rows = self.scatter.ranks if self.scatter else 1
        return tensor.to(dtype, memory_format=torch.contiguous_format).reshape(rows, self.numel)

    def unpack(self, rows: Tensor) -> Tensor:
        if where := self.gather:
            rows = rows.view(where.ranks, where.before, where.chunk * where.after).transpose(0, 1)
            rows = rows.reshape(where.before, where.ranks * where.chunk, where.after)[:, : where.length]
        elif (where := self.scatter) and where.held < where.chunk:
            rows = rows.view(where.before, where.chunk, where.after)[:, : where.held]
        return rows.contiguous().view(self.shape)


def _padded(tensor: Tensor, length: int) -> Tensor:
    before, held, after = tensor.shape
    if not tensor.numel():  # older versions of torch refuse to pad an empty tensor
        return tensor.new_zeros(before, length, after)
    return tensor if held == length else F.pad(tensor, (0, 0, 0, length - held))


def item_of(instr: Redistribute, mesh: MeshShape, coords: Coords) -> Item:
    move, shape = instr.move, instr.inputs[0].value.shape
    return Item(
        _cut(shape, move.target, move.source, move.axes, mesh, coords),
        _cut(shape, move.source, move.target, move.axes, mesh, coords),
        local_shape(shape, move.target, mesh, coords),
    )


class Exchange:
    """One transfer on one rank: `start` sends, and `finish` waits and returns a tensor per move."""

    def __init__(self, transfer: Transfer, mesh: MeshShape, coords: Coords, group: ProcessGroup, on_cpu: bool) -> None:
        self.kind, self.group = transfer.kind, group
        self.ranks, self.place = _flattened(transfer.axes, mesh, coords)
        self.packets = [[item_of(instr, mesh, coords) for instr in packet] for packet in transfer.packets]
        dtype = transfer.packets[0][0].outputs[0].dtype
        assert dtype is not None
        self.dtype = dtype
        # gloo rejects complex numbers and the rarer dtypes; what is not summed can travel as bytes.
        summed = self.kind in (REDUCE_SCATTER, ALL_REDUCE)
        self.wire = dtype if dtype in _PORTABLE else dtype.to_real() if summed else torch.uint8
        packings = [packing_of(p[0].move, mesh, len(p) > 1, on_cpu) for p in transfer.packets]
        self.sums_locally, self.keeps_own = packings[0].sums_locally, [packing.keeps_own for packing in packings]

    def start(self, *tensors: Tensor) -> list[Tensor]:
        """Pack the tensors and start the collective.

        Return the pending result of each packet, followed by this rank's own part of a packet that it keeps.
        """
        supply = iter(tensors)
        flats = []
        for packet, keeps_own in zip(self.packets, self.keeps_own, strict=True):
            rows = [item.pack(next(supply), self.dtype) for item in packet] * (self.ranks - 1 if keeps_own else 1)
            flat = (torch.cat(rows, 1) if len(rows) > 1 else rows[0]).contiguous().view(-1)
            flats.append(flat if self.wire == self.dtype else viewed_as(flat.resolve_conj(), self.wire))
        if self.kind == ALL_TO_ALL or self.sums_locally:
            sizes = [[len(flat) // self.ranks] * self.ranks for flat in flats]
            return [collectives.all_to_all(flat, n, n, self.group) for flat, n in zip(flats, sizes, strict=True)]
        if not self.keeps_own[-1]:
            return getattr(collectives, self.kind)(flats, self.group)
        *alone, flat = flats
        sizes_out = [len(flat) // (self.ranks - 1) * (rank != self.place) for rank in range(self.ranks)]
        arriving = collectives.all_gather(alone, self.group) if alone else []
        return [*arriving, collectives.all_to_all(flat, sizes_out, sizes_out, self.group), flat[: max(sizes_out)]]

    def finish(self, flats: list[Tensor]) -> list[Tensor]:
        results = []
        for packet, flat, keeps_own in zip(self.packets, flats, self.keeps_own, strict=False):
            flat = viewed_as(collectives.wait(flat), self.dtype)
            numels = [item.numel for item in packet]
            if self.sums_locally:
                flat = flat.view(self.ranks, sum(numels)).sum(0, dtype=self.dtype)
            rows = flat.view(self.ranks - keeps_own if self.kind in (ALL_GATHER, ALL_TO_ALL) else 1, sum(numels))
            pieces = rows.split(numels, 1) if len(packet) > 1 else (rows,)
            if keeps_own:
                pairs = zip(pieces, viewed_as(flats[-1], self.dtype)[None].split(numels, 1), strict=True)
                pieces = tuple(torch.cat([others[: self.place], own, others[self.place :]]) for others, own in pairs)
            results += [item.unpack(piece) for item, piece in zip(packet, pieces, strict=True)]
        return results


def viewed_as(flat: Tensor, dtype: torch.dtype) -> Tensor:
    if flat.dtype == dtype:
        return flat
    if torch.bool in (flat.dtype, dtype) and type(flat) is not Tensor:
        return flat.to(dtype)  # it is being traced, and Inductor's C++ for such a view does not compile
    return flat.view(dtype) if flat.numel() else flat.new_empty(0, dtype=dtype)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's elements as flat bytes. They are a view of it, if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return viewed_as(flat.as_strided(flat.shape, (1,)), torch.uint8)  # a single element may have any stride
