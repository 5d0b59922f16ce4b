"""The inputs of a call in which the ranks' sizes may differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.ir.names import argument_names
from autoparallel.ir.sharding.layout import Shape, span
from autoparallel.ir.sharding.placements import axes_of
from autoparallel.runtime.inputs import Mode
from autoparallel.runtime.proofs import Dim
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.peers import Purpose, stable_hash
from autoparallel.runtime.ranks.sameness import different_ways
from autoparallel.search.fills import Fills
from compat.trees import Tree

Sizes = dict[Dim, int]


class RaggedCall:
    """One call's inputs, together with their sizes on all ranks."""

    def __init__(self, job: Job, fills: Fills, mode: Mode, tree: Tree, leaves: Sequence[Any]) -> None:
        self.job, self.fills, self.mode, self.tree = job, fills, mode, tree
        self.leaves = dict(zip(argument_names(tree), leaves, strict=True))
        ordered = sorted(self.leaves.items(), key=lambda item: item[0])
        self.local = {name: x for name, x in ordered if torch.is_tensor(x) and not isinstance(x, DTensor)}
        self.kind = mode.grad, stable_hash([(name, x.ndim) for name, x in self.local.items()])
        highest, lowest = job.peers.agree([self.kind[1], -self.kind[1]], Purpose.CALL, job.identity)
        if highest != -lowest:
            raise different_ways()
        by_rank = job.peers.shapes({name: tuple(x.shape) for name, x in self.local.items()})
        self.given = {name: [shapes[name] for shapes in by_rank] for name in self.local}
        # Each dimension's size on each rank.
        self.needs = {
            (name, dim): each for name in self.local for dim, each in enumerate(zip(*self.given[name], strict=True))
        }
        planned = {
            name: each
            for name, each in job.plan.inputs.items()
            if name in self.local and len(each.shape) == self.local[name].ndim
        }
        known = [dim for dim in self.needs if dim[0] in planned]
        # An input that the sample lacked is split and padded like a planned one of the same sizes.
        alike = {(dim[1], self.needs[dim]): dim for dim in reversed(known)}
        twins = {dim: dim if dim in known else alike.get((dim[1], each)) for dim, each in self.needs.items()}
        self.tops = {dim: planned[twin[0]].shape[twin[1]] for dim, twin in twins.items() if twin}
        axes = {dim: tuple(axes_of(planned[twin[0]].placements, twin[1])) for dim, twin in twins.items() if twin}
        self.split = {dim: each for dim, each in axes.items() if each}

    def pieces(self, dim: Dim) -> int:
        return math.prod(self.job.plan.mesh_shape[axis] for axis in self.split.get(dim, ()))

    def counts(self, dim: Dim) -> tuple[int, ...]:
        """Return the sizes of a split dimension on the ranks that share it with this one."""
        mesh, own = self.job.plan.mesh_shape, self.job.rank.coords
        places = zip(self.needs[dim], itertools.product(*map(range, mesh)), strict=True)
        fixed = [axis for axis in range(len(mesh)) if axis not in self.split[dim]]
        return tuple(size for size, place in places if all(place[axis] == own[axis] for axis in fixed))

    def chunks(self, dim: Dim) -> tuple[int, ...]:
        mesh, total = [self.job.plan.mesh_shape[axis] for axis in self.split[dim]], sum(self.counts(dim))
        return tuple(
            span(total, range(len(mesh)), tuple(mesh), place)[1] for place in itertools.product(*map(range, mesh))
        )

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        """Return the whole shape of each tensor, if the dimensions in `sizes` are padded to those local sizes."""

        def whole(dim: Dim) -> int:
            if dim in sizes:
                return sizes[dim] * self.pieces(dim)
            return sum(self.counts(dim)) if dim in self.split else max(self.needs[dim])

        found = {name: tuple(x.shape) for name, x in self.leaves.items() if torch.is_tensor(x)}
        return found | {name: tuple(whole((name, dim)) for dim in range(x.ndim)) for name, x in self.local.items()}

    def is_features(self, dim: Dim) -> bool:
        """Return whether a dimension is taken to be fixed: it has the sample's size, and is 1 or in a float tensor."""
        top = self.tops.get(dim)
        return set(self.needs[dim]) == {top} and (top == 1 or self.local[dim[0]].is_floating_point())

    def symbols(self) -> dict[Dim, Hashable]:
        """Name the dimensions that may be padded. Those that are padded alike have the same name."""
        lengths = [dim for dim in self.needs if self.fills.has(dim[0]) and not self.is_features(dim)]
        rows = {dim: (sum(self.counts(dim)), self.tops[dim], axes) for dim, axes in self.split.items() if not dim[1]}
        return {**{dim: (max(self.needs[dim]), self.tops.get(dim)) for dim in lengths if dim not in self.split}, **rows}

    def padded(self, name: str, sizes: Sizes) -> Tensor:
        shape = tuple(sizes.get((name, dim), size) for dim, size in enumerate(self.local[name].shape))
        return padded_to(self.local[name], shape, self.fills.of(name))


def padded_to(tensor: Tensor, shape: Shape, fill: Any) -> Tensor:
    if shape == tensor.shape:
        return tensor
    padded = tensor.new_full(shape, fill)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
