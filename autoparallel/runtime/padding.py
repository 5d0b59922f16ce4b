"""Bring the ranks' inputs to common sizes from a short ladder."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.graph.names import argument_names
from autoparallel.planner.fills import Fills
from autoparallel.ranks.job import Job
from autoparallel.ranks.peers import Purpose, stable_hash
from autoparallel.ranks.sameness import different_ways
from autoparallel.sharding.layout import Shape, span
from autoparallel.sharding.placements import axes_of
from compat import JointGraph
from compat.trees import flatten

T = TypeVar("T")
# Shares of the sample's lengths.
_LADDER = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 13 / 16, 7 / 8, 15 / 16, 1)
_LENGTH_UNIT = 8  # tensor cores like it


class Padded(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    given: Mapping[str, Sequence[Shape]] = {}  # each local input's shape on each rank, before it was padded
    sizes: Mapping[tuple[str, int], int] = {}  # of the dimensions that some rank has padded
    originals: Mapping[int, Tensor] = {}  # by the id of a padded tensor


class Padder:
    """Every rank calls it alike. `exact` has the dimensions that get no more than they need, and why."""

    def __init__(self, job: Job, fills: Fills, joint: JointGraph) -> None:
        self._job, self._fills, self._joint = job, fills, joint
        self.exact: dict[int, str] = {0: "Trainer does not pad rows"} if job.like_ddp else {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Padded:
        with self._job.peers.telling():
            leaves, tree = flatten(self._joint.respell(args, kwargs))
        names = argument_names(tree)
        local = {
            name: x
            for name, x in sorted(zip(names, leaves, strict=True))
            if torch.is_tensor(x) and not isinstance(x, DTensor)
        }
        given = self._shapes_by_rank(local)
        sizes = {
            (name, dim): size
            for (name, dim), size in self._sizes(local, given).items()
            if any(shape[dim] != size for shape in given[name])
        }
        padded = {name: self._padded(name, x, sizes) for name, x in local.items()}
        originals = {id(padded[name]): x for name, x in local.items()}
        args, kwargs = tree.unflatten(map(padded.get, names, leaves))
        return Padded(args, kwargs, given, sizes, originals)

    def _shapes_by_rank(self, local: Mapping[str, Tensor]) -> dict[str, list[Shape]]:
        peers, kind = self._job.peers, stable_hash([(name, x.ndim) for name, x in local.items()])
        highest, lowest = peers.agree([kind, -kind], Purpose.CALL, self._job.identity)
        if highest != -lowest:
            raise different_ways()
        by_rank = peers.shapes({name: tuple(x.shape) for name, x in local.items()})
        return {name: [shapes[name] for shapes in by_rank] for name in local}

    def _sizes(self, local: Mapping[str, Tensor], given: Mapping[str, Sequence[Shape]]) -> dict[tuple[str, int], int]:
        """The local size that each padded dimension gets."""
        planned = self._job.plan.inputs
        needs = {(name, dim): each for name in local for dim, each in enumerate(zip(*given[name], strict=True))}
        unnamed = {(dim, each): name for (name, dim), each in needs.items() if not self._fills.has(name)}
        named = {key: each for key, each in needs.items() if self._fills.has(key[0])}
        sizes: dict[tuple[str, int], int] = {}
        tops = {}  # the sample's sizes in the dimensions that climb the ladder
        for (name, dim), each in named.items():
            if name not in planned or len(planned[name].shape) != local[name].ndim:
                continue
            other, top = unnamed.get((dim, each)), planned[name].shape[dim]
            reason = self.exact.get(dim) or (other and f"pad has no value for {other}")
            if axes_of(planned[name].placements, dim):
                sizes |= self._split_size(name, dim, each, reason)
            elif other and len(set(each)) > 1:
                raise ValueError(f"The ranks' {other} differ in size, as their {name} do. Give pad a value for it.")
            elif reason or (max(each) == top and (top == 1 or local[name].is_floating_point())):  # such as features
                sizes[name, dim] = max(each)
            else:
                tops[name, dim] = top
        sizes |= _on_one_rung(tops, {key: max(named[key]) for key in tops})
        alike = {(dim, named[name, dim]): size for (name, dim), size in sizes.items()}
        unplanned = {key: alike.get((key[1], each)) for key, each in named.items() if key[0] not in planned}
        return sizes | {key: size or max(named[key]) for key, size in unplanned.items() if size or key[1]}

    def _split_size(self, name: str, dim: int, sizes: Sequence[int], reason: str | None) -> dict[tuple[str, int], int]:
        """Of a dimension that the ranks split. Empty if there is a `reason` not to pad it."""
        planned, mesh = self._job.plan.inputs[name], self._job.plan.mesh_shape
        axes = axes_of(planned.placements, dim)
        if reason or dim:
            self._require_chunks(name, dim, axes, sizes, reason or "only rows are padded where the ranks split them")
            return {}
        return {(name, dim): _at_least(max(sizes), -(-planned.shape[dim] // math.prod(mesh[axis] for axis in axes)))}

    def _require_chunks(self, name: str, dim: int, axes: list[int], sizes: Sequence[int], reason: str) -> None:
        mesh = self._job.plan.mesh_shape
        whole = sum(sizes) * math.prod(mesh[axis] for axis in axes) // len(sizes)
        if list(sizes) != [span(whole, axes, mesh, coords)[1] for coords in itertools.product(*map(range, mesh))]:
            raise ValueError(
                f"Dimension {dim} of {name} cannot be padded: {reason}. The ranks' sizes there, {list(sizes)}, must "
                "then follow torch.chunk."
            )

    def _padded(self, name: str, tensor: Tensor, sizes: Mapping[tuple[str, int], int]) -> Tensor:
        shape = tuple(sizes.get((name, dim), size) for dim, size in enumerate(tensor.shape))
        if shape == tensor.shape:
            return tensor
        with self._job.peers.telling():
            padded = tensor.new_full(shape, self._fills.of(name))
        padded[tuple(map(slice, tensor.shape))] = tensor
        return padded

    def learns(self, sensitive: Mapping[int, str], padded: Padded) -> bool:
        """Whether the call must be padded again, with less."""
        news = sensitive.keys() - self.exact.keys()
        self.exact.update({dim: sensitive[dim] for dim in news})
        return any(dim in news for _, dim in padded.sizes)


def _on_one_rung(tops: Mapping[T, int], needs: Mapping[T, int]) -> dict[T, int]:
    share = next(r for r in _LADDER if all(_rung(top, r) >= min(needs[key], top) for key, top in tops.items()))
    return {key: _at_least(needs[key], _rung(top, share)) for key, top in tops.items()}


def _rung(top: int, share: float) -> int:
    return min(top, _LENGTH_UNIT * math.ceil(top * share / _LENGTH_UNIT))


def _at_least(need: int, size: int) -> int:
    """Past the sample's size come powers of two, which stay within the positions of most models."""
    return size if need <= size else 1 << (need - 1).bit_length()
