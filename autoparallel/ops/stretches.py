"""Follow one dimension of an input through an op, by its rule."""

from __future__ import annotations

import math
from typing import NamedTuple

from autoparallel.ir.nodes import Value
from autoparallel.ops.rule import Rule


class Stretch(NamedTuple):
    """Dimension `dim`, seen as (outer, size, rest), has a dimension of an input as its `size`."""

    dim: int
    outer: int
    size: int


def _factor_of(rule: Rule, operand: int, rows: Stretch) -> tuple[str | None, int]:
    """The factor in which a stretch starts, and its `outer` within that."""
    outer = rows.outer
    for name in rule.operands[operand][rows.dim]:
        if outer < rule.sizes[name]:
            return name, outer
        outer //= max(rule.sizes[name], 1)
    return None, outer


def moved(rule: Rule, operand: int, rows: Stretch, result: Value) -> Stretch | None:
    """Where the rule says that a stretch of an operand lies in a result."""
    factor, outer = _factor_of(rule, operand, rows)
    for dim, factors in enumerate(rule.results[result.index]):
        if factor in factors:
            before = math.prod(rule.sizes[name] for name in factors[: factors.index(factor)])
            return Stretch(dim, before * outer, rows.size)
    return None


def through(rule: Rule, operand: int, rows: Stretch, result: Value) -> Stretch | None:
    """The rule cannot say where a dimension goes that it never splits. One of the same size and place is taken."""
    factor, _ = _factor_of(rule, operand, rows)
    unknown = factor is None or factor in rule.whole
    stays = unknown and rows.outer == 1 and result.shape[rows.dim : rows.dim + 1] == (rows.size,)
    return moved(rule, operand, rows, result) or (rows if stays else None)
