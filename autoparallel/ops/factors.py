"""Carry the factors that reshapes reveal through the graph, so that `mm` can split the `s` of its `(b s)` rows."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

from networkx.utils import UnionFind

from autoparallel.ir.nodes import TAKE_PART, Graph, Node
from autoparallel.ops.choices import Part
from autoparallel.ops.rule import Rule

_BATCH, _AVOID = "batch", "avoid"
_BATCH_FACTORS = {"input": ("d0",), TAKE_PART: ("ways", "few")}
_MAX_PARTS = 6


class _Length:
    """The known cuts and marks of a length that many dimensions share.

    A cut at position p views the length as (p, rest).
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.cuts = {1, size}
        self.marks: set[tuple[str, int, int]] = set()

    def learn(self, other: _Length, scale: float) -> bool:
        """Copy the cuts and marks of `other`, whose position p is our p * scale. Return whether any were new."""
        before = len(self.cuts), len(self.marks)
        for position in sorted(other.cuts):
            cut = round(position * scale)
            exact = abs(position * scale - cut) < 1e-9 * max(cut, 1)
            if exact and 1 < cut < self.size and all(cut % old == 0 or old % cut == 0 for old in self.cuts):
                self.cuts.add(cut)
        for mark, start, stop in other.marks:
            low, high = max(1, round(start * scale)), min(self.size, round(stop * scale))
            if low < high and low in self.cuts and high in self.cuts:
                self.marks.add((mark, low, high))
        return before != (len(self.cuts), len(self.marks))

    def marked(self, mark: str, low: int, high: int) -> bool:
        return any(kind == mark and start <= low and high <= stop for kind, start, stop in self.marks)


def find_parts(graph: Graph, rules: Mapping[Node, Rule]) -> dict[Node, tuple[Part, ...]]:
    """Return, for each node, the parts of its factors that are worth splitting."""
    same = UnionFind()
    anchors: dict[Node, dict[str, Hashable]] = {}
    products: list[tuple[tuple[Any, int], Node, tuple[str, ...]]] = []
    for node in graph.nodes:
        rule, anchor = rules[node], anchors.setdefault(node, {})
        for value, dims in zip((*node.operands, *node.results), (*rule.operands, *rule.results), strict=True):
            for dim, factors in enumerate(dims):
                factors = tuple(factor for factor in factors if rule.sizes[factor] != 1)
                if len(factors) > 1:
                    products.append(((value, dim), node, factors))
                elif factors and anchor.setdefault(factors[0], (value, dim)) != (value, dim):
                    same.union(anchor[factors[0]], (value, dim))
    lengths: dict[Hashable, _Length] = {}

    def length(key: Hashable, size: int) -> _Length:
        root = same[key]
        return lengths.get(root) or lengths.setdefault(root, _Length(size))

    def factor_length(node: Node, factor: str) -> _Length:
        return length(anchors[node].get(factor, (node, factor)), rules[node].sizes[factor])

    links: dict[tuple[_Length, _Length, int], None] = {}
    for (value, dim), node, factors in products:
        outer = 1
        for factor in factors:
            links[length((value, dim), value.shape[dim]), factor_length(node, factor), outer] = None
            outer *= rules[node].sizes[factor]
    for node in graph.nodes:
        marked = [(_BATCH, factor) for factor in _BATCH_FACTORS.get(node.kind, ())]
        marked += [(_AVOID, factor) for factor in rules[node].avoid]
        for mark, factor in marked:
            if factor in rules[node].sizes:
                factor_length(node, factor).marks.add((mark, 1, rules[node].sizes[factor]))
    changed = True
    while changed:
        changed = False
        for product, factor_of, outer in links:
            if product.size and factor_of.size:
                changed |= product.learn(factor_of, outer) | factor_of.learn(product, 1 / outer)
    cache: dict[Hashable, tuple[Part, ...]] = {}
    parts = {}
    for node in graph.nodes:
        rule = rules[node]
        free = [name for name, size in rule.sizes.items() if size > 1 and name not in rule.whole]
        known = tuple((factor, factor_length(node, factor)) for factor in free)
        if (rule, known) not in cache:
            cache[rule, known] = _parts(rule, known)
        parts[node] = cache[rule, known]
    return parts


def _parts(rule: Rule, known: tuple[tuple[str, _Length], ...]) -> tuple[Part, ...]:
    parts = []
    for factor, length in known:
        for ordinal, (low, high) in enumerate(itertools.pairwise(sorted(length.cuts))):
            # An op that needs its shard's offset needs the shard in one piece.
            if not length.marked(_AVOID, low, high) and (ordinal == 0 or factor not in rule.indexed):
                parts.append(Part(factor, low, high // low, ordinal, length.marked(_BATCH, low, high)))
    best = sorted(parts, key=lambda part: (not part.is_batch, -part.size))[:_MAX_PARTS]
    return tuple(part for part in parts if part in best)
