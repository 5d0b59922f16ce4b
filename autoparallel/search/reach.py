"""Follow each dimension of the inputs through forward, to where its padding lies in the outputs."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.rule import Rule
from autoparallel.ops.stretches import Stretch, moved, through
from autoparallel.search.workload import Workload


class Mark(NamedTuple):
    """A stretch of a value that ends in the padding of dimension `dim` of the input `leaf`."""

    leaf: int
    dim: int
    stretch: Stretch
    is_lost: bool = False  # the padding is somewhere in the stretch, and may not be at its end


def marks_of_outputs(workload: Workload) -> dict[int, list[Mark]]:
    """Return the marks that could be followed to each output, by its index."""
    marks: dict[Value, set[Mark]] = defaultdict(set)
    for node in workload.graph.nodes:
        if node.kind == "input":
            sizes = enumerate(node.result.shape)
            marks[node.result] = {
                Mark(int(node.key or 0), dim, Stretch(dim, 1, size)) for dim, size in sizes if size > 1
            }
        elif not node.differentiates:
            rule, given = (
                workload.analysis.rules[node],
                [(at, m) for at, x in enumerate(node.operands) for m in marks[x]],
            )
            for value in (value for value in node.values if value.is_static):
                marks[value] = {found for at, mark in given if (found := _carried(node, rule, at, mark, value))}

    def can_cut(mark: Mark, value: Value) -> bool:
        return not mark.is_lost and not value.shape[mark.stretch.dim] % (mark.stretch.outer * mark.stretch.size)

    outputs = {int(node.key or 0): node.operands[0] for node in workload.graph.of_kind("output")}
    return {at: [mark for mark in sorted(marks[value]) if can_cut(mark, value)] for at, value in outputs.items()}


def _along(node: Node, at: int, stretch: Stretch) -> bool:
    dims = node.args.get("dims", [node.args.get("dim")])
    return stretch.dim in [dim % node.operands[at].ndim for dim in dims if type(dim) is int]


def _keeps_end(node: Node, at: int, stretch: Stretch) -> bool:
    """Return whether an op that resizes a dimension leaves as much padding at its end as the operand has."""
    if (stretch.outer, stretch.size) != (1, node.operands[at].shape[stretch.dim]):
        return False
    if node.kind in ("aten::slice", "aten::slice_scatter") and node["step"] == 1:
        end, size = node["end"], node["self"].shape[stretch.dim]
        return end is None or (type(end) is int and not 0 <= end < size)
    return node.kind == "aten::cat" and at == len(node.operands) - 1


def _carried(node: Node, rule: Rule, at: int, mark: Mark, result: Value) -> Mark | None:
    stretch, operand = mark.stretch, node.operands[at]
    if node.kind in ("aten::slice", "aten::slice_scatter", "aten::cat") and _along(node, at, stretch):
        if operand.shape == result.shape:
            return mark
        is_lost = mark.is_lost or not _keeps_end(node, at, stretch)
    elif found := moved(rule, at, stretch, result):
        return mark._replace(stretch=found)
    else:
        # A dimension that the rule never splits may live on in its place, unless another operand accounts for that one.
        own = set(rule.operands[at][stretch.dim])
        others = {factor for dims in rule.operands for dim in dims for factor in dim} - own
        if (
            operand.ndim != result.ndim
            or not own <= rule.whole
            or others & set(rule.results[result.index][stretch.dim])
        ):
            return None
        if found := through(rule, at, stretch, result):
            return mark._replace(stretch=found)
        is_lost = True
    size = result.shape[stretch.dim]
    return Mark(mark.leaf, mark.dim, Stretch(stretch.dim, 1, size), is_lost) if size > 1 else None
