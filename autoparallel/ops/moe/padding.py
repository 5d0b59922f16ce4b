"""Follow padding through routed experts, which treat each token independently."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.moe.program import KEYS, PLAIN
from autoparallel.ops.moe.rules import half_of
from autoparallel.ops.padding.by_rule import Added, Call
from autoparallel.ops.padding.facts import Facts
from autoparallel.ops.ranges import ANYTHING, FINITE, ZERO, Range, joined, result_ranges
from autoparallel.ops.rule import Rule


def follow_padding(node: Node, rule: Rule, operands: Sequence[Facts], premises: object, is_rows: bool) -> list[Facts]:
    return _Experts(node, rule, operands).results()


class _Experts(Call):
    """Follows padding through the experts' forward or backward.

    The range of the state that forward saves says whether everything that backward reads is finite.
    """

    def transfer(self, given: Sequence[Range], added: Added) -> list[Range]:
        half, backward = half_of(self.node), self.node.backward
        known: dict[Value, Range] = defaultdict(lambda: given[-1] if backward else FINITE)
        known.update(zip([*half.tokens, *half.stacks, *half.shared], given[1:], strict=False))
        for line in half.lines:
            read = [known[value] for value in line.reads]
            if line.role == PLAIN:
                found = result_ranges(line.as_node(), read)
            elif line.role == KEYS or not joined(read).is_finite:
                found = [FINITE if line.role == KEYS else ANYTHING]
            else:  # a product, a lookup or a sum
                found = [ZERO if any(each.equals(0) for each in read) else FINITE]
            known.update(zip(line.writes, found, strict=True))
        results = [known[value] for value in (*half.rows, *half.sums)]
        results = [(ZERO if each.equals(0) else FINITE) if each.is_finite else ANYTHING for each in results]
        is_finite = all(known[value].is_finite for value in self.node["program"].kept)
        return results if backward else [*results, FINITE if is_finite else ANYTHING]
