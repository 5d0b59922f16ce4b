"""Follow the padding of the inputs through forward: where it lies in the outputs, and what its amount would change."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from autoparallel.graph.kinds import ATTENTION, AVERAGES, NORMS_WITH_STATISTICS
from autoparallel.graph.nodes import Node, Value
from autoparallel.graph.rewrite import MEAN
from autoparallel.planner.workload import Workload
from autoparallel.rules.rule import Rule
from autoparallel.rules.stretches import Stretch, moved, through

_FROM_THE_END = "counts from its end"


class Mark(NamedTuple):
    """A stretch of a value that ends in the padding of dimension `dim` of the input `leaf`."""

    leaf: int
    dim: int
    stretch: Stretch
    is_lost: bool = False  # the padding is somewhere in it


class Reach:
    """`sensitive` says, by dimension of the inputs, why more padding there would give other results."""

    def __init__(self, workload: Workload, padded: Container[int]) -> None:
        self.sensitive: dict[int, str] = {}
        self.refused: dict[int, str] = {}  # any padding at all would
        self._marks: dict[Value, set[Mark]] = {}
        self.outputs: dict[Node, list[Mark]] = {}
        for node in workload.graph.nodes:
            if node.kind == "input" and node.key in padded:
                sizes = enumerate(node.result.shape)
                self._marks[node.result] = {Mark(int(node.key or 0), d, Stretch(d, 1, n)) for d, n in sizes if n > 1}
            elif node.kind == "output":
                self.outputs[node] = list(self._at_output(node))
            elif node.kind == "observed_gradient":
                self.sensitive |= {m.dim: "a hook looks at gradients" for ms in self._marks.values() for m in ms}
            elif not node.differentiates:
                self._follow(node, workload.analysis.rules[node])

    def _at_output(self, node: Node) -> Iterator[Mark]:
        (value,) = node.operands
        marks = self._marks.get(value, set())
        found = {
            m for m in marks if not m.is_lost and not value.shape[m.stretch.dim] % (m.stretch.outer * m.stretch.size)
        }
        for mark in marks:
            if mark in found:
                yield mark
            elif all(other.stretch.dim != mark.stretch.dim for other in found):
                self.sensitive[mark.dim] = "the padding could not be cut from an output"

    def _follow(self, node: Node, rule: Rule) -> None:
        for at, operand in enumerate(node.operands):
            for mark in self._marks.get(operand, ()):
                if not mark.is_lost and (effect := _effect(node, rule, at, mark.stretch)):
                    reason = f"{node.kind} in {node.module or 'the model'} ({node.source}) {effect}"
                    self.sensitive.setdefault(mark.dim, reason)
                    if effect is _FROM_THE_END:
                        self.refused[mark.dim] = reason
                for value in node.values:
                    if value.is_static and (carried := _carried(node, rule, at, mark, value)):
                        self._marks.setdefault(value, set()).add(carried)


def _along(node: Node, at: int, stretch: Stretch) -> bool:
    dims = node.args.get("dims", [node.args.get("dim")])
    return stretch.dim in [dim % node.operands[at].ndim for dim in dims if type(dim) is int]


def _effect(node: Node, rule: Rule, at: int, stretch: Stretch) -> str:
    """What no fill value can make harmless."""
    kind, args = node.kind, node.args
    is_norm = kind in (*NORMS_WITH_STATISTICS, "aten::native_group_norm")
    if is_norm and kind != "aten::_native_batch_norm_legit_no_training" and args.get("training", True):
        return "" if moved(rule, at, stretch, node.values[1]) else "takes statistics over it"
    if kind in AVERAGES or args.get("reduction") == MEAN:
        return "" if moved(rule, at, stretch, node.result) else "averages over it"
    if kind == ATTENTION and node.operand_names[at] == "k" and stretch.dim == 2:
        is_masked = args["mask"] is not None or args["is_causal"] or "formula" in args
        return "" if is_masked else "attends to all of it"
    start = args.get({"aten::select": "index", "aten::slice": "start"}.get(kind, ""))
    if (kind == "aten::flip" or (type(start) is int and start < 0)) and _along(node, at, stretch):
        return _FROM_THE_END
    return "normalises over it" if kind == "aten::_log_softmax" and _along(node, at, stretch) else ""


def _keeps_end(node: Node, at: int, stretch: Stretch) -> bool:
    """Of an op that changes a dimension's size: whether the result has as much padding at its end as the operand."""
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
