"""Follow padding through attention, which ignores the added keys if a mask hides them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from autoparallel.ir.kinds import ATTENTION_BACKWARD
from autoparallel.ir.nodes import Node
from autoparallel.ops.padding.by_rule import Added, Call
from autoparallel.ops.padding.facts import Facts, unproved
from autoparallel.ops.padding.scores import Premise, is_usable
from autoparallel.ops.ranges import ANYTHING, FINITE, ZERO, Range, joined
from autoparallel.ops.rule import Rule


def follow_padding(
    node: Node, rule: Rule, operands: Sequence[Facts], premises: list[Premise], is_rows: bool
) -> list[Facts]:
    return _Attention(node, rule, operands, premises).results(() if is_rows else ("s", "t"))


class _Attention(Call):
    """Follows padding through attention or its backward. `s` is the factor of the queries, and `t` that of the keys."""

    complaint = "may attend to the added positions"

    def __init__(self, node: Node, rule: Rule, operands: Sequence[Facts], premises: list[Premise]) -> None:
        super().__init__(node, rule, operands)
        self._premises = premises
        self._queries, self._keys = (next((x for x in self.axes if x.slot.factor == name), None) for name in "st")
        is_whole = all(x.size == self.rule.sizes[x.slot.factor] for x in self.axes if x.slot.factor in ("s", "t"))
        if not is_whole or any(facts.tail for facts in operands):
            raise unproved(node, "mixes the padded dimension with another")

    def _hides(self, added: Added) -> bool:
        """Return whether a real query is sure not to see an added key."""
        node, queries, keys = self.node, self._queries, self._keys
        if not (keys and added[keys]) or (queries and added[queries]):
            return False
        if node["is_causal"] and queries and queries.size <= keys.size:
            return True
        if node["mask"] is None:
            return False
        mask = self.named("mask", added)
        if node["mask"].dtype == torch.bool:
            return mask.equals(0)
        if mask.hides and mask.high > -math.inf and not node.backward:
            self._premises.append((node["mask"], -1))
        return mask.hides

    def adds_nothing(self, at: int, added: Added) -> bool:
        if self.node.kind == ATTENTION_BACKWARD:
            return super().adds_nothing(at, added)
        return self._hides(added) and self.transfer(self.given(added), added)[at].is_finite

    def transfer(self, given: Sequence[Range], added: Added) -> list[Range]:
        """Return the results' ranges. A query that sees no key gives zeros, so a mask may hold minus infinity."""
        node, named = self.node, dict(zip(self.node.operand_names, given, strict=True))
        is_finite = is_usable(named.pop("mask", ZERO)) and joined(named.values()).is_finite
        vanishes = node.kind == ATTENTION_BACKWARD and (named["grad"].equals(0) or self._hides(added))
        return [(ZERO if vanishes else FINITE) if is_finite else ANYTHING] * len(node.values)
