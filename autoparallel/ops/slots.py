"""Where the rows of a batch lie in one op, by its rule, and whether it may run on fewer of them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from autoparallel.ir.kinds import NORMS_WITH_STATISTICS, aten_names
from autoparallel.ir.nodes import Node, Value, viewed
from autoparallel.ops.regions import CONSTRAIN
from autoparallel.ops.rule import Dims, Rule
from autoparallel.ops.stretches import Stretch

BATCH_NORMS = (NORMS_WITH_STATISTICS | {"aten::native_batch_norm_backward"}) - {"aten::native_layer_norm"}
_AT_OFFSETS = aten_names("slice slice_copy slice_backward slice_scatter")


class Slot(NamedTuple):
    """A place in a rule: a factor, and the product `outer` of the sizes that come before the place in that factor."""

    factor: str
    outer: int


class Shrinking(NamedTuple):
    """The stretch that holds the rows in each operand and result of a call on fewer rows, or None for a whole one."""

    operands: list[Stretch | None]
    values: list[Stretch | None]
    counter: int | None = None  # the operand that numbers the rows, and so must number only those of the smaller call


def slot_of(rule: Rule, dims: Dims, stretch: Stretch) -> Slot | None:
    outer = stretch.outer
    for factor in dims[stretch.dim]:
        size = rule.sizes[factor]
        if outer < size:
            return None if size % (outer * stretch.size) else Slot(factor, outer)
        if not size or outer % size:
            return None
        outer //= size
    return None


def stretch_of(rule: Rule, dims: Dims, slot: Slot, rows: int) -> Stretch | None:
    for dim, factors in enumerate(dims):
        outer = slot.outer
        for factor in factors:
            if factor == slot.factor:
                return Stretch(dim, outer, rows)
            outer *= rule.sizes[factor]
    return None


def shrinking(node: Node, rule: Rule, slot: Slot, rows: int) -> Shrinking:
    tensors = rule.operands, [rule.results[value.index] for value in node.values]
    operands, values = ([stretch_of(rule, dims, slot, rows) for dims in each] for each in tensors)
    return Shrinking(operands, values)


def may_split(node: Node, rule: Rule, slot: Slot) -> bool:
    """Return whether the op, called with fewer rows at `slot`, computes what its rule says of a shard."""
    if (rule.fixed and node.kind != CONSTRAIN) or node.manual or slot.factor in rule.whole | rule.indexed | rule.synced:
        return False
    if any(slot.factor == factor for _, factor in rule.copies):
        return node.kind in BATCH_NORMS
    is_cut = node.kind in _AT_OFFSETS and any(value.shape != node.result.shape for value in node.operands)
    return not (is_cut and slot.factor == "unit")


def row_by_row(node: Node, rule: Rule) -> tuple[Rule, int] | None:
    """Return a rule that splits the rows of `x[arange(len(x)), picks]`, and the position of the `arange` operand.

    Such an op reads or writes each row in turn. Return None for any other op.
    """
    if node.kind not in ("aten::index", "aten::index_put") or rule.fallback:
        return None
    for dim, index in enumerate(node["indices"]):
        if index is not None and _counts_to(index, node["self"].shape[dim]):
            at = node.operands.index(index)
            if len(named := [factors for factors in rule.operands[at] if factors and rule.sizes[factors[0]] > 1]) == 1:
                target = (*rule.operands[0][:dim], named[0], *rule.operands[0][dim + 1 :])
                results = (target,) if node.kind == "aten::index_put" else rule.results
                whole = rule.whole - {*named[0]}
                return replace(rule, operands=(target, *rule.operands[1:]), results=results, whole=whole), at
    return None


def _counts_to(index: Value, size: int) -> bool:
    source = viewed(index).node
    is_whole = source.kind == "aten::arange" and source.result.shape == (size,) and max(index.shape, default=0) == size
    steps = source.args.get("start", 0), source.args.get("step", 1)
    return is_whole and index.numel == size and steps == (0, 1) and 0 not in (index.stride or ())
