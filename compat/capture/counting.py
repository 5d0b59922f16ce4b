"""Compute the flags of checks by counting, so that each rank and each microbatch can do its own part.

`any`, `all`, `max` and `min` need their whole operand in one place. A count of the offending elements is a sum.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compat.capture.graph_edits import Inserter, value_of

aten = torch.ops.aten
_ANY, _ALL = (aten.any, aten._is_any_true), (aten.all, aten._is_all_true)
_EXTREMES = {aten.max.default: "max", aten.amax.default: "max", aten.min.default: "min", aten.amin.default: "min"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_COPIES = (aten.view.default, aten._unsafe_view.default, aten.clone.default, aten._to_copy.default)


def count_for(flags: Iterable[fx.Node], fake_mode: Any) -> None:
    """Rewrite as counts the reductions to one element that `flags` are computed from. Each keeps its exact result."""
    waiting, seen = list(flags), set[fx.Node]()
    while waiting:
        node = waiting.pop()
        if node in seen or node.op != "call_function" or not _is_single(node):
            continue
        seen.add(node)
        waiting += node.all_input_nodes
        insert = Inserter(node, fake_mode)
        if (counted := _counted(node, insert)) is not None:
            node.replace_all_uses_with(insert(aten.view.default, counted, [1] * value_of(node).ndim))


def holds_anywhere(mask: fx.Node, insert: Inserter) -> fx.Node:
    """Insert nodes that compute `mask.any()` from a sum, and return the last one.

    A sum in float32 cannot round to zero, and needs no copy of the mask in int64.
    """
    return insert(aten.ne.Scalar, insert(aten.sum.default, insert(aten._to_copy.default, mask, dtype=torch.float32)), 0)


def _holds_everywhere(mask: fx.Node, insert: Inserter) -> fx.Node:
    return insert(aten.logical_not.default, holds_anywhere(insert(aten.logical_not.default, mask), insert))


def _is_single(node: Any) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and statically_known_true(value.numel() == 1)


def _counted(node: Any, insert: Inserter) -> fx.Node | None:
    packet = getattr(node.target, "overloadpacket", None)
    if packet in (*_ANY, *_ALL) and value_of(node).dtype == torch.bool and not _is_single(mask := node.args[0]):
        mask = mask if value_of(mask).dtype == torch.bool else insert(aten.ne.Scalar, mask, 0)
        return (holds_anywhere if packet in _ANY else _holds_everywhere)(mask, insert)
    relation = getattr(packet, "__name__", "")
    if relation not in _MIRRORED:
        return None
    left, right = node.args
    return _compared(left, relation, right, insert) or _compared(right, _MIRRORED[relation], left, insert)


def _compared(extreme: Any, relation: str, bound: Any, insert: Inserter) -> fx.Node | None:
    """Rewrite the comparison of a maximum or minimum with `bound` as a count of elementwise comparisons.

    Return the new node, or None if the comparison does not have that form.
    """
    dtype = getattr(value_of(extreme), "dtype", None)
    while getattr(extreme, "target", None) in _COPIES and _is_exact(value_of(extreme.args[0]).dtype, extreme):
        extreme = extreme.args[0]
    has_tensor = isinstance(value_of(bound), torch.Tensor)
    if getattr(extreme, "target", None) not in _EXTREMES or (has_tensor and value_of(bound).dtype != dtype):
        return None
    elements = extreme.args[0]
    if value_of(elements).dtype != dtype:
        elements = insert(aten._to_copy.default, elements, dtype=dtype)
    bound = insert(aten.view.default, bound, []) if has_tensor else bound
    beyond, within = ("ge", "le") if _EXTREMES[extreme.target] == "max" else ("le", "ge")

    def each(relation: str) -> fx.Node:
        return insert(getattr(getattr(aten, relation), "Tensor" if has_tensor else "Scalar"), elements, bound)

    if relation in ("eq", "ne"):
        parts = holds_anywhere(each(beyond), insert), _holds_everywhere(each(within), insert)
        equal = insert(aten.logical_and.default, *parts)
        return equal if relation == "eq" else insert(aten.logical_not.default, equal)
    if relation[0] == within[0]:
        return _holds_everywhere(each(relation), insert)
    found = holds_anywhere(each(relation), insert)
    if not value_of(elements).is_floating_point():
        return found
    has_nan = holds_anywhere(insert(aten.isnan.default, elements), insert)  # the extreme is then NaN
    return insert(aten.logical_and.default, found, insert(aten.logical_not.default, has_nan))


def _is_exact(source: torch.dtype, copy: fx.Node) -> bool:
    dtype = value_of(copy).dtype
    return dtype in (source, torch.float64 if source.is_floating_point else torch.int64)
