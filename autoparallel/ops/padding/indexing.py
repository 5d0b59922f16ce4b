"""Follow padding through the ops that read or write at indices along a padded dimension."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.padding.along import line_of, merged
from autoparallel.ops.padding.by_rule import Call
from autoparallel.ops.padding.facts import Facts, is_padded, unproved
from autoparallel.ops.rule import Rule

_WRITES = aten_names("index_put scatter scatter_add index_add")
INDEXING = _WRITES | aten_names("index gather index_select")


def indices_of(node: Node) -> dict[int, Value]:
    """Return a node's index tensors, by the dimension of its first operand that they point into."""
    if node.kind == "aten::embedding":
        return {0: node["indices"]}
    if "indices" in node.args:
        return {dim: index for dim, index in enumerate(node["indices"]) if index is not None}
    return {node["dim"] % max(node["self"].ndim, 1): node["index"]}


def indexed(node: Node, rule: Rule, operands: Sequence[Facts], is_rows: bool) -> list[Facts]:
    """Return the facts about the result of an op that reads or writes at indices.

    An index must either count through the padded dimension, or point at a real entry as it does without padding.
    """
    operands, handled, pointed, tail = list(operands), set[str](), None, 0
    for dim, index in indices_of(node).items():
        at = node.operands.index(index, 1)
        facts, size = operands[at], node["self"].shape[dim]
        if is_padded(size) and "indices" in node.args and _counts_to(facts, index, size):
            factors = rule.operands[at][facts.stretches[0].dim]
            target = (*rule.operands[0][:dim], factors, *rule.operands[0][dim + 1 :])
            results = (target,) if node.kind in _WRITES else rule.results
            rule, handled = replace(rule, operands=(target, *rule.operands[1:]), results=results), handled | {*factors}
        elif not is_padded(size):
            if facts.is_shifted:
                raise unproved(node, "uses the numbers of the padded entries")
        elif is_rows or pointed or (facts.real.low < 0 and "indices" in node.args):
            raise unproved(node, "takes indices into it that may be negative, or that padding shifts")
        else:
            pointed = line_of(node, node["self"], operands[0], dim)
            tail = facts.points_past
            if facts.is_shifted != bool(tail) or not (pointed.tail == tail or operands[0].uniform):
                raise unproved(node, "uses the numbers of the padded entries")
            operands[0] = Facts(pointed.others, merged(pointed.real, pointed.added))
    (found,) = Call(node, rule, operands).results(handled)
    if not pointed or node.kind not in _WRITES:
        return [found]
    line, first = line_of(node, node.result, found, pointed.dim), next(iter(pointed.real))
    # An added index may point anywhere. It writes nothing if it is summed away, and otherwise it is in an added corner.
    return [line._replace(added=line.added | {first: pointed.added[first]}, tail=tail).facts(node.result)]


def leaves_the_table(node: Node, index: Facts, size: int) -> bool:
    """Return whether an added index is out of range, or may be so in a way that a real one cannot."""
    first, real = -size if "indices" in node.args and node.kind != "aten::embedding" else 0, index.real
    added = (each for corner, each in index.ranges.items() if any(corner))
    return any(
        x.high < first or x.low >= size or x.low < min(first, real.low) or x.high > max(size - 1, real.high)
        for x in added
    )


def _counts_to(facts: Facts, index: Value, size: int) -> bool:
    is_vector = len(facts.stretches) == 1 and facts.stretches[0].size == size == index.shape[facts.stretches[0].dim]
    return is_vector and facts.positions == ((1,), 0)
