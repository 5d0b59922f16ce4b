"""Shard a region of a model by hand. On one device every axis has size 1, so the same code is its own reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement

from autoparallel.ir.sharding.placements import Codes, encode, for_rank, pieces_along, spell
from autoparallel.ops.region_ops import ops
from autoparallel.ops.scope import Scope, current_scope
from compat.capture.front.checks import without_checks
from compat.capture.sizes import declare_size

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "axis_size",
    "local_map",
    "reduce_scatter",
    "with_sharding_constraint",
]


def _codes(placements: Sequence[Any], tensor: torch.Tensor, scope: Scope, what: str) -> Codes:
    return for_rank(encode(placements, len(scope.shape), what), tensor.ndim, what)


def with_sharding_constraint(x: torch.Tensor, shardings: Sequence[Placement], device_mesh: Any = None) -> torch.Tensor:
    """`x`, laid out as `shardings` at this point of the model. Its gradient is laid out alike."""
    scope = current_scope()
    return x if scope is None else ops.constrain(x, ",".join(_codes(shardings, x, scope, "with_sharding_constraint")))


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Any = None,
    in_placements: Any = None,
    in_grad_placements: Any = None,
    device_mesh: Any = None,
    redistribute_inputs: bool = True,
) -> Any:
    """Run `func` on each rank's shards, which must divide evenly. Also a decorator.

    Arguments are moved to `in_placements`, and results are taken to have `out_placements`: one tuple of placements
    each, or None for a non-tensor. Gradients need no annotation. Declaring a replicated argument's gradient to be
    `Replicate()` says that `func`'s own backward already sums it on that axis.
    """
    if func is None:
        placements = (out_placements, in_placements, in_grad_placements)
        return lambda function: local_map(function, *placements)

    @functools.wraps(func)
    def region(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is None:
            return func(*args, **kwargs)
        name = f"local_map({getattr(func, '__name__', 'func')})"
        inputs = _match(args, in_placements, scope, f"{name}'s argument")
        declared = _match(args, in_grad_placements, scope, f"{name}'s gradient", optional=True)
        # Each replica carries a term of its tensor's gradient, so that every collective's backward is its transpose.
        # Where the user declares whole gradients on an axis, replicas carry whole ones there.
        whole = {
            axis
            for arg, codes, gradient in zip(args, inputs, declared, strict=True)
            if codes and gradient and arg.requires_grad
            for axis, pair in enumerate(zip(codes, gradient, strict=True))
            if pair == ("R", "R")
        }

        def transposed(codes: Codes) -> Codes:
            return tuple({"P": "R", "R": "R" if axis in whole else "P"}.get(c, c) for axis, c in enumerate(codes))

        shards = [
            _enter(arg, codes, gradient or transposed(codes), scope, name) if codes else arg
            for arg, codes, gradient in zip(args, inputs, declared, strict=True)
        ]
        scope.anchors.append(next((shard for shard in shards if isinstance(shard, torch.Tensor)), torch.empty(0)))
        try:
            with without_checks():
                returned = func(*shards, **kwargs)
        finally:
            scope.anchors.pop()
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        outputs = _match(results, out_placements, scope, f"{name}'s result")
        wholes = [
            _leave(result, codes, transposed(codes), scope) if codes else result
            for result, codes in zip(results, outputs, strict=True)
        ]
        return type(returned)(wholes) if isinstance(returned, list | tuple) else wholes[0]

    return region


def _match(values: Sequence[Any], placements: Any, scope: Scope, what: str, optional: bool = False) -> list[Codes]:
    if placements is None:
        placements = [None] * len(values)
    elif placements and isinstance(placements[0], Placement):
        placements = [placements]
    if len(placements) != len(values):
        raise ValueError(f"{what}s number {len(values)}, but there are placements for {len(placements)}.")
    found = []
    for at, (value, entry) in enumerate(zip(values, placements, strict=True)):
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and entry is None and not optional:
            raise ValueError(f"{what} {at} is a tensor, so it needs placements.")
        found.append(_codes(entry, value, scope, f"{what} {at}") if is_tensor and entry is not None else ())
    return found


def _enter(x: torch.Tensor, codes: Codes, gradient: Codes, scope: Scope, name: str) -> torch.Tensor:
    pairs = [(size, pieces_along(codes, dim, scope.shape)) for dim, size in enumerate(x.shape)]
    if any(size % ways for size, ways in pairs):
        raise ValueError(f"{name} needs even shards, but {tuple(x.shape)} does not divide as {spell(codes)}.")
    return ops.enter_local(x, [size // ways for size, ways in pairs], ",".join(codes), ",".join(gradient))


def _leave(x: torch.Tensor, codes: Codes, gradient: Codes, scope: Scope) -> torch.Tensor:
    size = [length * pieces_along(codes, dim, scope.shape) for dim, length in enumerate(x.shape)]
    return ops.leave_local(x, size, ",".join(codes), ",".join(gradient))


def _axis(axis_name: str | int) -> tuple[int, int]:
    """An axis's position and size."""
    scope = current_scope()
    if scope is None:
        return 0, 1
    if axis_name not in (*scope.names, *range(len(scope.shape))):
        raise ValueError(f"The mesh has no axis {axis_name!r}; its axes are {scope.names or len(scope.shape)}.")
    axis = scope.names.index(axis_name) if isinstance(axis_name, str) else axis_name
    return axis, scope.shape[axis]


def axis_size(axis_name: str | int) -> int:
    return _axis(axis_name)[1]


def axis_index(axis_name: str | int) -> torch.Tensor:
    """This rank's position on an axis, as a 0-d tensor: all ranks share one graph."""
    axis, _ = _axis(axis_name)
    scope = current_scope()
    if scope and not scope.anchors:
        raise ValueError("axis_index differs between ranks, so it belongs inside local_map.")
    return torch.zeros((), dtype=torch.int64) if scope is None else ops.axis_index(scope.anchors[-1].detach(), axis)


def _along(x: torch.Tensor, dim: int, kind: str, axis_name: str | int) -> torch.Tensor:
    axis, ranks = _axis(axis_name)
    if kind == "reduce_scatter" and x.shape[dim] % ranks:
        raise ValueError(f"reduce_scatter cannot cut a dimension of size {x.shape[dim]} into {ranks} equal parts.")
    return x if ranks == 1 else ops.collective(x.movedim(dim, 0), kind, axis, ranks, [], []).movedim(0, dim)


def all_gather(x: torch.Tensor, gather_dim: int, axis_name: str | int) -> torch.Tensor:
    return _along(x, gather_dim, "all_gather", axis_name)


def reduce_scatter(x: torch.Tensor, scatter_dim: int, axis_name: str | int) -> torch.Tensor:
    return _along(x, scatter_dim, "reduce_scatter", axis_name)


def all_reduce(x: torch.Tensor, axis_name: str | int) -> torch.Tensor:
    axis, ranks = _axis(axis_name)
    return x if ranks == 1 else ops.collective(x, "all_reduce", axis, ranks, [], [])


def all_to_all(
    x: torch.Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    axis_name: str | int,
) -> torch.Tensor:
    """Send `input_split_sizes[i]` rows to rank i and receive `output_split_sizes[i]` from it. None is equal parts."""
    axis, ranks = _axis(axis_name)
    if ranks == 1:
        return x
    if input_split_sizes is None and x.shape[0] % ranks:
        raise ValueError(f"all_to_all cannot cut {x.shape[0]} rows into {ranks} equal parts.")
    received, sent = (
        [x.shape[0] // ranks] * ranks if sizes is None else list(sizes)
        for sizes in (output_split_sizes, input_split_sizes)
    )
    for count in (*received, *sent):
        declare_size(count)
    return ops.collective(x, "all_to_all", axis, ranks, received, sent)
