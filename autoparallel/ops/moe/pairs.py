"""Rewrite ops on pairs of a token and an expert, or of a token and a choice, as ops on rows.

Their rules must say that they can run on fewer tokens, and on one expert or choice. A row is then one such pair.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from autoparallel.ir.nodes import Node, Value, viewed
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ops.moe.program import PLAIN, Extent, Line
from autoparallel.ops.moe.region import Outer, Region, require
from autoparallel.ops.registry import rule_of
from autoparallel.ops.slots import Slot, may_split, shrinking, slot_of
from autoparallel.ops.stretches import Stretch
from compat import ops

aten = torch.ops.aten
Call: TypeAlias = Callable[..., Value]  # adds a node, given an op, its result's shape, and its arguments
# A value's marks say where it has each dimension of the tokens, and last where it has the experts or the choices.
Marks: TypeAlias = tuple[Stretch | None, ...]


class Marked(NamedTuple):
    """The marks of each operand and each result of a node."""

    operands: list[Marks]
    values: list[Marks]


def marks_through(node: Node, value: Value, marks: Marks) -> Marked | None:
    """Return the marks of all of a node's tensors, given those of one tensor that has every mark.

    Return None unless the op treats the elements along every marked stretch independently.
    """
    if node.is_boundary or node.scalars or node.manual or node.op is None:
        return None
    rule, found = rule_of(node), []
    dims = rule.operands[node.operands.index(value)] if value in node.operands else rule.results[value.index]
    for stretch in marks:
        slot: Slot | None = stretch and slot_of(rule, dims, stretch)
        if not (stretch and slot and may_split(node, rule, slot)):
            return None
        found.append(shrinking(node, rule, slot, stretch.size))
    return Marked(*(list(zip(*side, strict=True)) for side in zip(*(each[:2] for each in found), strict=True)))


class _Atoms(NamedTuple):
    """A shape whose dimensions are cut into atoms at its marks. `order` lists the marked atoms first."""

    shape: Shape
    sizes: list[int]
    order: list[int]
    marked: int

    @staticmethod
    def of(shape: Shape, marks: Sequence[Stretch | None]) -> _Atoms:
        stretches, sizes, places = [mark for mark in marks if mark], list[int](), {}
        for dim, size in enumerate(shape):
            done = 1
            for mark in sorted(mark for mark in stretches if mark.dim == dim):
                sizes += [mark.outer // done] * (mark.outer > done)
                places[mark], done = len(sizes), mark.outer * mark.size
                sizes.append(mark.size)
            sizes += [size // done] * (size > done)
        first = [places[mark] for mark in stretches]
        return _Atoms(shape, sizes, first + [at for at in range(len(sizes)) if at not in first], len(first))

    @property
    def rest(self) -> list[int]:
        return [self.sizes[at] for at in self.order[self.marked :]]


class Pairs:
    """Moves ops on `count` tokens, each with `second` experts or choices, into a region of routed experts.

    This class takes them to be choices. A subclass in `dense_rows.py` handles experts.
    """

    def __init__(self, region: Region, outer: Outer, count: int, second: int) -> None:
        self.region, self.outer, self.count, self.second = region, outer, count, second
        self.nodes: dict[Node, Marked] = {}
        self.marks: dict[Value, Marks] = {}  # the marks of the values that stay inside the region
        self._entered: dict[tuple[Value, Marks, bool], Value] = {}
        self._exits: list[tuple[Value, Marks, Value]] = []

    def is_wide(self, value: Value, marks: Marks) -> bool:
        """Return whether the value has more than one number for each pair."""
        return all(marks) and value.numel > self.count * self.second

    def flood(self, waiting: list[tuple[Node, Value, Marks]], edges: Container[Node] = ()) -> None:
        """Add the `waiting` nodes to the region, and then every node that makes or reads one of their wide values.

        Each node comes with one of its tensors and that tensor's marks. The search stops at `edges`.
        """
        while waiting:
            node, value, marks = waiting.pop()
            found = None if node in edges else marks_through(node, value, marks)
            require(node in edges or (found and self.nodes.get(node, found) == found and not rule_of(node).opaque))
            if found and node not in self.nodes:
                self.nodes[node] = found
                for each, own in zip((*node.operands, *node.values), (*found.operands, *found.values), strict=True):
                    require(each.is_static)
                    waiting += self.hold(each, own) if self.is_wide(each, own) else ()

    def hold(self, value: Value, marks: Marks) -> list[tuple[Node, Value, Marks]]:
        """Keep a value inside the region, and return the nodes at which `flood` goes on."""
        is_new = value not in self.marks
        require(self.marks.setdefault(value, marks) == marks)
        return [(node, value, marks) for node in (value.node, *self.outer.users[value]) if is_new]

    def write(self) -> None:
        self.region.covered.update(self.nodes)
        for node in sorted(self.nodes, key=self.outer.position.__getitem__):
            self.region.position, found = self.outer.position[node], self.nodes[node]
            pairs = list(zip(node.operands, found.operands, strict=True))
            require(all(self.marks.get(value, marks) == marks for value, marks in pairs))
            reads = [value if value in self.marks else self._enter(node, value, marks) for value, marks in pairs]
            self.region.add(Line(PLAIN, node, reads, node.values), node.backward)
            for value, marks in zip(node.values, found.values, strict=True):
                self.region.extents[value] = _extent(value.shape, marks)
                if value not in self.marks and self.outer.users[value]:
                    require(all(marks) or not (rule_of(node).addends or rule_of(node).local))
                    self._leave(value, marks)

    def finish(self) -> None:
        """Replace the values that leave the region with the fused nodes' results. Call this after `Region.fuse`."""
        for value, marks, inner in self._exits:
            result = self.region.results[value.node.backward][inner]
            self.region.replaced[value] = self._returned(value, marks, result) if any(marks) else result

    def to_slots(self, call: Call, numbers: Value) -> Value:
        """Convert a value with an entry for each pair to one with an entry for each slot."""
        return numbers

    def from_slots(self, call: Call, numbers: Value) -> Value:
        return numbers

    def outside(self, like: Node) -> Call:
        def call(op: Any, shape: Sequence[int], /, **args: Any) -> Value:
            sized = {"size": list(shape)} if op in (aten.view.default, aten.zeros.default) else {}
            return self.region.call(like, op, shape, args.get("dtype") or args["self"].dtype, **args, **sized)

        return call

    def _inside(self, like: Node, value: Value, op: Any, extent: Extent, **args: Any) -> Value:
        node = like.sibling("inner", ops.operator_name(op), op, {"self": value, **args}, ops.is_view(op))
        result = node.add_result(extent.shape, args.get("dtype") or value.dtype)
        self.region.extents[result] = extent
        self.region.add(Line(PLAIN, node, [value], [result]), like.backward)
        return result

    def _permuted(self, like: Node, value: Value, extent: Extent, order: list[int], into: Extent) -> Value:
        """Add lines to the region that view a value as `extent`, permute it, and view the result as `into`."""
        if _is_moving(extent.shape, order, extent.dim):
            value = self._inside(like, value, aten.view.default, extent, size=[])
            moved = Extent(
                tuple(extent.shape[at] for at in order), None if extent.dim is None else order.index(extent.dim)
            )
            value = self._inside(like, value, aten.permute.default, moved, dims=order)
        return self._inside(like, value, aten.view.default, into, size=[])

    def _has_tokens(self, marks: Marks) -> bool:
        require(all(marks[:-1]) or (not any(marks[:-1]) and (self.region.one_by_one or not marks[-1])))
        return bool(marks[0])

    def _enter(self, node: Node, value: Value, marks: Marks) -> Value:
        """Pass a value into the region, and return the value that stands for it inside.

        It travels with its marked dimensions first, and gets its own shape back inside. A value that was upcast from
        half precision travels in half precision.
        """
        half, has_tokens = self.region.halves[node.backward], self._has_tokens(marks)
        if not any(marks):
            half.shared += [value] * (value not in half.shared)
            return value
        if (value, marks, node.backward) not in self._entered:
            call, atoms, cast = self.outside(node), _Atoms.of(value.shape, marks), viewed(value).node
            given = _rearranged(call, value, atoms.sizes, atoms.order)
            given = self.to_slots(call, given) if all(marks) else given
            if has_tokens and _widens(cast):
                given = call(aten._to_copy.default, given.shape, self=given, dtype=cast["self"].dtype)
            inner = given = call(aten.view.default, [given.numel // math.prod(atoms.rest), *atoms.rest], self=given)
            extent = self.region.extents[given] = Extent((1, *atoms.rest), 0 if has_tokens else None)
            if has_tokens:
                half.tokens[given] = 1 if all(marks) else self.region.choices.numel // self.count
            else:
                half.stacks.append(given)
            if given.dtype != value.dtype:
                inner = self._inside(node, given, aten._to_copy.default, extent, dtype=value.dtype)
            spread = Extent((*[1] * atoms.marked, *atoms.rest), extent.dim)
            inner = self._permuted(node, inner, spread, _inverse(atoms.order), _extent(value.shape, marks))
            self._entered[value, marks, node.backward] = inner
        return self._entered[value, marks, node.backward]

    def _leave(self, value: Value, marks: Marks) -> None:
        node, atoms, inner = value.node, _Atoms.of(value.shape, marks), value
        half, has_tokens, (reader, *others) = (
            self.region.halves[node.backward],
            self._has_tokens(marks),
            self.outer.users[value],
        )
        if any(marks):
            sizes = tuple(1 if at in atoms.order[: atoms.marked] else size for at, size in enumerate(atoms.sizes))
            into = Extent((1, *atoms.rest), 0 if has_tokens else None)
            inner = self._permuted(
                node, value, Extent(sizes, atoms.order[0] if has_tokens else None), atoms.order, into
            )
        if has_tokens and not others and _widens(reader, backwards=True):
            inner = self._inside(node, inner, aten._to_copy.default, into, dtype=reader.result.dtype)
        if has_tokens:
            self.region.leave(inner, 1 if all(marks) else self.region.choices.numel // self.count, node.backward)
        else:
            (half.stack_sums if any(marks) else half.shared_sums).append(inner)
        self._exits.append((value, marks, inner))

    def _returned(self, value: Value, marks: Marks, result: Value) -> Value:
        call, atoms = self.outside(value.node), _Atoms.of(value.shape, marks)
        result = self.from_slots(call, result) if all(marks) else result
        result = _rearranged(call, result, [atoms.sizes[at] for at in atoms.order], _inverse(atoms.order))
        result = call(aten.view.default, value.shape, self=result)
        if result.dtype == value.dtype:
            return result
        self.region.replaced[self.outer.users[value][0].result] = result
        return call(aten._to_copy.default, value.shape, self=result, dtype=value.dtype)


def _widens(node: Node, backwards: bool = False) -> bool:
    """Return whether the node casts half precision to a wider float or, with `backwards`, the reverse."""
    dtypes = [node["self"].dtype, node.result.dtype][:: -1 if backwards else 1] if node.kind == "aten::_to_copy" else []
    return bool(dtypes) and dtypes[0] in (torch.float16, torch.bfloat16) and dtypes[1] in (torch.float32, torch.float64)


def _is_moving(sizes: Sequence[int], order: Sequence[int], growing: int | None = None) -> bool:
    moved = [at for at in order if sizes[at] > 1 or at == growing]
    return moved != sorted(moved)


def _rearranged(call: Call, value: Value, sizes: list[int], order: list[int]) -> Value:
    if not _is_moving(sizes, order):
        return value
    value = call(aten.view.default, sizes, self=value)
    return call(aten.permute.default, [sizes[at] for at in order], self=value, dims=order)


def _extent(shape: Shape, marks: Marks) -> Extent:
    """Return a value's extent, which has its shape for one token and one expert."""
    sizes = list(shape)
    for mark in filter(None, marks):
        sizes[mark.dim] //= mark.size
    return Extent(tuple(sizes), marks[0].dim if marks[0] else None)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(at) for at in range(len(order))]
