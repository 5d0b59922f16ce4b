"""The ops by which values enter and leave the loop over microbatches."""

from __future__ import annotations

from autoparallel.graph.kinds import ADD_PART, PUT_PART, TAKE_PART
from autoparallel.graph.nodes import Node
from autoparallel.rules.registry import along, rule
from autoparallel.rules.rule import LINEAR, Pattern, Rule, letters, make


@rule(f"{TAKE_PART} {PUT_PART}")
def rows(node: Node) -> Rule:
    """A microbatch has the same few rows of each of the batch's `ways` groups, so those may be split."""
    is_taken, dim = node.kind == TAKE_PART, node["dim"]
    whole, part = (node["self"], node.result) if is_taken else (node.result, node["self"])
    inner = whole.shape[dim] // (node["outer"] * node["rows"])
    sizes = {"outer": node["outer"], "ways": node["ways"], "all": node["rows"] // node["ways"], "inner": inner}
    sizes["few"] = sizes["all"] * part.shape[dim] // whole.shape[dim]

    def pattern(factor: str) -> Pattern:
        labels = letters(whole.ndim)
        return [*labels[:dim], ("outer", "ways", factor, "inner"), *labels[dim + 1 :]]

    operand, result = map(pattern, ("all", "few") if is_taken else ("few", "all"))
    return make(node, [operand], [result], sizes=sizes, whole=("all", "few"))


@rule(ADD_PART)
def total(node: Node) -> Rule:
    return along(node, [], linear=LINEAR)
