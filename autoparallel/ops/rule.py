"""Sharding rules. A rule names the factors of an op's dimensions, as an einsum does, and involves no mesh."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from autoparallel.ir.nodes import Node, Value, is_inexact

Dims: TypeAlias = tuple[tuple[str, ...], ...]  # per dimension, its factors from the outermost in
# "b (h d) _ ...": a name per dimension, parentheses for a product, _ for one that is never split, ... for the rest.
Pattern: TypeAlias = str | Sequence[str | tuple[str, ...]]
LINEAR = [(0,)]  # `linear` for an op that is linear in its first operand


class MisfitError(ValueError):
    """A rule's patterns do not describe the tensors that they were given."""


@dataclass(frozen=True, eq=False)
class Rule:
    """How an op may be split, in terms of the factors of its operands' and results' dimensions.

    Any factor outside `whole` may be split. A result that lacks a split factor is left as a pending sum.
    """

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    sizes: Mapping[str, int]
    whole: frozenset[str] = frozenset()
    # Groups of operands in which the op is jointly linear: only there may a pending sum pass.
    linear: tuple[tuple[int, ...], ...] = ()
    # Operands added to the result, which must be pending too when a summed factor is split.
    addends: tuple[int, ...] = ()
    # (result, factor) pairs: the result does not depend on the factor, so splitting it leaves replicas.
    copies: frozenset[tuple[int, str]] = frozenset()
    # Factors that `local` combines across ranks by itself, and those whose offset it needs.
    synced: frozenset[str] = frozenset()
    indexed: frozenset[str] = frozenset()
    # Factors over which the op averages, so that a smaller call does not give what a shard of this one gives.
    averaged: frozenset[str] = frozenset()
    rounds: int = 2  # how many times `local` combines the synced factors
    # The ranks that split the factor `sends` pass its elements to each other inside the op, even ranks that hold none.
    # With `homes`, they do so only on the axes that also split that factor: each element goes to the rank that holds
    # its part of `homes`, as a token goes to its expert.
    sends: str = ""
    homes: str = ""
    # Factors that are not worth splitting anywhere in the graph.
    avoid: frozenset[str] = frozenset()
    # `adapt(here, args)` returns the arguments that differ on a shard; the key "op" names another op to call.
    adapt: Callable[..., dict[str, Any]] | None = None
    # `local(here, **args)` replaces the op when a factor in `special` is split, or always if that is None.
    local: Callable[..., Any] | None = None
    special: frozenset[str] | None = None
    flops: float = 0.0
    # The only split allowed, per mesh axis: a factor, "+" for a pending sum, or None.
    fixed: tuple[str | None, ...] | None = None
    # Where "+" puts the pending sum of an op that only changes what a tensor means: "operand", "result" or both.
    pending_side: tuple[str, ...] = ()
    fallback: bool = False  # the op runs on whole tensors because it has no rule
    foreign: bool = False  # its kernel is unknown, and may rely on the strides that it was traced with
    # A compiler must call the op as it is, so that it sees real strides and addresses, and runs the chosen kernel.
    opaque: bool = False
    # `shapes(here, *args)` returns tensors like the results, for an op that cannot run on tensors that hold no data.
    shapes: Callable[..., Any] | None = None
    # Whether the op can run on such tensors when it is called with `is_blank=True`. An op that sends, and has no
    # `shapes`, must be able to.
    takes_blanks: bool = False
    draws: bool = False  # whether it draws random numbers, though its op does not say so

    def __str__(self) -> str:
        def tensor(dims: Dims) -> str:
            named = [["_" if label in self.whole else label for label in dim] or ["1"] for dim in dims]
            return " ".join(dim[0] if len(dim) == 1 else f"({' '.join(dim)})" for dim in named)

        return f"{', '.join(map(tensor, self.operands))} -> {', '.join(map(tensor, self.results))}".strip()


def letters(ndim: int) -> list[str]:
    return [f"d{dim}" for dim in range(ndim)]


def _parse(pattern: Pattern, ndim: int) -> list[tuple[str, ...]]:
    """Return the factors of each dimension of a pattern.

    Dimensions under `...` are numbered from the right, so that they line up as in broadcasting.
    """
    if isinstance(pattern, str):
        pattern = [tuple(token.strip("()").split()) for token in re.findall(r"\([^)]*\)|\S+", pattern)]
    dims = [(dim,) if isinstance(dim, str) else tuple(dim) for dim in pattern]
    if ("...",) in dims:
        at = dims.index(("...",))
        dims[at : at + 1] = [(f"e{position}",) for position in reversed(range(ndim - len(dims) + 1))]
    if len(dims) != ndim:
        raise MisfitError(f"the pattern {pattern} does not describe a tensor of {ndim} dimensions")
    return dims


def _infer_sizes(tensors: Sequence[tuple[Value, list[tuple[str, ...]]]], sizes: dict[str, int]) -> None:
    for value, dims in tensors:
        for size, dim in zip(value.shape, dims, strict=True):
            if len(dim) == 1 and sizes.get(dim[0], 1) == 1:
                sizes[dim[0]] = size
    for _ in range(2):
        for value, dims in tensors:
            for size, dim in zip(value.shape, dims, strict=True):
                unknown = [label for label in dim if label not in sizes]
                if len(unknown) == 1:
                    sizes[unknown[0]] = size // max(1, math.prod(sizes.get(label, 1) for label in dim))


def make(
    node: Node,
    operands: Sequence[Pattern] | Mapping[str, Pattern],
    results: Sequence[Pattern],
    *,
    sizes: Mapping[str, int] | None = None,
    whole: Iterable[str] = (),
    linear: Iterable[Iterable[int | str]] = (),
    addends: Iterable[int | str] = (),
    copies: Iterable[tuple[int, str]] = (),
    synced: Iterable[str] = (),
    indexed: Iterable[str] = (),
    avoid: Iterable[str] = (),
    special: Iterable[str] | None = None,
    always_local: bool = False,
    **fields: Any,
) -> Rule:
    """Return the rule that fits these patterns to a node.

    Operands are given by position or by argument name. Dimensions of size 1 broadcast.
    """
    if isinstance(operands, Mapping):
        operands = [operands[name] for name in node.operand_names if name in operands]
    if len(operands) != len(node.operands) or len(results) != len(node.results):
        raise MisfitError(f"{node.kind} has {len(node.operands)} tensor operands and {len(node.results)} results")
    pairs = [*zip(node.operands, operands, strict=True), *zip(node.results, results, strict=True)]
    tensors, anonymous = [], set[str]()
    for position, (value, pattern) in enumerate(pairs):
        if value is not None:
            dims = _parse(pattern, value.ndim)
            dims = [(f"_{position}.{at}",) if dim == ("_",) else dim for at, dim in enumerate(dims)]
            anonymous.update(label for dim in dims for label in dim if label.startswith("_"))
            tensors.append((value, dims))
    known = dict(sizes or {})
    _infer_sizes(tensors, known)
    fitted = [_fit(node, value, dims, known) for value, dims in tensors]
    supply = iter(fitted[len(operands) :])

    def positions(group: Iterable[int | str]) -> tuple[int, ...]:
        wanted = set(group)
        return tuple(at for at, name in enumerate(node.operand_names) if at in wanted or name in wanted)

    synced, indexed = frozenset(synced), frozenset(indexed)
    return Rule(
        tuple(fitted[: len(operands)]),
        tuple(() if value is None else next(supply) for value in node.results),
        known,
        whole=frozenset(whole) | anonymous,
        linear=tuple(group for group in map(positions, linear) if _passes_sums(node, group)),
        addends=positions(addends),
        copies=frozenset(copies),
        synced=synced,
        indexed=indexed,
        avoid=frozenset(avoid),
        special=None if always_local else (synced | indexed or None) if special is None else frozenset(special),
        **fields,
    )


def _fit(node: Node, value: Value, dims: list[tuple[str, ...]], sizes: Mapping[str, int]) -> Dims:
    fitted = []
    for size, dim in zip(value.shape, dims, strict=True):
        expected = math.prod(sizes.get(label, -1) for label in dim)
        if size not in (expected, 1):
            raise MisfitError(f"{node.kind}: a dimension of size {size} in {value} does not match {' '.join(dim)}")
        fitted.append(dim if size == expected else ())
    return tuple(fitted)


def _passes_sums(node: Node, group: tuple[int, ...]) -> bool:
    """Return whether a pending sum may pass through a group of operands.

    Rounding is not linear, so a sum does not pass into an integer or a narrower float.
    """
    sources = [node.operands[at].dtype or torch.int64 for at in group]
    targets = [value.dtype or torch.int64 for value in node.values]
    inexact = all(is_inexact(dtype) and dtype.itemsize > 1 for dtype in sources + targets)  # no sum is kept in float8
    widening = (torch.promote_types(source, target) == target for source in sources for target in targets)
    return bool(group) and inexact and all(widening)


def from_notation(node: Node, notation: str, **options: Any) -> Rule:
    operands, results = notation.split("->")
    return make(node, operands.split(",") if node.operands else [], results.split(","), **options)


def resize(argument: str, op: Any = None) -> Callable[..., dict[str, Any]]:
    """Return an `adapt` function for ops that take the shape of their result as an argument."""

    def adapt(here: Any, args: Mapping[str, Any]) -> dict[str, Any]:
        return {argument: list(here.result_shapes[0])} | ({"op": op} if op else {})

    return adapt
