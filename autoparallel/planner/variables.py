"""Which nodes share one variable of the problem."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from autoparallel.graph.nodes import HANDED, Node
from autoparallel.planner.workload import Workload
from autoparallel.rules.choices import Menu
from autoparallel.sharding.layout import Layout


@dataclass(frozen=True, eq=False)
class Binding:
    """How a node reads its choice off a variable: `choices[label]` is an index into `menu`."""

    variable: int
    menu: Menu
    choices: np.ndarray


class Variables:
    """Copies of a block share variables. A node that must repeat another's choice, or only views a tensor, has none."""

    def __init__(
        self, workload: Workload, menus: Mapping[Node, Menu], masks: Mapping[Node, np.ndarray], tie_blocks: bool
    ) -> None:
        self.workload, self.menus, self.masks = workload, menus, masks
        self.twins = workload.segments.twins if tie_blocks else {}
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
        menu, mask = self.menus[node], self.masks.get(node)
        key = (self.twins.get(node, node), menu, None if mask is None else mask.tobytes())
        binding = self._known.get(key)
        if binding is None:
            choices = np.arange(len(menu.choices)) if mask is None else np.flatnonzero(mask)
            binding = self._known[key] = Binding(len(self.sizes), menu, choices)
            self.sizes.append(len(choices))
        return binding

    def _led(self, node: Node) -> Binding | None:
        if node.leader is None:
            return None
        leader, menu = self._bind(node.leader), self.menus[node]
        return self._known.setdefault((leader, menu), Binding(leader.variable, menu, leader.choices))

    def _viewed(self, node: Node) -> Binding | None:
        """A move costs the same on either side of a view: make it before, or on the way to a gradient after."""
        if not node.is_view or node.packed or node in self.masks or node.result.numel != node.operands[0].numel:
            return None
        menu, (operand,), users = self.menus[node], node.operands, self.workload.graph.users[node.result]
        if node.result in self.workload.gradients:
            if operand not in self.workload.gradients:
                return None
            other = self._bind(operand.node)
            return self._matched(other, other.menu.result_layouts[operand.index], menu, menu.operand_layouts[0])
        if len(users) != 1 or users[0].kind in HANDED:
            return None
        other = self._bind(users[0])
        wanted = other.menu.operand_layouts[users[0].operands.index(node.result)]
        return self._matched(other, wanted, menu, menu.result_layouts[0])

    def _matched(
        self, other: Binding, theirs: tuple[Layout, ...], menu: Menu, ours: tuple[Layout, ...]
    ) -> Binding | None:
        key = (other, id(theirs), menu, id(ours))
        if key not in self._known:
            by_layout = {layout: choice for choice, layout in reversed(list(enumerate(ours)))}
            choices = [by_layout.get(theirs[choice], -1) for choice in other.choices]
            self._known[key] = None if -1 in choices else Binding(other.variable, menu, np.array(choices))
        return self._known[key]
