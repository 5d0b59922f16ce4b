"""Cut the padding from a call's outputs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoparallel.planner.reach import Mark, Reach
from autoparallel.ranks.job import Job
from autoparallel.ranks.shards import Sharding
from autoparallel.runtime.inputs import Expected
from autoparallel.runtime.padding import Padded
from autoparallel.sharding.placements import axes_of


class Trim(NamedTuple):
    """The positions that stay, along each dimension of one local output that has padding."""

    kept: Mapping[int, Tensor] = {}

    def shape(self, padded: Sequence[int]) -> list[int]:
        return [len(self.kept[dim]) if dim in self.kept else size for dim, size in enumerate(padded)]

    def cut(self, tensor: Tensor) -> Tensor:
        for dim, kept in self.kept.items():
            tensor = tensor.index_select(dim, kept.to(tensor.device, non_blocking=True))
        return tensor

    def restore(self, gradient: Tensor, padded: Sequence[int]) -> Tensor:
        for dim, kept in self.kept.items():
            zeros = gradient.new_zeros([*gradient.shape[:dim], padded[dim], *gradient.shape[dim + 1 :]])
            gradient = zeros.index_copy(dim, kept.to(gradient.device, non_blocking=True), gradient)
        return gradient


class Trimmer:
    """For one program. `outputs` are laid out as the caller gets them."""

    def __init__(self, reach: Reach, inputs: Mapping[int, Expected], outputs: Mapping[int, Sharding], job: Job) -> None:
        self.sensitive, self._refused = dict(reach.sensitive), reach.refused
        self._inputs, self._outputs, self._coords = inputs, outputs, job.rank.coords
        self._mesh = job.plan.mesh_shape
        self._places = list(itertools.product(*map(range, self._mesh)))
        self._marks = {int(node.key or 0): marks for node, marks in reach.outputs.items() if marks}
        for at, marks in self._marks.items():
            for mark in marks:
                if not self._can_cut(mark, marks, outputs[at]):
                    self.sensitive[mark.dim] = "an output is split otherwise than the inputs"

    def _split_of(self, mark: Mark) -> list[int]:
        return axes_of(self._inputs[mark.leaf].sharding.codes, mark.dim)

    def _can_cut(self, mark: Mark, marks: Sequence[Mark], output: Sharding) -> bool:
        axes = axes_of(output.codes, mark.stretch.dim)
        outermost = [other for other in marks if other.stretch[:2] == (mark.stretch.dim, 1)]
        return not axes or any(self._split_of(other) == axes for other in outermost)

    def trims(self, padded: Padded) -> dict[int, Trim]:
        for name, dim in padded.sizes:
            if dim in self._refused:
                raise ValueError(f"The ranks' {name} differ in size, and cannot be padded: {self._refused[dim]}.")
        return {at: self._trim(marks, self._outputs[at], padded) for at, marks in self._marks.items()}

    def _trim(self, marks: Sequence[Mark], output: Sharding, padded: Padded) -> Trim:
        rows = [axis for mark in marks if self._split_of(mark) for axis in axes_of(output.codes, mark.stretch.dim)]
        sharers = [at for at, place in enumerate(self._places) if all(place[a] == self._coords[a] for a in rows)]
        wanted: dict[tuple[int, int, int], np.ndarray] = defaultdict(lambda: np.array(False))
        for mark in marks:
            wanted[mark.stretch] = wanted[mark.stretch] | self._real(mark, sharers, padded)
        kept: dict[int, np.ndarray] = defaultdict(lambda: np.array(True))
        for (dim, outer, size), real in wanted.items():
            inner = output.shape[dim] // (outer * size)
            kept[dim] = kept[dim] & real[np.arange(output.shape[dim])[output.piece[dim]] // inner % size]
        return Trim({dim: torch.from_numpy(np.flatnonzero(each)) for dim, each in kept.items() if not each.all()})

    def _real(self, mark: Mark, sharers: Sequence[int], padded: Padded) -> np.ndarray:
        """Which positions of a stretch one of the ranks `sharers` has given."""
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
