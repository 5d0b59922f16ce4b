"""Estimate how uneven the routing of tokens to experts may be before a plan runs out of memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Set

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.memory import local_nbytes
from autoparallel.ir.nodes import Graph, Node
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.moe.cost import Load, routed_workspace
from autoparallel.ops.moe.kinds import EXPERTS, EXPERTS_BACKWARD
from autoparallel.ops.moe.rules import IMBALANCE
from autoparallel.plans.details import Imbalance


def imbalance_details(
    graph: Graph, op_of: Callable[[Node], ShardedOp], recomputed: Set[Node], cluster: Cluster, flying: float, spare: int
) -> dict[str, Imbalance]:
    """Return the imbalance that a plan is priced for and has room for, or nothing if no token is sent.

    A rank keeps the activations of `flying` forwards at once, and has `spare` bytes left at its peak. All memory that
    grows with a rank's rows is taken to be alive at that peak.
    """
    ops = [op_of(node) for kind in (EXPERTS, EXPERTS_BACKWARD) for node in graph.of_kind(kind)]
    if not (ops := [op for op in ops if op.strategies.group_axes[op.choice]]):
        return {}
    lasting = passing = worst = 0.0
    for op in ops:
        node, load = op.node, Load.of(op)
        state = node["kept"] if node.backward else node.values[-1]
        maker, is_redone = op_of(state.node), state.node in recomputed
        kept = local_nbytes(state, maker.strategies.result_layouts[state.index][maker.choice], op.strategies.mesh)
        lasting += kept * (not node.backward and not is_redone) * flying
        passing = max(passing, kept * is_redone + routed_workspace(op, cluster))
        worst = max(worst, node["experts"] / max(load.experts, node["per_token"]))
    room = min(IMBALANCE * (1 + spare / (lasting + passing)), worst)
    room, most = (math.floor(100 * ratio) / 100 for ratio in (room, worst))
    return {"imbalance": Imbalance(priced=min(IMBALANCE, worst), room=room, worst=most)}
