"""Follow one dimension of an input through an op, by its rule."""

from __future__ import annotations

import math
from typing import NamedTuple

from autoparallel.ir.nodes import Value
from autoparallel.ops.rule import Rule


class Stretch(NamedTuple):
    """The place of an input's dimension in a tensor: the `size` of dimension `dim` viewed as (outer, size, rest)."""

    dim: int
    outer: int
    size: int


def _factor_of(rule: Rule, operand: int, rows: Stretch) -> tuple[str | None, int]:
    """Return the factor in which a stretch starts, and the stretch's `outer` within that factor."""
    outer = rows.outer
    for name in rule.operands[operand][rows.dim]:
        if outer < rule.sizes[name]:
            return name, outer
        outer //= max(rule.sizes[name], 1)
    return None, outer


def moved(rule: Rule, operand: int, rows: Stretch, result: Value) -> Stretch | None:
    """Return where a stretch of an operand lies in a result according to the rule, or None."""
    factor, outer = _factor_of(rule, operand, rows)
    for dim, factors in enumerate(rule.results[result.index]):
        if factor in factors:
            before = math.prod(rule.sizes[name] for name in factors[: factors.index(factor)])
            return Stretch(dim, before * outer, rows.size)
    return None


def through(rule: Rule, operand: int, rows: Stretch, result: Value) -> Stretch | None:
    """Return where a stretch of an operand lies in a result, guessing where the rule cannot say.

    A rule does not follow a dimension that it never splits. The result's dimension with the same size and position is
    then taken.
    """
    factor, _ = _factor_of(rule, operand, rows)
    unknown = factor is None or factor in rule.whole
    stays = unknown and rows.outer == 1 and result.shape[rows.dim : rows.dim + 1] == (rows.size,)
    return moved(rule, operand, rows, result) or (rows if stays else None)
