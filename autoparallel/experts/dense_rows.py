"""Find experts in their dense form: every expert works on every token, and gates keep the results that were chosen.

An expert need only see its own tokens if the ops treat each token and each expert apart, and all that leaves them has
been multiplied by a gate, or is only read where the gates are not zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autoparallel.experts.gates import Gates, Marked, Marks, keeps_zeros, marks_through
from autoparallel.experts.program import PLAIN, Extent, Line
from autoparallel.experts.region import Outer, Region, require
from autoparallel.graph.nodes import Node, Value
from autoparallel.rules.registry import rule_of
from autoparallel.rules.stretches import Stretch
from autoparallel.sharding.layout import Shape
from compat import ops

aten = torch.ops.aten
_Call = Callable[..., Value]  # of an op, its result's shape, and its arguments


class _Atoms(NamedTuple):
    """A shape cut where its marks are. `order` has the marked atoms first."""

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


class DenseRows:
    """Raises NotExpertsError unless `pick` chooses among experts that all work on every token."""

    def __init__(self, pick: Node, outer: Outer) -> None:
        scores, choices = pick["self"], pick.values[-1]
        require(scores.ndim > 1 and scores.is_static and pick.args.get("dim") in (-1, scores.ndim - 1))
        tokens, experts = tuple(size for size in scores.shape[:-1] if size > 1), scores.shape[-1]
        require(tokens and choices.numel < scores.numel)
        self._outer, self._gates, self._choices = outer, Gates(choices, tokens, experts, outer), choices
        self._count, self._per_token = math.prod(tokens), choices.numel // math.prod(tokens)
        self._nodes: dict[Node, Marked] = {}
        self._marks: dict[Value, Marks] = {}  # of the values that stay inside
        self._flood()
        nodes = sorted(self._nodes, key=outer.position.__getitem__)
        products = [node for node in nodes if not node.backward and rule_of(node).flops]
        require(products)
        self.region = region = Region(choices, experts, one_by_one=True)
        region.choices = self._outside(products[0])(aten.view.default, [choices.numel], self=choices)
        region.covered.update(nodes)
        self._entered: dict[tuple[Value, Marks, bool], Value] = {}
        self._exits: list[tuple[Value, Marks, Value]] = []
        self._zeros: set[Value] = set()
        for node in nodes:
            self._write(node, self._nodes[node])
        require(region.halves[0].rows and region.halves[0].stacks)
        region.fuse(products[0], self._per_token)
        for value, marks, inner in self._exits:
            region.replaced[value] = self._returned(value, marks, region.results[value.node.backward][inner])

    def _is_wide(self, value: Value, marks: Marks) -> bool:
        return all(marks) and value.numel > self._gates.numel and value not in self._gates.marks

    def _flood(self) -> None:
        """From the ops in which a gate meets wider values, to all that make or read such values."""
        waiting = []
        for gate, marks in self._gates.marks.items():
            for user in self._outer.users[gate] if gate.numel == self._gates.numel else ():
                found = marks_through(user, gate, marks)
                is_widened = found and any(map(self._is_wide, user.values, found.values))
                is_product = found and rule_of(user).flops and any(map(self._is_wide, user.operands, found.operands))
                waiting += [(user, gate, marks)] * bool((is_widened or is_product) and not user.backward)
        while waiting:
            node, value, marks = waiting.pop()
            found = marks_through(node, value, marks)
            require(found and self._nodes.get(node, found) == found and not rule_of(node).opaque)
            if found and node not in self._nodes:
                self._nodes[node] = found
                for each, own in zip((*node.operands, *node.values), (*found.operands, *found.values), strict=True):
                    require(each.is_static)
                    if self._is_wide(each, own) and each not in self._marks:
                        self._marks[each] = own
                        waiting += [(other, each, own) for other in (each.node, *self._outer.users[each])]

    def _write(self, node: Node, found: Marked) -> None:
        pairs = list(zip(node.operands, found.operands, strict=True))
        require(all(self._marks.get(value, marks) == marks for value, marks in pairs))
        reads = [value if value in self._marks else self._enter(node, value, marks) for value, marks in pairs]
        self.region.add(Line(PLAIN, node, reads, node.values), node.backward)
        is_gated = keeps_zeros(node, [x in self._zeros or self._gates.marks.get(x) == marks for x, marks in pairs])
        for value, marks in zip(node.values, found.values, strict=True):
            self.region.extents[value] = _extent(value.shape, marks)
            self._zeros.update([value] * is_gated)
            if value not in self._marks and self._outer.users[value]:
                rule = rule_of(node)
                require(all(marks) or (is_gated and not (rule.addends or rule.local)))
                if all(marks) and not is_gated:
                    self._gates.require_read_where_chosen(value, marks)
                self._leave(value, marks)

    def _outside(self, like: Node) -> _Call:
        def call(op: Any, shape: Sequence[int], /, **args: Any) -> Value:
            sized = {"size": list(shape)} if op in (aten.view.default, aten.zeros.default) else {}
            return self.region.call(like, op, shape, args.get("dtype") or args["self"].dtype, **args, **sized)

        return call

    def _inside(self, like: Node, value: Value, op: Any, extent: Extent, **args: Any) -> Value:
        node = like.sibling("inner", ops.operator_name(op), op, {"self": value, **args}, is_view=True)
        result = node.add_result(extent.shape, value.dtype)
        self.region.extents[result] = extent
        self.region.add(Line(PLAIN, node, [value], [result]), like.backward)
        return result

    def _permuted(self, like: Node, value: Value, extent: Extent, order: list[int], into: Extent) -> Value:
        """Inside: seen as `extent`, permuted, and seen as `into`."""
        value = self._inside(like, value, aten.view.default, extent, size=[])
        moved = Extent(tuple(extent.shape[at] for at in order), None if extent.dim is None else order.index(extent.dim))
        value = self._inside(like, value, aten.permute.default, moved, dims=order)
        return self._inside(like, value, aten.view.default, into, size=[])

    def _enter(self, node: Node, value: Value, marks: Marks) -> Value:
        """Tokens, a stack or gates get their marked dimensions first, and inside go back to the shape that they had."""
        half, has_tokens = self.region.halves[node.backward], _has_tokens(marks)
        if not any(marks):
            half.shared += [value] * (value not in half.shared)
            return value
        if (value, marks, node.backward) not in self._entered:
            call, atoms = self._outside(node), _Atoms.of(value.shape, marks)
            given = call(aten.view.default, atoms.sizes, self=value)
            given = call(aten.permute.default, [atoms.sizes[at] for at in atoms.order], self=given, dims=atoms.order)
            if all(marks):
                index = self._by_token(call)
                given = call(aten.view.default, [self._count, self.region.experts], self=given)
                given = call(aten.gather.default, index.shape, self=given, dim=1, index=index)
            leading = given.numel // math.prod(atoms.rest)
            given = call(aten.view.default, [leading, *atoms.rest], self=given)
            dim = 0 if has_tokens else None
            self.region.extents[given] = Extent((1, *atoms.rest), dim)
            if has_tokens:
                half.tokens[given] = 1 if all(marks) else self._per_token
            else:
                half.stacks.append(given)
            spread = Extent((*[1] * atoms.marked, *atoms.rest), dim)
            inner = self._permuted(node, given, spread, _inverse(atoms.order), _extent(value.shape, marks))
            self._entered[value, marks, node.backward] = inner
        return self._entered[value, marks, node.backward]

    def _leave(self, value: Value, marks: Marks) -> None:
        half, atoms, inner = self.region.halves[value.node.backward], _Atoms.of(value.shape, marks), value
        if any(marks):
            sizes = tuple(1 if at in atoms.order[: atoms.marked] else size for at, size in enumerate(atoms.sizes))
            dims = (atoms.order[0], 0) if _has_tokens(marks) else (None, None)
            inner = self._permuted(
                value.node, value, Extent(sizes, dims[0]), atoms.order, Extent((1, *atoms.rest), dims[1])
            )
        (half.rows if _has_tokens(marks) else half.stack_sums if any(marks) else half.shared_sums).append(inner)
        self._exits.append((value, marks, inner))

    def _by_token(self, call: _Call) -> Value:
        return call(aten.view.default, [self._count, self._per_token], self=self._choices)

    def _returned(self, value: Value, marks: Marks, result: Value) -> Value:
        if not any(marks):
            return result
        call, atoms = self._outside(value.node), _Atoms.of(value.shape, marks)
        if _has_tokens(marks):
            result = call(aten.view.default, [self._count, self._per_token, *atoms.rest], self=result)
        if all(marks):
            zeros = call(aten.zeros.default, [self._count, self.region.experts], dtype=value.dtype)
            result = call(aten.scatter.src, zeros.shape, self=zeros, dim=1, index=self._by_token(call), src=result)
        elif _has_tokens(marks):
            result = call(aten.sum.dim_IntList, [self._count, *atoms.rest], self=result, dim=[1], keepdim=False)
        result = call(aten.view.default, [atoms.sizes[at] for at in atoms.order], self=result)
        result = call(aten.permute.default, atoms.sizes, self=result, dims=_inverse(atoms.order))
        return call(aten.view.default, value.shape, self=result)


def _has_tokens(marks: Marks) -> bool:
    require(all(marks[:-1]) or not any(marks[:-1]))
    return bool(marks[0])


def _extent(shape: Shape, marks: Marks) -> Extent:
    """For one token of one expert."""
    sizes = list(shape)
    for mark in filter(None, marks):
        sizes[mark.dim] //= mark.size
    return Extent(tuple(sizes), marks[0].dim if marks[0] else None)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(at) for at in range(len(order))]
