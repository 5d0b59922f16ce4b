"""Find experts in their grouped form: choices are sorted, and rows are taken in that order, computed and put back.

The rows may be on any rank if every op in between treats them independently, and the sort's order is only used to move
them.
"""

from __future__ import annotations

import contextlib
import heapq
from typing import NamedTuple

import torch

from autoparallel.ir.kinds import GROUPED_PRODUCTS
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.moe import program
from autoparallel.ops.moe.choices import (
    RESHAPES,
    are_below,
    counts_them,
    divisor,
    ends_their_groups,
    is_exact_cast,
    is_filled,
    numbers_tokens,
    origin,
)
from autoparallel.ops.moe.pairs import Pairs
from autoparallel.ops.moe.program import Extent, Line
from autoparallel.ops.moe.region import NotExpertsError, Outer, Region, require
from autoparallel.ops.registry import rule_of
from autoparallel.ops.slots import Slot, may_split, shrinking, slot_of
from autoparallel.ops.stretches import Stretch
from compat import ops

aten = torch.ops.aten
_GRADIENTS = "transformers::grouped_mm_fallback_backward"


class _Order(NamedTuple):
    """The meaning of an index: each row's slot divided by `repeats`, or with `is_inverse` each slot's row."""

    repeats: int = 1
    is_inverse: bool = False


class _Access(NamedTuple):
    """A read of `target[at]` along the first dimension, or a write of `written` to it."""

    target: Value
    at: Value
    written: Value | None = None
    adds: bool = False


def _access(node: Node) -> _Access | None:
    """Return the node as an access along the first dimension, or None.

    An index with more dimensions must repeat along them, which the caller checks.
    """
    kind, args = node.kind.removeprefix("aten::"), node.args
    if kind in ("index", "index_put"):
        index, *others = args["indices"]
        found = index and not any(others) and index.ndim == 1
        access = _Access(args["self"], index, args.get("values"), bool(args.get("accumulate"))) if found else None
    elif kind in ("index_select", "index_copy", "index_add", "gather", "scatter", "scatter_add"):
        target, index, written = args["self"], args["index"], args.get("source") or args.get("src")
        is_plain = args["dim"] in (0, -target.ndim) and args.get("alpha", 1) == 1 and not {"reduce", "value"} & {*args}
        fits = index.shape[1:] == (() if kind.startswith("index") else target.shape[1:])
        access = _Access(target, index, written, kind.endswith("add")) if is_plain and fits else None
    else:
        return None
    if access and access.written and access.written.shape != (*access.at.shape[:1], *access.target.shape[1:]):
        return None
    return access


def sorted_experts(sort: Node, outer: Outer) -> Region:
    """Return the region of the experts whose choices `sort` orders, or raise NotExpertsError if there is none."""
    with contextlib.suppress(NotExpertsError):
        return _SortedRows(sort, outer).finish(takes_in_slots=True)
    return _SortedRows(sort, outer).finish(takes_in_slots=False)


class _SortedRows:
    def __init__(self, sort: Node, outer: Outer) -> None:
        self._sort, self._outer, self._choices = sort, outer, sort["self"]
        require(self._choices.ndim == 1 and self._choices.is_static and not sort.args.get("descending"))
        self._slots = self._choices.numel
        self._orders: dict[Value, _Order] = {}
        self._rows: dict[Value, int] = {}  # maps each value that has rows to their dimension
        self._exits: dict[Node, _Access] = {}
        self._products: list[Node] = []
        self._waiting: list[tuple[int, Node]] = []
        self._queued: set[Node] = set()
        self.region = Region(self._choices, 0)
        self._order(sort.values[1], _Order())
        while self._waiting:
            self.region.position, node = heapq.heappop(self._waiting)
            self._visit(node)

    def _queue(self, value: Value) -> None:
        for user in self._outer.users[value]:
            if user not in self._queued:
                self._queued.add(user)
                heapq.heappush(self._waiting, (self._outer.position[user], user))

    def _order(self, value: Value, order: _Order) -> None:
        self._orders[value] = order
        self._queue(value)

    def _has_rows(self, value: Value, dim: int = 0) -> None:
        self._rows[value] = dim
        self.region.extents[value] = Extent(tuple(1 if at == dim else n for at, n in enumerate(value.shape)), dim)

    def _visit(self, node: Node) -> None:
        access = _access(node)
        order = self._orders.get(access.at) if access else None
        if not any(value in self._rows for value in node.inputs):
            return self._enter(node, access, order) if access and order else self._derive(node)
        require(not (node.manual or node.scalars or node.is_boundary) and all(v.is_static for v in node.values))
        self.region.covered.add(node)
        if access and order:
            self._leave(node, access, order)
        elif node.kind in (*GROUPED_PRODUCTS, _GRADIENTS):
            self._product(node)
        elif access and access.adds and access.written and self._are_keys(access.at):
            require(self._rows.get(access.written) == 0 and is_filled(access.target, 0))
            self._line(program.TOTAL, node, [access.written], node.result)
        else:
            self._row_wise(node, node.backward)
        for value in node.values:
            if value in self._rows:
                self._queue(value)

    def _derive(self, node: Node) -> None:
        """Record a node's result as an order if it is derived from one.

        Other readers of the order keep the sort alive, and stay as they are.
        """
        order = self._orders.get(node.operands[0])
        if order is None or len(node.operands) > 1:
            return
        is_same = (node.kind in RESHAPES and node.result.dtype == node["self"].dtype) or is_exact_cast(node)
        is_widened = node.kind == "aten::expand" and node.result.ndim == node["self"].ndim
        if (is_same or is_widened) and node.result.shape[:1] == (self._slots,):
            self._order(node.result, order)
        elif divisor(node) and not order.is_inverse:
            self._order(node.result, _Order(order.repeats * divisor(node)))
        elif node.kind == "aten::sort" and order == _Order() and node["self"].ndim == 1 and not node["descending"]:
            self._order(node.values[1], _Order(is_inverse=True))

    def _enter(self, node: Node, access: _Access, order: _Order) -> None:
        source = access.written or access.target
        is_blank = not access.adds or is_filled(access.target, 0)
        is_whole = access.target.shape[0] * order.repeats == self._slots and source.is_static
        if not (is_whole and is_blank) or source in self._orders:
            return
        repeats = numbers_tokens(source) if source.ndim == 1 else None
        if access.written and order == _Order() and repeats == 1:
            self._order(node.result, _Order(is_inverse=True))
        elif not access.written and order == _Order() and repeats:
            self._order(node.result, _Order(repeats))
        elif order.is_inverse == bool(access.written) and not self._are_keys(node.result):
            self.region.halves[node.backward].tokens[node.result] = order.repeats
            self.region.sources[node.result] = source
            self.region.covered.add(node)
            self._has_rows(node.result)
            self._queue(node.result)

    def _leave(self, node: Node, access: _Access, order: _Order) -> None:
        rows = access.written or access.target
        require(self._rows.get(rows) == 0 and order.is_inverse != bool(access.written))
        if access.written:
            require(access.target not in self._rows and access.target.shape[0] * order.repeats == self._slots)
            require(access.adds or order.repeats == 1)
        self._exits[node] = access

    def _are_keys(self, value: Value) -> bool:
        """Return whether the value holds each row's expert."""
        source = origin(value)
        access = _access(source.node)
        if value.shape != (self._slots,) or source is self._sort.values[0]:
            return value.shape == (self._slots,)
        if source.node.kind == "aten::repeat_interleave" and "self" not in source.node.args:
            counts = source.node["repeats"]
            return counts.is_static and counts_them(counts, self._choices, counts.numel)
        if not access or access.written or self._orders.get(access.at) != _Order():
            return False
        return origin(access.target) is origin(self._choices)

    def _stack(self, value: Value) -> None:
        require(value.is_static and self.region.experts in (0, value.shape[0]))
        self.region.experts = value.shape[0]

    def _line(self, role: int, node: Node, reads: list[Value], result: Value, backward: bool | None = None) -> None:
        """Add a line that needs to know each row's expert. It reads at most one stack, or else sums into one."""
        backward = node.backward if backward is None else backward
        half, stacks = self.region.halves[backward], [value for value in reads if value not in self._rows]
        for value in stacks:
            self._stack(value)
            half.stacks += [value] * (value not in half.stacks)
        if role in (program.TOTAL, program.STACK_GRADIENT) or (reads and not stacks):
            self._stack(result)
            half.stack_sums.append(result)
        else:
            self._has_rows(result)
        self.region.add(Line(role, node, reads, [result]), backward)

    def _product(self, node: Node) -> None:
        self._products.append(node)
        left, right, _, *grad = node.operands
        require(node["offs"] is node.operands[2] and not node.args.get("bias") and left.dtype == node.result.dtype)
        require(self._rows.get(left) == (0 if right.ndim == 3 else 1) and left.ndim == 2)
        require(self._rows.get(right) == (None if right.ndim == 3 else 0) and all(self._rows.get(x) == 0 for x in grad))
        if not grad:
            return self._line(program.PRODUCT, node, [left, right], node.result)
        if self._outer.users[node.values[0]]:
            self._line(program.ROWS_GRADIENT, node, [*grad, right], node.values[0])
        if self._outer.users[node.values[1]]:
            self._line(program.STACK_GRADIENT, node, [left, right, *grad], node.values[1])

    def _row_wise(self, node: Node, backward: bool, slot: Slot | None = None) -> None:
        """Add a node that treats each row independently as a plain line.

        With `slot`, the node is a copy from `_pulled`, and its result must have the rows at that slot.
        """
        rule, half = rule_of(node), self.region.halves[backward]
        given = {at: Stretch(self._rows[x], 1, self._slots) for at, x in enumerate(node.operands) if x in self._rows}
        slots = {slot_of(rule, rule.operands[at], rows) for at, rows in given.items()} | ({slot} if slot else set())
        slot = slots.pop()
        require(slot and not slots and slot.outer == 1 and rule.sizes[slot.factor] == self._slots)
        assert slot is not None
        require(may_split(node, rule, slot) and node.op is not None and not rule.opaque)
        found = shrinking(node, rule, slot, self._slots)
        for value, stretch in zip((*node.operands, *node.values), (*found.operands, *found.values), strict=True):
            require(not stretch or (stretch.outer == 1 and value.shape[stretch.dim] == self._slots))
        reads = []
        for value, stretch in zip(node.operands, found.operands, strict=True):
            if stretch and value not in self._rows:
                value = self._pulled(value, stretch.dim, backward)
            elif not stretch:
                require(value not in self._rows)
                half.shared += [value] * (value not in half.shared)
            reads.append(value)
        for value, stretch in zip(node.values, found.values, strict=True):
            if stretch:
                self._has_rows(value, stretch.dim)
            elif self._outer.users.get(value):
                require(not (rule.addends or rule.local) and node in self._outer.position)
                half.shared_sums.append(value)
        self.region.add(Line(program.PLAIN, node, reads, node.values), backward)

    def _pulled(self, value: Value, dim: int, backward: bool) -> Value:
        """Recompute inside the region a value that has rows but comes from none of the tokens, and return it.

        It is computed from each row's expert, or from nothing that has rows.
        """
        require(value.is_static and not (value.node.is_boundary or value.node.scalars or value.node.manual))
        copy, access = value.node.copy(), _access(value.node)
        result = copy.results[value.index]
        assert result is not None
        if self._are_keys(value):
            self._line(program.KEYS, copy, [], result, backward)
        elif access and not access.written and self._are_keys(access.at) and not dim:
            self._line(program.LOOKUP, copy, [access.target], result, backward)
        else:
            rule = rule_of(copy)
            slot = slot_of(rule, rule.results[value.index], Stretch(dim, 1, self._slots))
            require(slot and not ops.has_tag(copy.op, "nondeterministic_seeded"))
            self._row_wise(copy, backward, slot)
        return result

    def finish(self, takes_in_slots: bool) -> Region:
        region, forward = self.region, [node for node in self._products if not node.backward]
        require(forward and self._slots > 1 and are_below(self._choices, region.experts))
        require(all(ends_their_groups(node["offs"], self._choices, region.experts) for node in self._products))
        repeats = {self._orders[access.at].repeats for access in self._exits.values()}
        repeats = repeats.union(*(half.tokens.values() for half in region.halves)) - {1}
        require(len(repeats) <= 1)
        per_token = max(repeats, default=origin(self._choices).shape[-1] if origin(self._choices).ndim > 1 else 1)
        pairs = Pairs(region, self._outer, self._slots // per_token, per_token)
        if takes_in_slots and 1 < per_token < self._slots:
            self._take_in(pairs)
        for node, access in self._exits.items():
            region.leave(access.written or access.target, self._orders[access.at].repeats, node.backward)
        require(region.halves[0].rows)
        region.fuse(forward[0], per_token)
        for backward, half in enumerate(region.halves):
            region.replaced |= {x: region.results[backward][x] for x in half.sums if x in self._outer.users}
        for node, access in self._exits.items():
            result = region.results[node.backward][access.written or access.target]
            if access.adds and not is_filled(access.target, 0):
                result = pairs.outside(node)(aten.add.Tensor, result.shape, self=access.target, other=result)
            region.replaced[node.result] = result
        pairs.finish()
        region.require_convex(self._outer)
        return region

    def _take_in(self, pairs: Pairs) -> None:
        """Extend the region over the ops on unsorted slots, such as the sum weighted by the gates.

        Then only tokens travel and are kept, and not a copy for each slot.
        """
        region, marks = self.region, (Stretch(0, 1, pairs.count), Stretch(0, pairs.count, pairs.second))
        edges = {
            node: (access.written or access.target, node.result)
            for node, access in self._exits.items()
            if self._orders[access.at].repeats == 1 and (not access.adds or is_filled(access.target, 0))
        }
        entries = [rows for half in region.halves for rows, repeats in half.tokens.items() if repeats == 1]
        edges |= {rows.node: (region.sources[rows], rows) for rows in entries}
        edges = {node: ends for node, ends in edges.items() if pairs.is_wide(ends[0], marks)}
        slots = [written if node in self._exits else read for node, (read, written) in edges.items()]
        pairs.flood([seed for value in slots for seed in pairs.hold(value, marks)], edges)
        require(region.covered.isdisjoint(pairs.nodes))
        for node, (read, written) in edges.items():
            self._exits.pop(node, None)
            region.halves[node.backward].tokens.pop(written, None)
            self._has_rows(written)
            same = node.sibling("same", "aten::alias", aten.alias.default, {"self": read}, is_view=True)
            same.add_result(written.shape, written.dtype)
            region.position = self._outer.position[node]
            region.add(Line(program.PLAIN, same, [read], [written]), node.backward)
        pairs.write()
