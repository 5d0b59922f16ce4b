"""Check a rule by its definition: split real inputs, run the op on each piece, recombine, and compare."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autoparallel.ir.nodes import Node, is_inexact, map_args
from autoparallel.ir.sharding.layout import PENDING, Coords, Layout, MeshShape, Shape, span, splits_of
from autoparallel.ops.choices import Part, ShardedOp, StrategySet, choice_text, enumerate_choices
from autoparallel.ops.local import LocalOp, bind, in_memory_order, laid_out_as
from autoparallel.ops.registry import rule_of
from autoparallel.ops.rule import Rule
from compat import ops

MESHES = ((2,), (3,), (2, 2))
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9}


def held_by(shape: Shape, layout: Layout, mesh: MeshShape, coords: Coords) -> tuple[torch.Tensor, ...]:
    """Return an index of the elements that one rank holds, computed straight from the definition of a split."""
    positions = [torch.arange(size) for size in shape]
    for axis, split in splits_of(layout):
        start, length = span(split.size, (*split.within, axis), mesh, coords)
        digit = positions[split.dim] // (shape[split.dim] // (split.outer * split.size)) % split.size
        positions[split.dim] = positions[split.dim][(digit >= start) & (digit < start + length)]
    return torch.meshgrid(*positions, indexing="ij") if shape else ()


def shard(tensor: Any, layout: Layout, mesh: MeshShape, coords: Coords) -> Any:
    """Return one rank's shard of a tensor.

    A pending sum is dealt out in unequal terms, some negative, so that only a linear op gets it right.
    """
    if not isinstance(tensor, torch.Tensor):
        return tensor
    for axis, spread in enumerate(layout):
        if spread == PENDING:
            noise = torch.randint(-2, 3, tensor.shape, generator=torch.Generator().manual_seed(axis)).to(tensor)
            if size := magnitude(tensor):  # larger terms would round a small tensor away
                noise *= 2.0 ** (math.frexp(size)[1] - 1)
            tensor = noise if coords[axis] else tensor - (mesh[axis] - 1) * noise
    return (tensor[held_by(tuple(tensor.shape), layout, mesh, coords)] if splits_of(layout) else tensor).clone()


def recombine(
    pieces: Mapping[Coords, torch.Tensor], shape: Shape, layout: Layout, mesh: MeshShape
) -> list[torch.Tensor]:
    """Put the ranks' pieces together, and return one whole tensor for each replica."""
    if not any(layout) and all(piece.shape == shape for piece in pieces.values()):
        return list(pieces.values())
    wholes: dict[Coords, torch.Tensor] = {}
    for coords, piece in pieces.items():
        replica = tuple(coord for coord, spread in zip(coords, layout, strict=True) if spread is None)
        whole = wholes.setdefault(replica, piece.new_zeros(shape))
        index = held_by(shape, layout, mesh, coords)
        if whole[index].shape != piece.shape:
            raise ValueError(f"a piece has shape {tuple(piece.shape)}, not {tuple(whole[index].shape)}")
        whole[index] += piece
    return list(wholes.values())


class _ThreadRank:
    """A rank that a thread simulates. Ranks that differ only on some axes communicate at a barrier."""

    def __init__(self, coords: Coords, mesh: MeshShape, barriers: dict[Any, Any], device: torch.device) -> None:
        self.coords, self.mesh, self.barriers, self.device = coords, mesh, barriers, device

    def exchange(self, axes: tuple[int, ...], brought: Any) -> list[Any]:
        """Exchange `brought` with the ranks that differ only on `axes`, and return what each of them passed."""
        key = (axes, *(coord for axis, coord in enumerate(self.coords) if axis not in axes))
        ranks = math.prod(self.mesh[axis] for axis in axes)
        barrier, table = self.barriers.setdefault(key, (threading.Barrier(ranks, timeout=20), {}))
        table[self.coords] = brought
        barrier.wait()
        found = [table[coords] for coords in sorted(table)]
        barrier.wait()
        return found

    def all_reduce(self, tensor: torch.Tensor, reduction: str, axis: int) -> torch.Tensor:
        stacked = torch.stack(self.exchange((axis,), tensor))
        return stacked.amax(0) if reduction == "max" else stacked.sum(0)

    def rank_group(self, axes: tuple[int, ...]) -> _ThreadGroup:
        return _ThreadGroup(self, axes)

    def collective(self, **args: Any) -> torch.Tensor:
        raise ValueError("a hand-written collective has no rule to check")


class _ThreadGroup:
    def __init__(self, rank: _ThreadRank, axes: tuple[int, ...]) -> None:
        self._rank, self._axes = rank, axes
        self.members: Sequence[Coords] = rank.exchange(axes, rank.coords)
        self.place = self.members.index(rank.coords)

    def send(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], torch.Tensor]:
        arrived = [pieces[self.place] for pieces in self._rank.exchange(self._axes, rows.split(list(sent)))]
        if list(map(len, arrived)) != list(received):
            raise ValueError("other rows arrive than are expected")
        return lambda: torch.cat(arrived)


def _scrambled(piece: Any, variant: int) -> Any:
    """Return the piece with other strides, chosen by `variant`.

    A real shard need not have the traced strides: it may be transposed, have gaps, or be channels last.
    """
    if not isinstance(piece, torch.Tensor) or not piece.ndim or not variant:
        return piece
    dims = list(range(piece.ndim))
    if variant == 1:
        return in_memory_order(torch.stack([piece, piece], -1), [*reversed(dims), piece.ndim])[..., 0]
    return in_memory_order(piece, [0, *dims[2:], *dims[1:2]])


def _called(node: Node, strategies: StrategySet, choice: int, rank: _ThreadRank, args: dict[str, Any]) -> Any:
    call = bind(node, LocalOp(ShardedOp(node, strategies, choice), rank), args)
    return call.function(*call.args, **call.kwargs)


def run_pieces(node: Node, strategies: StrategySet, choice: int, operands: Sequence[Any]) -> dict[Coords, list[Any]]:
    """Run the op on every rank's shards under one choice, and return the results by the rank's coordinates."""
    mesh, barriers = strategies.mesh, dict[Any, Any]()
    device = next((x.device for x in operands if isinstance(x, torch.Tensor)), torch.device("cpu"))

    def run(coords: Coords) -> list[Any]:
        layouts = (by_choice[choice] for by_choice in strategies.operand_layouts)
        pieces = (shard(tensor, layout, mesh, coords) for tensor, layout in zip(operands, layouts, strict=True))
        pieces = (_scrambled(piece, sum(coords)) for piece in pieces)
        if strategies.rule.foreign:
            pieces = (laid_out_as(piece, v.shape, v.stride) for piece, v in zip(pieces, node.operands, strict=True))
        rank, args = _ThreadRank(coords, mesh, barriers, device), map_args(node.args, lambda _: next(pieces))
        if "lse" in args and (forward := node.leader):  # each rank needs the state of its own forward
            shared = {name: args.get(name, arg) for name, arg in forward.args.items()}
            args["lse"] = _called(
                forward, StrategySet(rule_of(forward), strategies.choices, mesh), choice, rank, shared
            )[1]
        results = _called(node, strategies, choice, rank, args)
        return list(results) if node.packed else [results]

    ranks = list(itertools.product(*map(range, mesh)))
    if not (strategies.rule.synced or strategies.group_axes[choice]):
        return dict(zip(ranks, map(run, ranks), strict=True))
    with ThreadPoolExecutor(len(ranks)) as pool:
        return dict(zip(ranks, pool.map(run, ranks), strict=True))


def _steps(rule: Rule) -> list[Part | int]:
    """Return what an axis may do in the check: split a factor, split its inner half, or pass a pending sum.

    Inner halves are tried because a neighbouring reshape may cut a factor so.
    """
    free = {factor: size for factor, size in rule.sizes.items() if size > 1 and factor not in rule.whole}
    inner = [Part(f, 2, size // 2, 1) for f, size in free.items() if size % 4 == 0 and f not in rule.indexed]
    return [*(Part(factor, 1, size) for factor, size in free.items()), *inner, *range(len(rule.linear))]


def check_rule(
    node: Node, rule: Rule, operands: Sequence[Any], expected: Sequence[Any], meshes: Sequence[MeshShape] = MESHES
) -> int:
    """Raise ValueError unless every split that `rule` allows gives `expected`. Return how many were tried.

    Of an expected result on `meta`, such as a random op's, only the shape is checked.
    """
    tried = 0
    dtypes = [value.dtype for value in (*node.operands, *node.values) if value.dtype and is_inexact(value.dtype)]
    tolerance = max((TOLERANCES.get(dtype, 1e-4) for dtype in dtypes), default=0.0)
    for mesh in meshes:
        strategies = StrategySet(rule, enumerate_choices(rule, _steps(rule), mesh), mesh)
        for choice, steps in enumerate(strategies.choices):
            try:
                pieces = run_pieces(node, strategies, choice, operands)
                for at, (value, wanted) in enumerate(zip(node.results, expected, strict=True)):
                    if value and isinstance(wanted, torch.Tensor):
                        results = {coords: returned[at] for coords, returned in pieces.items()}
                        for whole in recombine(results, value.shape, strategies.result_layouts[at][choice], mesh):
                            if not wanted.is_meta:
                                compare(whole, wanted, tolerance)
            except (AssertionError, RuntimeError, ValueError, IndexError) as error:
                raise ValueError(
                    f"The rule `{rule}` of {node.kind} is wrong when a mesh of shape {mesh} splits "
                    f"`{choice_text(steps)}`: {' '.join(str(error).split())}"
                ) from error
            tried += 1
    return tried


def magnitude(tensor: torch.Tensor) -> float:
    """Return the largest finite absolute value in the tensor, against which rounding is measured."""
    return float(tensor.abs().nan_to_num(posinf=0).max()) if is_inexact(tensor.dtype) and tensor.numel() else 0.0


def compare(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    rtol = tolerance * is_inexact(expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol * max(magnitude(expected), 0.1), equal_nan=True)


def sample_node(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Node, list[torch.Tensor], list[Any]]:
    """Call `op` on real arguments, and return a node for that call with its operands and results."""
    source, operands = Node("sample", "input"), []

    def as_value(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            operands.append(arg.detach())
            return source.add_result(arg.shape, arg.dtype, arg.stride())
        return type(arg)(map(as_value, arg)) if type(arg) in (list, tuple) else arg

    named = {name: as_value(arg) for name, arg in ops.name_arguments(op, args, kwargs).items()}
    with torch.no_grad():
        returned = op(*args, **kwargs)
    node = Node("sample", ops.operator_name(op), op, named, packed=isinstance(returned, list | tuple))
    results = list(returned) if node.packed else [returned]
    for result in results:
        if not isinstance(result, torch.Tensor):
            node.results.append(None)
        else:
            node.add_result(result.shape, result.dtype)
    return node, operands, results
