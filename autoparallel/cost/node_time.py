"""How long one node takes under one choice. The solver and the simulator both price it here."""

from __future__ import annotations

import math

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import compute_seconds, copy_seconds
from autoparallel.cost.moves import collective_cost
from autoparallel.graph.nodes import Node
from autoparallel.rules.choices import Menu
from autoparallel.sharding.route import ALL_REDUCE


def node_seconds(node: Node, menu: Menu, choice: int, cluster: Cluster) -> float:
    return compute_seconds(node, menu, choice, cluster) + _exchange_seconds(node, menu, choice, cluster)


def _exchange_seconds(node: Node, menu: Menu, choice: int, cluster: Cluster) -> float:
    """The small all-reduces by which an op shares its statistics."""
    rule = menu.rule
    axes = [axis for axis, (factor, _) in menu.splits[choice].items() if factor in rule.synced]
    if not axes:
        return 0.0
    nbytes = 4 * node.operands[0].numel / math.prod(rule.sizes[factor] for factor in rule.synced)
    costs = [collective_cost(ALL_REDUCE, axis, menu.mesh, cluster) for axis in axes]
    rounds = 1 if node.backward else 2
    # Taken apart around its collectives, the op also passes over its data twice more.
    passes = 2 * copy_seconds(node.operands[0].nbytes * menu.work[choice], cluster)
    return passes + rounds * sum(latency + nbytes * per_byte for latency, per_byte in costs)
