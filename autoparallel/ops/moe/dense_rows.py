"""Find experts in their dense form: every expert works on every token, and gates keep the results that were chosen.

An expert need only see its own tokens if the ops treat each token and each expert independently, and every value that
leaves them has been multiplied by a gate, or is only read where the gates are not zero.
"""

from __future__ import annotations

import math

import torch

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.moe.gates import Gates, keeps_zeros
from autoparallel.ops.moe.pairs import Call, Marks, Pairs, marks_through
from autoparallel.ops.moe.region import Outer, Region, require
from autoparallel.ops.registry import rule_of

aten = torch.ops.aten


def dense_experts(pick: Node, outer: Outer) -> Region:
    """Return the region of the experts that `pick` chooses among.

    Raise NotExpertsError unless it chooses among experts that all work on every token.
    """
    scores, choices = pick["self"], pick.values[-1]
    require(scores.ndim > 1 and scores.is_static and pick.args.get("dim") in (-1, scores.ndim - 1))
    tokens, experts = tuple(size for size in scores.shape[:-1] if size > 1), scores.shape[-1]
    require(tokens and choices.numel < scores.numel)
    region = Region(choices, experts, one_by_one=True)
    pairs = _Chosen(region, outer, Gates(choices, tokens, experts, outer))
    pairs.flood(pairs.seeds())
    nodes = sorted(pairs.nodes, key=outer.position.__getitem__)
    products = [node for node in nodes if not node.backward and rule_of(node).flops]
    require(products)
    pairs.require_gated(nodes)
    region.choices = pairs.outside(products[0])(aten.view.default, [choices.numel], self=choices)
    pairs.write()
    require(region.halves[0].rows and region.halves[0].stacks)
    region.fuse(products[0], choices.numel // pairs.count)
    pairs.finish()
    region.require_convex(outer)
    return region


class _Chosen(Pairs):
    """Pairs of a token and an expert, of which only those that were chosen become rows."""

    def __init__(self, region: Region, outer: Outer, gates: Gates) -> None:
        super().__init__(region, outer, math.prod(gates.tokens), gates.experts)
        self._gates = gates

    def is_wide(self, value: Value, marks: Marks) -> bool:
        return super().is_wide(value, marks) and value not in self._gates.marks

    def seeds(self) -> list[tuple[Node, Value, Marks]]:
        """Return the ops in which a gate meets a value with several numbers per pair. The search starts from them."""
        found = []
        for gate, marks in self._gates.marks.items():
            for user in self.outer.users[gate] if gate.numel == self._gates.numel else ():
                if not user.backward and (marked := marks_through(user, gate, marks)):
                    is_product = rule_of(user).flops and any(map(self.is_wide, user.operands, marked.operands))
                    found += [(user, gate, marks)] * (is_product or any(map(self.is_wide, user.values, marked.values)))
        return found

    def require_gated(self, nodes: list[Node]) -> None:
        zeros: set[Value] = set()
        for node in nodes:
            operands = zip(node.operands, self.nodes[node].operands, strict=True)
            if keeps_zeros(node, [x in zeros or self._gates.marks.get(x) == marks for x, marks in operands]):
                zeros.update(node.values)
                continue
            for value, marks in zip(node.values, self.nodes[node].values, strict=True):
                if value not in self.marks and self.outer.users[value]:
                    require(all(marks))
                    self._gates.require_read_where_chosen(value, marks)

    def _index(self, call: Call) -> Value:
        choices = self.region.choices
        return call(aten.view.default, [self.count, choices.numel // self.count], self=choices)

    def to_slots(self, call: Call, numbers: Value) -> Value:
        index, table = self._index(call), call(aten.view.default, [self.count, self.second], self=numbers)
        return call(aten.gather.default, index.shape, self=table, dim=1, index=index)

    def from_slots(self, call: Call, numbers: Value) -> Value:
        index, zeros = self._index(call), call(aten.zeros.default, [self.count, self.second], dtype=numbers.dtype)
        written = call(aten.view.default, index.shape, self=numbers)
        return call(aten.scatter.src, zeros.shape, self=zeros, dim=1, index=index, src=written)
