"""How long one node takes under one choice. The solver and the simulator both price it here."""

from __future__ import annotations

import math

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import compute_seconds, copy_seconds
from autoparallel.cost.masked import tiled
from autoparallel.cost.moves import Interlude, collective_cost
from autoparallel.cost.routed import routed_price
from autoparallel.graph.kinds import ROUTED
from autoparallel.graph.nodes import Node
from autoparallel.rules.choices import Menu
from autoparallel.sharding.route import ALL_REDUCE, ALL_TO_ALL


def node_price(
    node: Node, menu: Menu, choice: int, cluster: Cluster, is_for_state: bool = False
) -> tuple[float, list[Interlude]]:
    """The seconds of its own work, and the collectives that it runs."""
    if node.kind in ROUTED:
        return routed_price(node, menu, choice, cluster, is_for_state)
    seconds = compute_seconds(node, menu, choice, cluster)
    if axes := menu.exchanges[choice]:
        # Taken apart around its exchanges, an op passes over its data twice more.
        passes = 2 * copy_seconds(node.operands[0].nbytes * menu.work[choice], cluster)
        statistics = 4 * node.operands[0].numel // math.prod(menu.rule.sizes[factor] for factor in menu.rule.synced)
        return seconds + passes, [Interlude(ALL_REDUCE, (axis,), statistics) for axis in axes]
    masked = tiled(node, menu, choice, cluster) if menu.circles[choice] else None
    if masked and (lent := masked.lent_nbytes()):
        # A loan goes to another rank whole, where an even all-to-all keeps a share at home.
        sizes = [lent * (3 if node.backward else 1), lent]
        wire = [nbytes * masked.ranks // (masked.ranks - 1) for nbytes in sizes]
        copies = copy_seconds(sum(sizes) + node["q"].nbytes * menu.work[choice], cluster) + 3 * cluster.launch_seconds
        return seconds + copies, [Interlude(ALL_TO_ALL, menu.circles[choice], nbytes) for nbytes in wire]
    return seconds, []


def node_seconds(node: Node, menu: Menu, choice: int, cluster: Cluster) -> float:
    seconds, exchanges = node_price(node, menu, choice, cluster)
    for kind, axes, nbytes, beside in exchanges:
        latency, per_byte = collective_cost(kind, axes, menu.mesh, cluster)
        flight = latency + nbytes * per_byte
        seconds += max(flight, cluster.together(beside, flight)) - beside
    return seconds
