"""Prove that a mask which depends on no input is causal, in time that grows only with its number of rows.

The ops that build a mask show at which few columns each row can change. The mask is then evaluated only there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from autoparallel.ir.evaluate import Evaluator, TooLargeError, call, is_elementwise, shrunk
from autoparallel.ir.nodes import Node, Value, dag_of, map_args
from autoparallel.ir.rewrite import UNWRITTEN
from compat import ops

_COMPARISONS = frozenset(f"aten::{name}" for name in ("lt", "le", "gt", "ge", "eq", "ne"))
_TRIANGLES = ("aten::tril", "aten::triu")
_FEW_CHANGES = 8
_LARGEST_POSITION = 1 << 40  # small enough that no sum of positions overflows
# A mask of unknown structure is evaluated at every column, in bands, if it has no more elements than this.
_MAX_EVALUATED, _BAND_NUMEL = 1 << 28, 1 << 23


def _is_followed(value: Value) -> bool:
    """Return whether each element of a matrix follows from its operands' elements at the same row and column."""
    node = value.node
    if value.ndim < 2 or min(value.shape[-2:]) == 1:
        return False
    return node.kind in ("aten::expand", "aten::unsqueeze", *_TRIANGLES) or is_elementwise(node)


class MaskProver:
    def __init__(self, nodes: Sequence[Node], constants: Mapping[str, Tensor]) -> None:
        steady: dict[Node, None] = {}
        for node in nodes:
            if all(value.node in steady for value in node.operands) and _is_steady(node):
                steady[node] = None
        self._steady, self._evaluate = dag_of(list(steady)), Evaluator(constants)  # what depends on no input
        self._verdicts: dict[tuple[Value, int, int], str | None] = {}
        self.evaluated: set[str] = set()

    def classify(self, mask: Value, queries: int, keys: int) -> str | None:
        """Return "causal" for a causal mask, "open" for one that hides nothing, or None if neither is proved."""
        key = mask, queries, keys
        if key not in self._verdicts:
            self._verdicts[key] = None
            if self._consult(mask):
                with contextlib.suppress(TooLargeError):
                    self._verdicts[key] = self._classify(*key)
        return self._verdicts[key]

    def uniform(self, value: Value) -> Any:
        """Return the one number that all elements of the value hold in every call, or None."""
        known = None if _is_followed(value) else self._known(value)
        return known.item() if known is not None and known.numel() == 1 else None

    def first_position(self, vector: Value, dim: int) -> int | None:
        """Return the vector's first element if it always counts up by one from there along `dim` alone, or None."""
        known = self._known(vector)
        if known is None or not known.numel() == known.shape[dim] > 1 or known.long().abs().max() > _LARGEST_POSITION:
            return None
        return int(known.flatten()[0]) if (known.long().flatten().diff() == 1).all() else None

    def _known(self, value: Value) -> Tensor | None:
        with contextlib.suppress(TooLargeError):
            return shrunk(self._evaluate(value)) if self._consult(value) else None
        return None

    def _consult(self, value: Value) -> bool:
        """Return whether the value depends on no input. If so, record the constants behind it as evaluated."""
        if value.node not in self._steady:
            return False
        behind = {value.node, *nx.ancestors(self._steady, value.node)}
        self.evaluated.update(str(node.key) for node in behind if node.kind == "constant")
        return True

    def _classify(self, mask: Value, queries: int, keys: int) -> str | None:
        causal, is_open = queries == keys, True
        for rows, columns in self._probes(mask, queries, keys):
            seen = self._at(mask, rows, columns)
            if seen.dtype != torch.bool:
                if not ((seen == 0) | (seen <= torch.finfo(seen.dtype).min)).all():
                    return None
                seen = seen == 0
            is_open = is_open and bool(seen.all())
            causal = causal and bool((seen == (columns <= rows)).all())
            if not causal and not is_open:
                return None
        return "open" if is_open else "causal"

    def _probes(self, mask: Value, queries: int, keys: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows and columns to check: a column from every run in which both masks stay constant.

        The two masks are the given one and a causal one.
        """
        rows = torch.arange(queries)[:, None]
        changes = self._changes(mask, rows)
        for columns in (rows * 0, rows + 1, *(changes or ())):
            yield rows, columns.clamp(0, keys - 1)
        if changes is None:
            if queries * keys > _MAX_EVALUATED:
                raise TooLargeError
            for band in rows.split(max(1, _BAND_NUMEL // keys)):
                yield band, torch.arange(keys)[None]

    def _at(self, value: Value, rows: Tensor, columns: Tensor) -> Tensor:
        node = value.node
        if not _is_followed(value):
            if not value.ndim:
                return self._evaluate(value)
            matrix, first = self._matrix(value), rows.new_zeros(1, 1)
            return matrix[..., rows if matrix.shape[-2] > 1 else first, columns if matrix.shape[-1] > 1 else first]
        args = map_args(node.args, lambda operand: self._at(operand, rows, columns))
        if node.kind == "aten::expand":
            return args["self"][(None,) * (value.ndim - args["self"].ndim)]
        if node.kind in _TRIANGLES:
            compare = torch.le if node.kind == "aten::tril" else torch.ge
            return torch.where(compare(columns, rows + node["diagonal"]), args["self"], args["self"].new_zeros(()))
        return call(node, args)

    def _matrix(self, value: Value) -> Tensor:
        return torch.atleast_2d(shrunk(self._evaluate(value)))

    def _changes(self, value: Value, rows: Tensor) -> list[Tensor] | None:
        """Return, for each row, the columns at which it may differ from the column before, or None if they are many."""
        node = value.node
        if not _is_followed(value):
            matrix = self._matrix(value)
            found = (matrix[..., 1:] != matrix[..., :-1]).flatten(end_dim=-2).any(0).nonzero() + 1
            return list(found[:, :, None]) if len(found) <= _FEW_CHANGES else None
        inherited = [self._changes(operand, rows) for operand in node.operands]
        if any(changes is None for changes in inherited):
            return self._crossings(node) if node.kind in _COMPARISONS else None
        own = [rows + node["diagonal"] + (node.kind == "aten::tril")] if node.kind in _TRIANGLES else []
        return [*own, *(columns for changes in inherited for columns in changes or ())]

    def _crossings(self, comparison: Node) -> list[Tensor] | None:
        """Return the columns in each row at which the difference of a comparison's sides reaches zero and leaves it.

        Return None unless that difference is monotonic along the rows.
        """
        difference = self._added(comparison, -1)
        if difference is None:
            return None
        for by_row, by_column in (difference, (-difference[0], -difference[1])):
            if (by_column.diff() >= 0).all():
                return [torch.searchsorted(by_column[0], -by_row, side=side) for side in ("left", "right")]
        return None

    def _added(self, node: Node, sign: int) -> tuple[Tensor, Tensor] | None:
        left, right = self._as_sum(node["self"]), self._as_sum(node["other"])
        return left and right and (left[0] + sign * right[0], left[1] + sign * right[1])

    def _as_sum(self, term: Any) -> tuple[Tensor, Tensor] | None:
        """Return a matrix of integers as a column and a row that add up to it, or None if that is not proved."""
        zero = torch.zeros(1, 1, dtype=torch.int64)
        if not isinstance(term, Value):
            return (zero + term, zero) if type(term) is int and abs(term) < _LARGEST_POSITION else None
        node = term.node
        if term.dtype != torch.int64:
            return None
        if not _is_followed(term):
            matrix = self._matrix(term)
            if matrix.numel() != max(matrix.shape[-2:]) or matrix.abs().max() > _LARGEST_POSITION:
                return None
            matrix = matrix.reshape(matrix.shape[-2:])
            return (matrix, zero) if matrix.shape[1] == 1 else (zero, matrix)
        if node.kind in ("aten::add", "aten::sub") and node.args.get("alpha", 1) == 1:
            return self._added(node, 1 if node.kind == "aten::add" else -1)
        return self._as_sum(node["self"]) if node.is_view else None


def _is_steady(node: Node) -> bool:
    """Return whether the node's results follow from its operands alone."""
    if node.kind == "constant":
        return True
    unsteady = node.kind in UNWRITTEN or ops.has_tag(node.op, "nondeterministic_seeded")
    return node.kind.startswith("aten::") and not (unsteady or node.scalars)
