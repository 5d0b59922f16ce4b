"""Shard a region of a model by hand. On one device every axis has size 1, so the same code is its own reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement

from autoparallel.ir.sharding.placements import Codes, encode, for_ndim, pieces_along, spell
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
    return for_ndim(encode(placements, len(scope.shape), what), tensor.ndim, what)


def with_sharding_constraint(x: torch.Tensor, shardings: Sequence[Placement], device_mesh: Any = None) -> torch.Tensor:
    """Fix the placements of a tensor, and of its gradient, at this point of a model.

    Args:
        x: A tensor inside the model's forward.
        shardings: One placement for each mesh axis.
        device_mesh: Ignored. The mesh is always the one that is planned for.

    Returns:
        A tensor with the values of `x`. When the model runs on one device, it is `x` itself.

    Raises:
        ValueError: If the placements do not suit the mesh or the tensor.

    Example:
        >>> hidden = autoparallel.with_sharding_constraint(hidden, (Shard(0), Shard(1)))
    """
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
    """Wrap a function so that it runs on each rank's shards. Without `func`, return a decorator that does so.

    Pass the function every tensor that needs a gradient. When the model runs on one device, it is called unchanged.

    Args:
        func: The function. It may call the collectives of this module.
        out_placements: The placements that the results are taken to have: one tuple for each, or None for a non-tensor.
        in_placements: The placements to which the positional arguments are redistributed, in the same form. Their
            shards must divide evenly.
        in_grad_placements: The placements of the arguments' gradients, which usually need no annotation. Declaring a
            replicated argument's gradient as `Replicate()` says that `func`'s own backward already sums it on that
            axis.
        device_mesh: Ignored. The mesh is always the one that is planned for.
        redistribute_inputs: Ignored. The arguments are always redistributed.

    Returns:
        The wrapped function, which takes and returns tensors with global shapes, or else the decorator.

    Raises:
        ValueError: When the wrapped function is captured, if the placements do not match its arguments or results, or
            an argument does not divide evenly.

    Example:
        >>> @local_map(in_placements=((Shard(1),), (Shard(1),)), out_placements=(Replicate(),))
        ... def row_parallel(x, weight):
        ...     return all_reduce(x @ weight.T, "tp")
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
    """Return the position and the size of a mesh axis."""
    scope = current_scope()
    if scope is None:
        return 0, 1
    if axis_name not in (*scope.names, *range(len(scope.shape))):
        raise ValueError(f"The mesh has no axis {axis_name!r}; its axes are {scope.names or len(scope.shape)}.")
    axis = scope.names.index(axis_name) if isinstance(axis_name, str) else axis_name
    return axis, scope.shape[axis]


def axis_size(axis_name: str | int) -> int:
    """Return the number of ranks along a mesh axis.

    Args:
        axis_name: The name or the position of the axis.

    Returns:
        The size of the axis, or 1 when the model runs on one device.

    Raises:
        ValueError: If the mesh has no such axis.

    Example:
        >>> local_heads = heads // axis_size("tp")
    """
    return _axis(axis_name)[1]


def axis_index(axis_name: str | int) -> torch.Tensor:
    """Return this rank's position along a mesh axis. Call it inside `local_map`.

    Args:
        axis_name: The name or the position of the axis.

    Returns:
        A 0-d integer tensor, and not an int, since all ranks share one graph. It is 0 on one device.

    Raises:
        ValueError: If the mesh has no such axis, or the call is captured outside `local_map`.

    Example:
        >>> first_row = axis_index("tp") * weight.shape[0]
    """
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
    """Concatenate the tensors of all ranks along a mesh axis. Call it inside `local_map`; it is differentiable.

    Args:
        x: This rank's tensor.
        gather_dim: The dimension along which to concatenate.
        axis_name: The name or the position of the mesh axis.

    Returns:
        The ranks' tensors, concatenated in the order of the ranks.

    Raises:
        ValueError: If the mesh has no such axis.

    Example:
        >>> keys = all_gather(local_keys, 1, "cp")
    """
    return _along(x, gather_dim, "all_gather", axis_name)


def reduce_scatter(x: torch.Tensor, scatter_dim: int, axis_name: str | int) -> torch.Tensor:
    """Sum a tensor over a mesh axis, and give each rank one part. Call it inside `local_map`; it is differentiable.

    Args:
        x: This rank's term of the sum.
        scatter_dim: The dimension along which the sum is cut into equal parts.
        axis_name: The name or the position of the mesh axis.

    Returns:
        This rank's part of the sum.

    Raises:
        ValueError: If the mesh has no such axis, or the dimension does not divide by the axis's size.

    Example:
        >>> hidden = reduce_scatter(x @ weight.T, 1, "tp")
    """
    return _along(x, scatter_dim, "reduce_scatter", axis_name)


def all_reduce(x: torch.Tensor, axis_name: str | int) -> torch.Tensor:
    """Sum a tensor over the ranks along a mesh axis. Call it inside `local_map`; it is differentiable.

    Args:
        x: This rank's term of the sum.
        axis_name: The name or the position of the mesh axis.

    Returns:
        The sum, on every rank.

    Raises:
        ValueError: If the mesh has no such axis.

    Example:
        >>> hidden = all_reduce(x @ weight.T, "tp")
    """
    axis, ranks = _axis(axis_name)
    return x if ranks == 1 else ops.collective(x, "all_reduce", axis, ranks, [], [])


def all_to_all(
    x: torch.Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    axis_name: str | int,
) -> torch.Tensor:
    """Exchange rows between the ranks along a mesh axis. Call it inside `local_map`; it is differentiable.

    Args:
        x: The rows to send, in the order of the ranks that they go to.
        output_split_sizes: How many rows to receive from each rank. None means equal parts of the length of `x`.
        input_split_sizes: How many rows to send to each rank. None means equal parts. Both lists may depend on data,
            as the result of `tensor.tolist()` does.
        axis_name: The name or the position of the mesh axis.

    Returns:
        The rows that this rank has received, in the order of the ranks that sent them.

    Raises:
        ValueError: If the mesh has no such axis, or equal parts are to be sent and the rows do not divide evenly.

    Example:
        >>> received = all_to_all(tokens, receive_counts.tolist(), send_counts.tolist(), "ep")
    """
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
