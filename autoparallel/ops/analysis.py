"""Find the strategies of every node of a graph on one mesh."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

from autoparallel.ir.bodies import Shortened
from autoparallel.ir.kinds import OWN_TERM
from autoparallel.ir.nodes import HANDED, SHARE, Graph, Node, Value
from autoparallel.ir.per_rank import shared_nodes
from autoparallel.ir.sharding.layout import MeshShape, within_stage
from autoparallel.ops.choices import ENTIRE, AxisWork, Choice, Part, StrategySet, enumerate_choices
from autoparallel.ops.factors import find_parts
from autoparallel.ops.registry import rule_of
from autoparallel.ops.rule import Rule


class Analysis:
    """The rules of a graph's nodes and the parts that they may split, which hold for any mesh.

    No op is split over `stage_axis`, the axis of a pipeline's stages.
    """

    def __init__(
        self, graph: Graph, short: Shortened | None = None, stage_axis: int | None = None, per_rank: bool = False
    ) -> None:
        self._shared = shared_nodes(graph) if per_rank else None
        self.graph, self._stage_axis = graph, stage_axis
        self._last: tuple[Hashable, dict[Node, StrategySet]] | None = None
        by_signature: dict[str, Rule] = {}
        self.rules: dict[Node, Rule] = {}
        for node, signature in graph.signatures.items():
            if signature not in by_signature:
                by_signature[signature] = rule_of(node)
            self.rules[node] = by_signature[signature]
        if short is None:
            self.parts = find_parts(graph, self.rules)
        else:
            parts = find_parts(short.graph, {node: self.rules[short.originals[node]] for node in short.graph.nodes})
            self.parts = {node: parts[typical] for node, typical in short.standing_for.items()}
        returned = [values[0] for values in graph.module_outputs.values() if values]
        self.pinnable = {value.node for value in returned}
        self.pinnable |= {user for value in returned for user in graph.users[value] if user.kind == SHARE}

    def fallbacks(self) -> dict[str, list[Node]]:
        """Return the nodes that run on whole tensors because they have no rule, grouped by op."""
        found: dict[str, list[Node]] = {}
        for node, rule in self.rules.items():
            if rule.fallback:
                found.setdefault(node.kind, []).append(node)
        return found

    def strategy_sets(self, mesh: MeshShape, joined_axes: tuple[int, ...] = ()) -> dict[Node, StrategySet]:
        """Return each node's strategies on `mesh`. In all of them, each of `joined_axes` copies the axis before it."""
        if self._last is None or self._last[0] != (mesh, joined_axes):
            self._last = (mesh, joined_axes), self._strategy_sets(mesh, joined_axes)
        return self._last[1]

    @cached_property
    def _kinds(self) -> list[int]:
        """For each node, a number that it shares with those whose strategies differ only by their operands'."""
        numbers: dict[Hashable, int] = {}
        traits = (
            (self.rules[x], self.parts[x], self._is_pinnable(x), self._is_own(x), x.differentiates)
            for x in self.graph.nodes
        )
        return [numbers.setdefault(each, len(numbers)) for each in traits]

    def _is_pinnable(self, node: Node) -> bool:
        return node in self.pinnable and (node.is_view or node.kind == SHARE)

    def _is_own(self, node: Node) -> bool:
        """Return whether each rank has values of its own."""
        return self._shared is not None and node not in self._shared

    def _strategy_sets(self, mesh: MeshShape, joined_axes: tuple[int, ...]) -> dict[Node, StrategySet]:
        strategy_sets: dict[Node, StrategySet] = {}
        cache: dict[Hashable, StrategySet] = {}
        by_kind: dict[Hashable, StrategySet] = {}
        pending: set[Value] = set()

        def find(node: Node, groups: tuple[int, ...]) -> StrategySet:
            rule, parts = self.rules[node], self.parts[node]
            if self._is_pinnable(node):
                parts += _entire_parts(rule, parts, mesh)
            if self._is_own(node):
                parts, groups = (), ()
            key = (rule, strategy_sets[node.leader]) if node.leader else (rule, parts, groups, self.parts[node])
            if key not in cache:
                homing = [part._replace(goes_home=True) for part in parts if rule.homes and part.factor == rule.sends]
                offered: list[AxisWork] = [*parts, *homing, *groups]
                choices = (
                    strategy_sets[node.leader].choices
                    if node.leader
                    else self._choices(node, offered, mesh, joined_axes)
                )
                cache[key] = StrategySet(rule, choices, mesh, self.parts[node])
            return cache[key]

        for node, kind in zip(self.graph.nodes, self._kinds, strict=True):
            key = kind, node.leader and strategy_sets[node.leader], *map(pending.__contains__, node.operands)
            if (strategies := by_kind.get(key)) is None:
                strategies = by_kind[key] = find(node, _open_groups(node, self.rules[node], pending))
            strategy_sets[node] = strategies
            if True in strategies.may_pend and not node.is_boundary:
                pending.update(filter(None, itertools.compress(node.results, strategies.may_pend)))
        return strategy_sets

    def _choices(
        self, node: Node, offered: Sequence[AxisWork], mesh: MeshShape, joined_axes: Sequence[int]
    ) -> Sequence[Choice]:
        rule = self.rules[node]
        if node.kind == OWN_TERM:
            return [(0,) * len(mesh)]
        if rule.fixed:
            return [tuple(_fixed_step(step, rule.sizes) for step in rule.fixed)]
        if not node.is_boundary:
            return enumerate_choices(rule, offered, within_stage(mesh, self._stage_axis), joined_axes)
        # Users may place a DTensor as they like, even where that leaves shards empty.
        steps: list[AxisWork] = [None]
        if node.kind in ("parameter", "input", *HANDED):
            steps += [Part(factor, 1, size) for factor, size in rule.sizes.items() if factor not in rule.whole]
        return list(itertools.product(steps + [0] * bool(rule.pending_side), repeat=len(mesh)))


def _entire_parts(rule: Rule, parts: Sequence[Part], mesh: MeshShape) -> tuple[Part, ...]:
    """Return extra parts that span whole factors, for a module's output.

    A user may pin that output to `Shard(dim)`, even though this cuts across the parts that reshapes reveal.
    """
    outermost = {part.factor: part.size for part in parts if part.outer == 1}
    return tuple(
        Part(factor, 1, size, ENTIRE)
        for factor, size in rule.sizes.items()
        if factor not in rule.whole and outermost.get(factor, 1) < size
        if any(outermost.get(factor, 1) % ranks for ranks in mesh)
    )


def _fixed_step(step: str | None, sizes: Mapping[str, int]) -> AxisWork:
    return None if step is None else 0 if step == "+" else Part(step, 1, sizes[step])


def _open_groups(node: Node, rule: Rule, pending: set[Value]) -> tuple[int, ...]:
    """Return the indices of the rule's linear groups that a pending sum can reach.

    In forward all operands of a group must be able to be pending. For gradients one is enough, so that they are
    accumulated even if only some are pending.
    """
    enough = any if node.differentiates else all
    return tuple(at for at, group in enumerate(rule.linear) if enough(node.operands[i] in pending for i in group))
