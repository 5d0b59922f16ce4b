"""Decide which nodes share one variable of the solver's problem."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from autoparallel.ir.nodes import HANDED, Node
from autoparallel.ir.sharding.layout import Layout
from autoparallel.ops.choices import StrategySet
from autoparallel.search.workload import Workload


@dataclass(frozen=True, eq=False)
class Binding:
    """The link from a variable to a node's choice: `choices[candidate]` is an index into `strategies`."""

    variable: int
    strategies: StrategySet
    choices: np.ndarray


def _followed(workload: Workload) -> dict[Node, tuple[Node, int, bool]]:
    """Return, for each view that may follow a neighbour, that node, its result or operand, and whether it is before."""
    found: dict[Node, tuple[Node, int, bool]] = {}
    for node in workload.graph.nodes:
        if node.is_view and not node.packed and node.result.numel == node.operands[0].numel:
            (operand,), users = node.operands, workload.graph.users[node.result]
            if node.result in workload.gradients:
                found |= {node: (operand.node, operand.index, True)} if operand in workload.gradients else {}
            elif len(users) == 1 and users[0].kind not in HANDED:
                found[node] = users[0], users[0].operands.index(node.result), False
    return found


class Variables:
    """The solver's variables, and each node's binding to one.

    Copies of a block share variables. A node that must repeat another's choice, or only views a tensor, has no variable
    of its own.
    """

    def __init__(
        self,
        workload: Workload,
        strategy_sets: Mapping[Node, StrategySet],
        masks: Mapping[Node, np.ndarray],
        tie_blocks: bool,
    ) -> None:
        self.workload, self.strategy_sets, self.masks = workload, strategy_sets, masks
        self.twins = workload.segments.twins if tie_blocks else {}
        self._followed = workload.remembered(_followed, lambda: _followed(workload))
        self.sizes: list[int] = []
        self.bindings: dict[Node, Binding] = {}
        self._known: dict[Hashable, Binding | None] = {}
        for node in workload.graph.nodes:
            self._bind(node)
        # The nodes that need pricing, and how many each stands for.
        self.counts = workload.bodies.counts(workload.bodies.repeats(self.bindings.__getitem__))

    def _bind(self, node: Node) -> Binding:
        if node not in self.bindings:
            self.bindings[node] = self._led(node) or self._viewed(node) or self._own(node)
        return self.bindings[node]

    def _own(self, node: Node) -> Binding:
        strategies, mask = self.strategy_sets[node], self.masks.get(node)
        key = (self.twins.get(node, node), strategies, None if mask is None else mask.tobytes())
        binding = self._known.get(key)
        if binding is None:
            choices = np.arange(len(strategies.choices)) if mask is None else np.flatnonzero(mask)
            binding = self._known[key] = Binding(len(self.sizes), strategies, choices)
            self.sizes.append(len(choices))
        return binding

    def _led(self, node: Node) -> Binding | None:
        if node.leader is None:
            return None
        leader, strategies = self._bind(node.leader), self.strategy_sets[node]
        if (leader, strategies) not in self._known:
            self._known[leader, strategies] = Binding(leader.variable, strategies, leader.choices)
        return self._known[leader, strategies]

    def _viewed(self, node: Node) -> Binding | None:
        """Return a binding that makes a view follow its neighbour's variable, or None if it needs its own.

        A move costs the same on either side of a view. So it is made before the view, or after it on the way to a
        parameter's gradient.
        """
        if node not in self._followed or node in self.masks:
            return None
        (neighbour, at, is_before), strategies = self._followed[node], self.strategy_sets[node]
        other = self._bind(neighbour)
        if is_before:
            return self._matched(other, other.strategies.result_layouts[at], strategies, strategies.operand_layouts[0])
        return self._matched(other, other.strategies.operand_layouts[at], strategies, strategies.result_layouts[0])

    def _matched(
        self, other: Binding, theirs: tuple[Layout, ...], strategies: StrategySet, ours: tuple[Layout, ...]
    ) -> Binding | None:
        key = (other, id(theirs), strategies, id(ours))
        if key not in self._known:
            by_layout = {layout: choice for choice, layout in reversed(list(enumerate(ours)))}
            choices = [by_layout.get(theirs[choice], -1) for choice in other.choices]
            self._known[key] = None if -1 in choices else Binding(other.variable, strategies, np.array(choices))
        return self._known[key]
