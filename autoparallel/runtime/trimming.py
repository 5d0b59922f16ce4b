"""Cut the padding from a call's outputs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoparallel.ir.sharding.layout import Coords, MeshShape, Shape, span
from autoparallel.ir.sharding.placements import axes_of
from autoparallel.runtime.inputs import Expected
from autoparallel.runtime.padding import Padded
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.regrouping import RowMove
from autoparallel.search.reach import Mark


class Trim(NamedTuple):
    """How to unpad one local output: the positions to keep along each padded dimension, and the rows to move back."""

    kept: Mapping[int, Tensor] = {}
    moves: Mapping[int, RowMove] = {}

    def shape(self, padded: Sequence[int]) -> list[int]:
        sizes = {dim: move.own for dim, move in self.moves.items()} | {dim: len(x) for dim, x in self.kept.items()}
        return [sizes.get(dim, size) for dim, size in enumerate(padded)]

    def cut(self, tensor: Tensor) -> Tensor:
        for dim, move in self.moves.items():
            tensor = move(tensor, dim)
        for dim, kept in self.kept.items():
            tensor = tensor.index_select(dim, kept.to(tensor.device, non_blocking=True))
        return tensor

    def restore(self, gradient: Tensor, padded: Sequence[int]) -> Tensor:
        for dim, kept in self.kept.items():
            size = self.moves[dim].own if dim in self.moves else padded[dim]
            zeros = gradient.new_zeros([*gradient.shape[:dim], size, *gradient.shape[dim + 1 :]])
            gradient = zeros.index_copy(dim, kept.to(gradient.device, non_blocking=True), gradient)
        for dim, move in self.moves.items():
            gradient = move.reversed()(gradient, dim)
        return gradient


class Trimmer:
    """Works out how to cut the padding from one program's outputs.

    `outputs` are laid out as the caller gets them. For a rank that pads by itself, `mesh` has no axes.
    """

    def __init__(
        self,
        marks: Mapping[int, Sequence[Mark]],
        inputs: Mapping[int, Expected],
        outputs: Mapping[int, Sharding],
        mesh: MeshShape,
        coords: Coords,
    ) -> None:
        self._inputs, self._outputs, self._coords = inputs, outputs, coords
        self._mesh = mesh
        self._places = list(itertools.product(*map(range, self._mesh)))
        self._followed = marks
        self._marks = {at: [x for x in each if self._can_cut(x, each, outputs[at])] for at, each in marks.items()}

    def _split_of(self, mark: Mark) -> list[int]:
        return axes_of(self._inputs[mark.leaf].sharding.codes, mark.dim)

    def _can_cut(self, mark: Mark, marks: Sequence[Mark], output: Sharding) -> bool:
        axes = axes_of(output.codes, mark.stretch.dim)
        outermost = [other for other in marks if other.stretch[:2] == (mark.stretch.dim, 1)]
        return not axes or any(self._split_of(other) == axes for other in outermost)

    def uncut(self, padded: Padded) -> list[str]:
        """Return the keys of `padded.rounded` whose padding reaches other dimensions of the outputs than can be cut."""

        def cut(at: int, dims: Sequence[tuple[str, int]]) -> set[int]:
            return {x.stretch.dim for x in self._marks[at] if (self._inputs[x.leaf].name, x.dim) in dims}

        return [
            what
            for what, (dims, verdict) in padded.rounded.items()
            if any(cut(at, dims) != verdict.outputs.get(at) for at in self._marks)
        ]

    def trims(self, padded: Padded, outputs: Iterable[int]) -> dict[int, Trim]:
        return {at: self._trim(at, padded) for at in outputs}

    def shapes(self, padded: Padded, outputs: Iterable[int]) -> dict[int, Shape]:
        """Return the shapes that outputs have once they are cut. Those of a key-value cache are worked out once."""
        keys = {at: (self._outputs[at].shape, *self._marks[at]) for at in outputs}
        found = {
            key: self._trim(at, padded).shape(self._outputs[at].shape)
            for key, at in {y: x for x, y in keys.items()}.items()
        }
        return {at: tuple(found[key]) for at, key in keys.items()}

    def _moves(self, marks: Sequence[Mark], output: Sharding, padded: Padded) -> dict[int, RowMove]:
        """Return the move that takes an output's rows back to the ranks that gave them."""
        found = {}
        for dim, size in enumerate(output.shape):
            axes = tuple(axes_of(output.codes, dim))
            move = next((each for each in padded.moves.values() if each.axes == axes), None)
            is_other = any(x.stretch[:2] == (dim, 1) and not self._split_of(x) for x in marks)
            if move is None or is_other:
                continue
            if size % sum(move.before):
                raise ValueError(
                    "An output is split otherwise than the inputs, so the ranks' rows must follow torch.chunk."
                )
            places = itertools.product(*(range(n) if axis in axes else [0] for axis, n in enumerate(self._mesh)))
            held = tuple(span(size, axes, self._mesh, place)[1] for place in places)
            found[dim] = replace(move, before=held, after=tuple(n * size // sum(move.before) for n in move.before))
        return found

    def _trim(self, index: int, padded: Padded) -> Trim:
        marks, output = self._marks[index], self._outputs[index]
        # Where the inputs' rows are split, a split output has this rank's rows alone.
        split = {axis for each in self._inputs.values() for axis in axes_of(each.sharding.codes, 0)}
        others = {mark.stretch.dim for mark in marks} - {mark.stretch.dim for mark in marks if self._split_of(mark)}
        has_rows = [dim for dim in range(len(output.shape)) if not dim or dim not in others]
        rows = [axis for dim in has_rows for axis in axes_of(output.codes, dim) if axis in split]
        sharers = [at for at, place in enumerate(self._places) if all(place[a] == self._coords[a] for a in rows)]
        moves, own = self._moves(self._followed[index], output, padded), list(output.piece)
        for dim, move in moves.items():
            own[dim] = slice(sum(move.after[: move.place]), sum(move.after[: move.place + 1]))
        wanted: dict[tuple[int, int, int], np.ndarray] = defaultdict(lambda: np.array(False))
        for mark in marks:
            wanted[mark.stretch] = wanted[mark.stretch] | self._real(mark, sharers, padded)
        kept: dict[int, np.ndarray] = defaultdict(lambda: np.array(True))
        for (dim, outer, size), real in wanted.items():
            inner = output.shape[dim] // (outer * size)
            kept[dim] = kept[dim] & real[np.arange(output.shape[dim])[own[dim]] // inner % size]
        return Trim(
            {dim: torch.from_numpy(np.flatnonzero(each)) for dim, each in kept.items() if not each.all()}, moves
        )

    def _real(self, mark: Mark, sharers: Sequence[int], padded: Padded) -> np.ndarray:
        """Return a mask of the positions of a stretch that hold real data from one of the ranks `sharers`."""
        name, axes, size = self._inputs[mark.leaf].name, self._split_of(mark), mark.stretch.size
        if (name, mark.dim) not in padded.sizes:
            return np.ones(size, dtype=bool)
        real, mesh = np.zeros(size, dtype=bool), self._mesh
        length = size // math.prod(mesh[axis] for axis in axes)
        for rank in sharers:
            start = 0
            for axis in axes:
                start = start * mesh[axis] + self._places[rank][axis] * length
            amount = padded.sizes[name, mark.dim] - padded.given[name][rank][mark.dim]
            real[start : start + max(length - amount, 0)] = True
        return real
