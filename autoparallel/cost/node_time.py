"""How long one node takes under one choice. The solver and the simulator both price it here."""

from __future__ import annotations

import math

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import compute_seconds, copy_seconds
from autoparallel.cost.moves import collective_cost
from autoparallel.graph.nodes import Node
from autoparallel.rules.choices import Menu
from autoparallel.sharding.route import ALL_REDUCE


def own_seconds(node: Node, menu: Menu, choice: int, cluster: Cluster) -> float:
    """Taken apart around its exchanges, an op passes over its data twice more."""
    passes = 2 * copy_seconds(node.operands[0].nbytes * menu.work[choice], cluster) if menu.exchanges[choice] else 0
    return compute_seconds(node, menu, choice, cluster) + passes


def statistics_nbytes(node: Node, menu: Menu) -> int:
    """Of each all-reduce by which an op shares its statistics."""
    return 4 * node.operands[0].numel // math.prod(menu.rule.sizes[factor] for factor in menu.rule.synced)


def node_seconds(node: Node, menu: Menu, choice: int, cluster: Cluster) -> float:
    costs = [collective_cost(ALL_REDUCE, (axis,), menu.mesh, cluster) for axis in menu.exchanges[choice]]
    exchanging = sum(latency + statistics_nbytes(node, menu) * per_byte for latency, per_byte in costs)
    return own_seconds(node, menu, choice, cluster) + exchanging
