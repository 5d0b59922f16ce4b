"""Walk forward and backward once, and prove that padding one dimension of the inputs changes no real result.

The graph comes from a dynamic capture, so the proof holds for every size that the capture does. It keeps, for each
value, where the added entries lie and what range they are in. An op may pass them on, but wherever it combines them
with real entries they must provably count for nothing. The gradients that arrive for added entries are zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autoparallel.ir.convert import Converter
from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import SINKS, SOURCES, Node, Value, without_dead
from autoparallel.ir.rewrite import apply_rewrite
from autoparallel.ops.moe.fuse import fuse_experts
from autoparallel.ops.padding import along, scores
from autoparallel.ops.padding.by_rule import COPIES, Call
from autoparallel.ops.padding.facts import (
    Facts,
    UnprovedError,
    describe,
    facts_of,
    filled,
    is_padded,
    new_stretches,
    unproved,
)
from autoparallel.ops.padding.indexing import INDEXING, indexed, indices_of, leaves_the_table
from autoparallel.ops.ranges import FINITE, ZERO, exactly, in_dtype
from autoparallel.ops.registry import has_rule, rule_of, spec_of
from autoparallel.ops.rule import Rule
from autoparallel.passes import cleanup
from compat import JointGraph
from compat.capture.growth import HUGE, Grown, Growth
from compat.capture.sizes import symbolic_size

_EDITS = (
    cleanup.drop_identity,
    cleanup.drop_empty_parts,
    cleanup.drop_copies_for_slices,
    cleanup.forget_template,
    cleanup.divide_mean_loss,
)
_FACTORIES = "zeros ones full empty rand randn"
# The arguments that may hold a padded size, since they only give a tensor its shape or its bounds.
_SIZE_ARGUMENTS = {
    "size": aten_names(f"view _unsafe_view expand {_FACTORIES}"),
    "shape": aten_names("reshape"),
    "repeats": aten_names("repeat"),
    "input_sizes": aten_names("slice_backward select_backward"),
    "start": aten_names("slice slice_backward slice_scatter"),
    "end": aten_names("slice slice_backward slice_scatter arange"),
    "N": aten_names("native_group_norm native_group_norm_backward"),
}


class Proof:
    """The proof that padding one dimension is safe, or why it fails. `fills` has each input's pad value, by leaf.

    With `is_rows`, each rank adds entries behind its own, so they lie between the real ones and may not be counted.

    Attributes:
        failure: Why padding may change a result, or "" if it cannot.
        from_the_end: The op that counts from the dimension's end, if there is one.
        premises: The scores of which each row must have one that is not hidden, which each call has to check.
        largest: The size beyond which the added positions would fall outside a table.
        outputs: The dimensions that have added entries, for each output.
    """

    def __init__(self, joint: JointGraph, growth: Growth, fills: Mapping[int, Any], is_rows: bool) -> None:
        self._fills, self._is_rows = fills, is_rows
        self._facts: dict[Value, Facts] = {}
        self._returned: dict[Any, Facts] = {}
        self.failure, self.largest = "", math.inf
        self.premises: list[scores.Premise] = []
        self.outputs: dict[int, set[int]] = {}
        nodes = Converter(joint, growth, has_rule).run()
        for edit in _EDITS:
            nodes = apply_rewrite(nodes, edit, {})
        nodes = fuse_experts(without_dead(nodes), {})
        self.from_the_end = next((describe(node, along.FROM_THE_END) for node in nodes if _reads_the_end(node)), "")
        try:
            for node in nodes:
                self._visit(node)
        except UnprovedError as error:
            self.failure = str(error)

    def _visit(self, node: Node) -> None:
        operands = [self._facts[value] for value in node.operands]
        if node.kind in SINKS:
            return self._leave(node, operands[0])
        for name, argument in node.args.items():
            if node.kind not in _SIZE_ARGUMENTS.get(name, ()) and any(type(x) is Grown for x in _leaves(argument)):
                raise unproved(node, "computes with its size")
        if node.op is symbolic_size:  # sizes that do not depend on the padding were replaced by their values
            raise unproved(node, "computes with its size")
        found = [self._enter(node)] if node.kind in SOURCES else self._follow(node, operands)
        for value, facts in zip(node.values, found, strict=True):
            # The model itself depends on its real entries being finite.
            real = {(False,) * len(facts.stretches): FINITE} if facts.real.nan else {}
            self._facts[value] = facts._replace(ranges=facts.ranges | real)

    def _enter(self, node: Node) -> Facts:
        value = node.result
        real, stretches = in_dtype(FINITE, value), new_stretches(value)
        if not stretches:
            return filled(value, real)
        if node.kind == "tangent":
            layout = self._returned[node.key].stretches
            return facts_of(layout, lambda corner: ZERO if any(corner) else real)
        if node.key not in self._fills:
            raise UnprovedError("pad has no value for an input of the same size")
        fill = in_dtype(exactly(self._fills[int(node.key or 0)]), value)
        return facts_of(stretches, lambda corner: fill if any(corner) else real)

    def _leave(self, node: Node, facts: Facts) -> None:
        if facts.tail or facts.is_shifted:
            raise UnprovedError("the padding could not be cut from an output")
        if node.kind == "observed_gradient" and facts.stretches:
            raise UnprovedError("a hook looks at gradients")
        if node.kind == "output":
            self._returned[node.key] = facts
            self.outputs[int(node.key or 0)] = {stretch.dim for stretch in facts.stretches}

    def _follow(self, node: Node, operands: Sequence[Facts]) -> list[Facts]:
        rule, kind = rule_of(node), node.kind
        is_shifted = any(facts.is_shifted for facts in operands)
        if kind in COPIES and node.result.is_static and operands[0].uniform and node.result.dtype == node["self"].dtype:
            return [filled(node.result, operands[0].real)]
        if (kind in INDEXING or kind == "aten::embedding") and not rule.fallback:
            self._note_tables(node)
        if (
            kind in INDEXING
            and not rule.fallback
            and not any(x.is_shifted for x in (operands[0], *_values(node, operands)))
        ):
            return indexed(node, rule, operands, self._is_rows)
        if is_shifted and kind not in COPIES:
            raise unproved(node, "uses the numbers of the padded entries")
        if along.works_along_padding(node) and not is_padded(rule.sizes.get("unit", 0) * ("unit" not in rule.whole)):
            if self._is_rows and kind != "aten::arange":
                raise unproved(node, "depends on the order of the rows")
            return [along.HANDLERS[kind](node, operands)._replace(is_shifted=self._is_rows)]
        found = self._combine(node, rule, operands)
        return [found[0]._replace(is_shifted=True, points_past=operands[0].points_past)] if is_shifted else found

    def _combine(self, node: Node, rule: Rule, operands: Sequence[Facts]) -> list[Facts]:
        kind = node.kind
        is_softmax = kind in scores.SOFTMAXES or kind == "aten::_softmax_backward_data"
        if is_softmax and node.result.ndim and is_padded(node.result.shape[node["dim"]]) and not self._is_rows:
            if kind in scores.SOFTMAXES:
                return [scores.softmax(node, operands[0], self.premises)]
            return [scores.softmax_backward(node, operands)]
        if follow := spec_of(node).follow_padding:
            return follow(node, rule, operands, self.premises, self._is_rows)
        if kind in scores.MAXIMA | scores.MINIMA and len(operands) == 1 and not rule.fallback:
            premises: list[scores.Premise] = []
            found = scores.Extreme(node, rule, operands, premises).results(handled=rule.whole)
            if premises and self._is_rows:
                raise unproved(node, scores.Extreme.complaint)
            self.premises += premises
            is_reduced = len(found[-1].stretches) < len(operands[0].stretches)
            has_indices = len(found) > 1 or kind in ("aten::argmax", "aten::argmin")
            if is_reduced and has_indices and (self._is_rows or operands[0].tail or node.args.get("dim") is None):
                found[-1] = found[-1]._replace(is_shifted=True, points_past=operands[0].tail)
            return found
        return Call(node, rule, operands).results()

    def _note_tables(self, node: Node) -> None:
        for dim, index in indices_of(node).items():
            facts, size = self._facts[index], node.operands[0].shape[dim]
            if not facts.positions and leaves_the_table(node, facts, size):
                raise unproved(node, "gets an index that padding may put out of range")
            if facts.positions and facts.positions.steps == (1,) and not is_padded(size):
                self.largest = min(self.largest, size - facts.positions.start + (HUGE - facts.stretches[0].size))


def _values(node: Node, operands: Sequence[Facts]) -> Iterator[Facts]:
    return (
        facts for name, facts in zip(node.operand_names, operands, strict=True) if name in ("values", "src", "source")
    )


def _leaves(argument: Any) -> Iterator[Any]:
    for each in argument if isinstance(argument, list | tuple) else (argument,):
        yield from _leaves(each) if isinstance(each, list | tuple) else (each,)


def _reads_the_end(node: Node) -> bool:
    if node.backward or node.kind not in ("aten::select", "aten::slice", "aten::flip"):
        return False
    source = node["self"]
    if not source.is_static:  # its size is no polynomial in the length, like the size of a chunk
        return False
    if node.kind == "aten::flip":
        return any(is_padded(source.shape[dim]) for dim in node["dims"])
    start = node["index"] if node.kind == "aten::select" else node["start"]
    size = source.shape[node["dim"]]
    return type(start) in (Grown, int) and is_padded(size) and is_padded(start + size if start < 0 else start)
