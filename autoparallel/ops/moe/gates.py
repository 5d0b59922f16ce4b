"""Find gates: values for each token and each expert, which are zero wherever the token did not choose the expert."""

from __future__ import annotations

import math

from autoparallel.ir.evaluate import is_elementwise
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.linearity import linear_groups
from autoparallel.ops.moe.choices import is_filled, numbers_tokens, origin
from autoparallel.ops.moe.pairs import Marks, marks_through
from autoparallel.ops.moe.region import Outer, require
from autoparallel.ops.registry import rule_of
from autoparallel.ops.stretches import Stretch


def keeps_zeros(node: Node, is_zero: list[bool]) -> bool:
    """Return whether the op gives zeros wherever the operands that `is_zero` flags are zeros."""
    zeros = {name for name, zero in zip(node.operand_names, is_zero, strict=True) if zero}
    if node.kind in ("aten::mul", "aten::_to_copy"):
        return bool(zeros)
    if node.kind == "aten::where":
        branches = ((name, node[name]) for name in ("self", "other"))
        return all(name in zeros or is_filled(x, 0) if isinstance(x, Value) else x == 0 for name, x in branches)
    return any(all(is_zero[at] for at in group) for group in (*rule_of(node).linear, *linear_groups(node)))


class Gates:
    """The gates that are derived from the tokens' `choices` among `experts`. A token never chooses an expert twice."""

    def __init__(self, choices: Value, tokens: tuple[int, ...], experts: int, outer: Outer) -> None:
        self._choices, self._outer = choices, outer
        self.tokens, self.experts, self.numel = tokens, experts, math.prod(tokens) * experts
        self.marks: dict[Value, Marks] = {}
        self._spread(choices)
        waiting = list(self.marks)
        while waiting:
            value = waiting.pop()
            for user in outer.users[value]:
                marks = self._same_places(user, value, self.marks[value])
                is_new = marks and user.result.numel <= value.numel and user.result not in self.marks
                if marks and is_new and keeps_zeros(user, [operand is value for operand in user.operands]):
                    self.marks[user.result] = marks
                    waiting.append(user.result)

    def _plain(self, value: Value) -> Marks | None:
        """Return the marks of a value that has the tokens first and the experts last, or None for any other."""
        found, dim, outer = [], 0, 1
        for size in self.tokens:
            while dim < value.ndim - 1 and value.shape[dim] == outer:
                dim, outer = dim + 1, 1
            if dim == value.ndim - 1 or value.shape[dim] % (outer * size):
                return None
            found.append(Stretch(dim, outer, size))
            outer *= size
        return (*found, Stretch(value.ndim - 1, 1, self.experts)) if value.shape[-1] == self.experts else None

    def _picks(self, node: Node) -> bool:
        """Return whether the node reads or writes its first operand at the tokens' choices."""
        index, target = node["index"], node["self"]
        is_along = node["dim"] in (-1, target.ndim - 1) and index.shape[:-1] == target.shape[:-1]
        return is_along and origin(index) is self._choices

    def _spread(self, value: Value) -> None:
        for user in self._outer.users[value]:
            if not user.values or user.backward:
                continue
            if origin(user.result) is self._choices:
                self._spread(user.result)
            elif user.kind in ("aten::scatter", "aten::scatter_add"):
                self._seed(user, self._picks(user) and is_filled(user["self"], 0))
            elif user.kind == "aten::eq" and len(user.operands) == 2 and value.shape[-1:] == (1,):
                numbers = user.operands[user.operands[0] is value]
                self._seed(user, numbers_tokens(numbers) == 1 and numbers.shape[-1:] == (numbers.numel,))

    def _seed(self, node: Node, is_gate: bool) -> None:
        if is_gate and (marks := self._plain(node.result)):
            self.marks[node.result] = marks

    def _same_places(self, node: Node, value: Value, marks: Marks) -> Marks | None:
        is_light = node.is_view or is_elementwise(node) or node.kind == "aten::sum"
        found = marks_through(node, value, marks) if is_light and len(node.values) == 1 else None
        return found.values[0] if found and all(found.values[0]) else None

    def require_read_where_chosen(self, value: Value, marks: Marks) -> None:
        for user in self._outer.users[value]:
            if user.kind == "aten::gather" and self._picks(user) and marks == self._plain(value):
                continue
            onward, found = self._same_places(user, value, marks), marks_through(user, value, marks)
            require(onward)
            assert onward is not None and found is not None
            is_gated = any(self.marks.get(x) == own for x, own in zip(user.operands, found.operands, strict=True))
            if not (user.kind == "aten::mul" and is_gated):
                self.require_read_where_chosen(user.result, onward)
