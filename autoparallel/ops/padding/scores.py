"""Follow padding through softmax and maxima, which ignore the added entries if a mask hides them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.padding.along import line_of, merged
from autoparallel.ops.padding.by_rule import Added, Call
from autoparallel.ops.padding.facts import Facts, unproved
from autoparallel.ops.ranges import ANYTHING, BOOLEAN, FINITE, ZERO, Range
from autoparallel.ops.rule import Rule

SOFTMAXES = aten_names("_softmax _safe_softmax")
MAXIMA, MINIMA = aten_names("amax max argmax any"), aten_names("amin min argmin all")
# A premise names scores, and the dimension along which each of their rows must have a score that no mask hides. Under a
# mask that adds a finite number, a row of hidden scores spreads its weight over all keys, the added ones included.
Premise = tuple[Value, int]


def is_usable(scores: Range) -> bool:
    return not scores.nan and scores.high < math.inf


def softmax(node: Node, scores: Facts, premises: list[Premise]) -> Facts:
    line = line_of(node, node["self"], scores, node["dim"] % node.result.ndim)
    first, *others = line.real
    if not line.added[first].hides:
        raise unproved(node, "normalises over it")
    if line.added[first].high > -math.inf or any(line.real[corner].low == -math.inf for corner in others):
        premises.append((node["self"], line.dim))
    real = {corner: BOOLEAN if is_usable(each) else ANYTHING for corner, each in merged(line.real, line.added).items()}
    return line._replace(real=real, added=real | {first: ZERO}).facts(node.result)


def softmax_backward(node: Node, operands: Sequence[Facts]) -> Facts:
    dim = node["dim"] % node.result.ndim
    gradient, output = (line_of(node, value, facts, dim) for value, facts in zip(node.operands, operands, strict=True))
    first, rows = next(iter(output.real)), merged(gradient.real, gradient.added)
    is_alike = gradient.others == output.others and (gradient.tail == output.tail or operands[0].uniform)
    if not (is_alike and output.added[first].equals(0) and gradient.added[first].is_finite):
        raise unproved(node, "normalises over it")
    weights = merged(rows, output.real, output.added)
    real = {at: (ZERO if row.equals(0) else FINITE) if weights[at].is_finite else ANYTHING for at, row in rows.items()}
    return output._replace(real=real, added=real | {first: ZERO}).facts(node.result)


class Extreme(Call):
    """Follows padding through a maximum or minimum, which added entries do not change if they cannot beat real ones."""

    complaint = "may pick an added entry"

    def __init__(self, node: Node, rule: Rule, operands: Sequence[Facts], premises: list[Premise]) -> None:
        super().__init__(node, rule, operands)
        self._premises = premises

    def combined(self, terms: Range) -> Range:
        return terms._replace(bias=(0.0, 0.0)) if self._premises else terms  # by the premise, one is not hidden

    def adds_nothing(self, at: int, added: Added) -> bool:
        node, kept = self.node, {factor for dim in self.rule.results[0] for factor in dim}
        (own,), (real,) = (
            self.given(added),
            self.given({x: flag and x.slot.factor in kept for x, flag in added.items()}),
        )
        if own.nan or real.nan:
            return False
        if node.kind in ("aten::any", "aten::all"):
            return own.equals(0) if node.kind == "aten::any" else not own.low <= 0 <= own.high
        if own.high <= real.low if node.kind in MAXIMA else own.low >= real.high:
            return True
        if node.kind in MAXIMA and own.hides and type(node.args.get("dim")) is int:
            self._premises.append((node["self"], node["dim"]))
            return True
        return False
