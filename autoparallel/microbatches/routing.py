"""Tokens that are sorted by expert, and put back. A microbatch may sort its own, since their order changes nothing.

That holds while every op treats the sorted rows one by one, and the sort's indices are only used to move rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from autoparallel.graph.kinds import GROUPED_PRODUCTS, aten_names
from autoparallel.graph.nodes import SHARE, Node, Value, viewed
from autoparallel.microbatches.slots import Shrinking, Slot, may_split, shrinking, slot_of
from autoparallel.rules.rule import Rule
from autoparallel.rules.stretches import Stretch

_BLANKS = aten_names("zeros empty full ones")
_GROUPED = GROUPED_PRODUCTS | {"transformers::grouped_mm_fallback_backward"}


class _Sorted(NamedTuple):
    """What a value has to do with a sort. It has the sorted rows, unless it counts them."""

    sort: Node
    role: str = "rows"  # or "keys", "places" (each row's before the sort), "counts" or "ends" (by expert)
    per_row: int = 1  # of places: they are those in a tensor with one row for this many


class Routing:
    def __init__(self, stretches: Mapping[Value, Stretch], rows: int) -> None:
        self._stretches, self._rows = stretches, rows
        self._known: dict[Value, _Sorted] = {}

    def sort_behind(self, node: Node) -> Node | None:
        """The sort that the node is, or whose results it reads."""
        if node.kind == "aten::sort" and self._sorts_choices(node):
            return node
        return next((self._known[value].sort for value in node.operands if value in self._known), None)

    def is_count(self, value: Value) -> bool:
        return value in self._known and self._known[value].role in ("counts", "ends")

    def _sorts_choices(self, node: Node) -> bool:
        keys, chosen = node["self"], viewed(node["self"])
        is_flat = keys.ndim == 1 and self._stretches.get(keys) == Stretch(0, 1, self._rows)
        return is_flat and not node.args.get("descending") and (chosen.node.kind, chosen.index) == ("aten::topk", 1)

    def follow(self, node: Node, rule: Rule, sort: Node) -> Shrinking | None:
        """None if the order of the rows could matter to the op."""
        first = Stretch(0, 1, self._rows)
        if node is sort:
            self._known |= {node.values[0]: _Sorted(sort, "keys"), node.values[1]: _Sorted(sort, "places")}
            return Shrinking([first], [first, first])
        given = {value: self._known[value] for value in node.operands if value in self._known}
        if any(each.sort is not sort for each in given.values()) or node.scalars:
            return None
        lone = given.get(node.operands[0]) if len(node.operands) == 1 else None
        if lone and (derived := _derived(node, lone)):
            self._known[node.result] = derived
            operand, result = (None if self.is_count(x) else first for x in (node.operands[0], node.result))
            return Shrinking([operand], [result])
        if places := [value for value, each in given.items() if each.role == "places"]:
            return self._moved(node, places[0], given)
        return self._row_wise(node, rule, sort, given)

    def _moved(self, node: Node, places: Value, given: Mapping[Value, _Sorted]) -> Shrinking | None:
        first, (target, *rest) = Stretch(0, 1, self._rows), node.operands
        is_along_rows = node.args.get("dim", 0) == 0 and node.args.get("indices", [places])[0] is places
        if not is_along_rows or rest[:1] != [places] or target in given:
            return None
        if target.shape[0] * given[places].per_row != places.numel or target.shape[0] % self._rows:
            return None
        if node.kind in ("aten::index", "aten::index_select") and len(rest) == 1:
            self._known[node.result] = _Sorted(given[places].sort)
            return Shrinking([first, first], [first]) if self._stretches.get(target, first) == first else None
        adds = node.kind == "aten::index_add" or node.args.get("accumulate")
        writes = node.kind in ("aten::index_copy", "aten::index_put", "aten::index_add") and len(rest) == 2
        if writes and (adds or given[places].per_row == 1) and given.get(rest[1]) == _Sorted(given[places].sort):
            fits = self._stretches[rest[1]] == first == self._stretches.get(target, first)
            return Shrinking([first] * 3, [first]) if fits else None
        return None

    def _row_wise(self, node: Node, rule: Rule, sort: Node, given: Mapping[Value, _Sorted]) -> Shrinking | None:
        rows = [(at, x) for at, x in enumerate(node.operands) if x in given and not self.is_count(x)]
        counts = [x for x in given if self.is_count(x)]
        slots = {slot_of(rule, rule.operands[at], self._stretches[x]) for at, x in rows}
        slot = slots.pop() if len(slots) == 1 else None
        if slot is None or slot.outer > 1 or rule.sizes[slot.factor] != sort.result.numel:
            return None
        if node.kind in _GROUPED:
            is_fine = slot == Slot("n", 1) and counts == [node["offs"]] and given[counts[0]].role == "ends"
        else:
            is_fine = not counts and may_split(node, rule, slot)
        found = shrinking(node, rule, slot, self._rows)
        for value, stretch in zip(node.operands, found.operands, strict=True):
            if value not in given and (value in self._stretches or stretch) and viewed(value).node.kind not in _BLANKS:
                return None
        self._known |= {
            value: _Sorted(sort) for value, stretch in zip(node.values, found.values, strict=True) if stretch
        }
        return found if is_fine else None


def _derived(node: Node, operand: _Sorted) -> _Sorted | None:
    """What an op on one of the sort's keys, places or counts gives."""
    role = operand.role
    if role != "rows" and (node.kind == SHARE or (node.kind == "aten::_to_copy" and node.result.itemsize >= 4)):
        return operand
    is_floored = node.kind == "aten::floor_divide" or node.args.get("rounding_mode") == "floor"
    if role == "places" and is_floored and type(node["other"]) is int and node["other"] > 0:
        return operand._replace(per_row=operand.per_row * node["other"])
    if role == "keys" and node.kind == "aten::histc" and node["min"] == 0 < node["max"]:
        return operand._replace(role="counts")
    return operand._replace(role="ends") if role == "counts" and node.kind == "aten::cumsum" else None
