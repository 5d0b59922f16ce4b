"""Describe a mask on a list of tokens as blocks, each of which is one sequence for an attention kernel.

The mask is read on the host, once in each step, in time that is linear in the count of tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoparallel.ops.attention.formula import Comparison, Flag, Mask, terms_of

ALL = -1
_MOST_RECTANGLES = 8  # a row that would need more kernel calls than this gets one call with a bias


class Block(NamedTuple):
    """Some queries and the keys that they see. Every query is in one block, and gives zeros if that has no keys.

    Where `queries` and `keys` are the same tokens, a query may see only `left` keys before it and `right` after it.
    """

    queries: range
    keys: range
    left: int = ALL
    right: int = ALL
    bias: Tensor | None = None  # says which key each query sees, where nothing simpler does

    def moved(self, queries: int, keys: int) -> Block:
        """Return the block in lists that have this many more queries and keys before it."""
        down, across = self.queries, self.keys
        return self._replace(
            queries=range(down.start + queries, down.stop + queries),
            keys=range(across.start + keys, across.stop + keys),
        )

    @property
    def scores(self) -> float:
        """Roughly how many scores a kernel computes for the block."""
        sides = (len(self.keys) / 2 if side == ALL else side for side in (self.left, self.right))
        return len(self.queries) * min(sum(sides), len(self.keys))


def blocks_by_row(mask: Mask, queries: np.ndarray, keys: np.ndarray, is_self: bool) -> list[list[Block]]:
    """Return each row's blocks, counted in the row's listed tokens.

    `queries` and `keys` are booleans of the shape (rows, length) that say which tokens are listed. With `is_self` they
    are one list. The mask's vectors must be on the CPU.
    """
    terms = [_on_host(mask, term) for term in terms_of(mask.formula)]
    found = []
    for row, (down, across) in enumerate(zip(map(np.flatnonzero, queries), map(np.flatnonzero, keys), strict=True)):
        seen = _seen_keys(terms, row, down, across) if len(down) else None
        blocks = None if seen is None else _regular(*seen, is_self)
        found.append(blocks or [_biased(mask, row, down, across)] if len(down) else [])
    return found


def joined(rows: Sequence[Sequence[Block]], queries: Sequence[int], keys: Sequence[int]) -> list[Block]:
    """Return the blocks of rows that lie end to end, given how many queries and keys each has."""
    starts = zip(np.cumsum([0, *queries]).tolist(), np.cumsum([0, *keys]).tolist(), strict=True)
    return [block.moved(*start) for row, start in zip(rows, starts, strict=False) for block in row]


class _Term(NamedTuple):
    """A flag or a comparison, with arrays of the shape (rows or 1, length or 1). A flag has only one side."""

    relation: str
    of_keys: np.ndarray | None
    of_queries: np.ndarray | None


def _on_host(mask: Mask, term: object) -> _Term | None:
    """Return a term of the mask's formula, or None if it is a disjunction or differs between the heads."""
    if not isinstance(term, Flag | Comparison):
        return None
    sides = mask.sides(term) if isinstance(term, Comparison) else (mask.flags(term),)
    if any(side.shape[1] > 1 for side in sides):
        return None
    arrays = [side.flatten(1).numpy() for side in sides]
    if isinstance(term, Comparison):
        return _Term(term.relation, *arrays)
    return _Term("", arrays[0], None) if sides[0].shape[3] > 1 else _Term("", None, arrays[0])


def _at(array: np.ndarray, row: int, positions: np.ndarray) -> np.ndarray:
    return array[row % len(array), positions % array.shape[1]]


def _seen_keys(
    terms: Sequence[_Term | None], row: int, queries: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the first listed key that each query sees and the one after its last, or None if it sees no one run."""
    first, stop = np.zeros(len(queries), int), np.full(len(queries), len(keys))
    comparisons = []
    for term in terms:
        if term is None:
            return None
        if term.of_keys is not None and term.of_queries is not None:
            values = _at(term.of_keys, row, keys)
            runs = np.cumsum(np.diff(values, prepend=values[:1]) < 0)
            comparisons.append((term.relation, values, runs, _at(term.of_queries, row, queries)))
        elif term.of_queries is not None:
            stop = stop * _at(term.of_queries, row, queries)
        elif term.of_keys is not None:
            shown = np.flatnonzero(_at(term.of_keys, row, keys))
            start = shown[0] if len(shown) else 0
            if len(shown) and shown[-1] - start >= len(shown):
                return None
            first, stop = np.maximum(first, start), np.minimum(stop, start + len(shown))
    # A comparison cuts a range in two if the keys' values rise within it, as positions do within a document.
    for relation, values, runs, bounds in sorted(comparisons, key=lambda each: each[2].sum()) if len(keys) else ():
        own = runs[np.minimum(first, len(keys) - 1)]
        if ((own != runs[stop - 1]) & (first < stop)).any():
            return None
        low, high = values.min() - 1, values.max() + 1
        sought, side = own * (high - low + 1) + bounds.clip(low, high), "right" if relation in ("le", "gt") else "left"
        edge = np.searchsorted(runs * (high - low + 1) + values, sought, side)  # type: ignore[call-overload]
        first, stop = (first, np.minimum(stop, edge)) if relation in ("le", "lt") else (np.maximum(first, edge), stop)
    return first * (first < stop), stop * (first < stop)


def _regular(first: np.ndarray, stop: np.ndarray, is_self: bool) -> list[Block] | None:
    """Return the blocks in which each query sees the keys from `first` to `stop`, or None if they need a bias."""
    own = np.arange(len(first))
    sees_itself = (first <= own) & (own < stop) & is_self
    apart = (first[1:] == own[1:]) & (stop[:-1] <= own[1:])
    differs = (first[1:] != first[:-1]) | (stop[1:] != stop[:-1])
    starts = (sees_itself[1:] != sees_itself[:-1]) | np.where(sees_itself[1:], apart, differs)
    blocks, rectangles = [], 0
    for run in _runs(starts):
        cut = slice(run.start, run.stop)
        if not sees_itself[run.start]:
            blocks.append(Block(run, range(first[run.start], stop[run.start])))
            rectangles += 1
            continue
        left, right = int((own[cut] - first[cut]).max()), int((stop[cut] - 1 - own[cut]).max())
        band = np.maximum(own[cut] - left, run.start), np.minimum(own[cut] + right + 1, run.stop)
        if (first[cut] != band[0]).any() or (stop[cut] != band[1]).any():
            return None
        left, right = (side if side < len(run) - 1 else ALL for side in (left, right))
        blocks.append(Block(run, run, left, right))
    return blocks if rectangles <= _MOST_RECTANGLES else None


def _runs(starts: np.ndarray) -> Iterator[range]:
    """Yield the runs of a list, given for each item but the first whether it starts one."""
    edges = [0, *(np.flatnonzero(starts) + 1).tolist(), len(starts) + 1]
    return map(range, edges, edges[1:])


def _biased(mask: Mask, row: int, queries: np.ndarray, keys: np.ndarray) -> Block:
    if not len(keys):
        return Block(range(len(queries)), range(0))
    seen = mask.evaluate(slice(row, row + 1), slice(queries[-1] + 1), slice(keys[-1] + 1))
    seen = seen.expand(1, -1, queries[-1] + 1, keys[-1] + 1)[:, :, torch.from_numpy(queries)]
    return Block(range(len(queries)), range(len(keys)), bias=seen[..., torch.from_numpy(keys)])
