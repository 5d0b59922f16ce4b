"""Classify each square of a grid over a mask, from the least and greatest values of the mask's vectors."""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor

from autoparallel.ops.attention.formula import Comparison, Flag, Formula, Mask

# Bit flags for what is known of a square: it shows every key, it shows none, or it is as in a causal mask. Each holds
# for a union of squares if it holds for all of them.
SEEN, HIDDEN, AS_CAUSAL = 1, 2, 4
EVERYTHING = SEEN | HIDDEN | AS_CAUSAL


def survey(mask: Mask, side: int) -> Tensor:
    """Return the flags of each square of `side` queries by `side` keys.

    The result has the shape (batch rows or 1, squares down, squares across).
    """
    surveyor = _Surveyor(mask, side)
    seen, hidden = (known.all(1) for known in surveyor.visit(mask.formula))
    squares = seen[..., :-1] * SEEN + hidden[..., :-1] * HIDDEN
    if mask.queries == mask.keys:
        diagonal = torch.diag_embed(seen[..., -1] & hidden[..., -1])
        squares += (seen[..., :-1].tril(-1) | hidden[..., :-1].triu(1) | diagonal) * AS_CAUSAL
    return squares.to(torch.uint8)


class _Surveyor:
    """Finds the squares in which a formula is surely true, and those in which it is surely false.

    One extra column describes the squares on the diagonal: whether the formula is true in their lower triangle, and
    whether it is false in the rest.
    """

    def __init__(self, mask: Mask, side: int) -> None:
        self._mask, self._side = mask, side
        self._grid = -(-mask.queries // side), -(-mask.keys // side)

    def visit(self, formula: Formula) -> tuple[Tensor, Tensor]:
        if isinstance(formula, Flag):
            flags = self._mask.flags(formula)
            by_square = self._by_square(flags)
            seen, hidden = by_square.all(-1), ~by_square.any(-1)
            dim = 2 if flags.shape[3] > 1 else 3
            return self._with_diagonal(seen.unsqueeze(dim)), self._with_diagonal(hidden.unsqueeze(dim))
        if isinstance(formula, Comparison):
            return self._compare(formula)
        true, false = zip(*map(self.visit, formula.terms), strict=True)
        joins = (operator.and_, operator.or_) if formula.is_all else (operator.or_, operator.and_)
        return functools.reduce(joins[0], true), functools.reduce(joins[1], false)

    def _by_square(self, vector: Tensor) -> Tensor:
        """Reshape a vector to (batch, heads, squares, side), repeating its last element to fill the last square."""
        vector = vector.flatten(2)
        if missing := -vector.shape[2] % self._side:
            vector = torch.cat([vector, vector[..., -1:].expand(-1, -1, missing)], 2)
        return vector.unflatten(2, (-1, self._side))

    def _with_diagonal(self, known: Tensor, triangles: Tensor | None = None) -> Tensor:
        known = known.expand(-1, -1, *self._grid)
        diagonal = known.diagonal(0, 2, 3) if self._grid[0] == self._grid[1] else known[..., 0]
        return torch.cat([known, (diagonal if triangles is None else diagonal | triangles).unsqueeze(3)], 3)

    def _compare(self, comparison: Comparison) -> tuple[Tensor, Tensor]:
        holds = getattr(operator, comparison.relation)
        keys, queries = map(self._by_square, self._mask.sides(comparison))
        least_key, greatest_key = (x.unsqueeze(2) for x in keys.aminmax(dim=3))
        least_query, greatest_query = (x.unsqueeze(3) for x in queries.aminmax(dim=3))
        at_one_end, at_the_other = holds(greatest_key, least_query), holds(least_key, greatest_query)
        lower = upper = None
        if comparison.relation in ("le", "lt") and self._mask.queries == self._mask.keys:
            rising = (keys[..., 1:] >= keys[..., :-1]).all(3)
            is_filler = torch.arange(keys.shape[2] * self._side, device=keys.device) >= self._mask.keys
            next_is_hidden = ~holds(keys[..., 1:], queries[..., :-1]) | is_filler.view(-1, self._side)[:, 1:]
            lower, upper = rising & holds(keys, queries).all(3), rising & next_is_hidden.all(3)
        true, false = at_one_end & at_the_other, ~(at_one_end | at_the_other)
        return self._with_diagonal(true, lower), self._with_diagonal(false, upper)
