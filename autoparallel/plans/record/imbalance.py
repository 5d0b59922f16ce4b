"""Estimate how uneven the routing of tokens to experts may be before a plan runs out of memory."""

from __future__ import annotations

import math

from autoparallel.cost.memory import local_nbytes
from autoparallel.ir.kinds import EXPERTS, EXPERTS_BACKWARD
from autoparallel.ops.moe.cost import Load, routed_workspace
from autoparallel.ops.moe.rules import IMBALANCE
from autoparallel.plans.details import Imbalance
from autoparallel.search.planner import Planner, PricedPlan


def imbalance_of(planner: Planner, priced: PricedPlan) -> Imbalance | None:
    """Return the imbalance that the plan is priced for and has room for, or None if no token is sent.

    All memory that grows with a rank's rows is taken to be alive at the peak.
    """
    placed = priced.placed
    nodes = [
        node for kind in (EXPERTS, EXPERTS_BACKWARD) for node in placed.graph.of_kind(kind) if placed.group_axes(node)
    ]
    if not nodes:
        return None
    lasting = passing = worst = 0.0
    for node in nodes:
        op = placed.op(node)
        state = node["kept"] if node.backward else node.values[-1]
        kept, load = local_nbytes(state, placed.layout(state), placed.mesh), Load.of(op)
        is_redone = state.node in placed.recomputed
        lasting += kept * (not node.backward and not is_redone) * planner.pricing.flying
        passing = max(passing, kept * is_redone + routed_workspace(op, planner.settings.cluster))
        worst = max(worst, node["experts"] / max(load.experts, node["per_token"]))
    spare = max(planner.budget - priced.simulation.peak_memory, 0)
    room = min(IMBALANCE * (1 + spare / (lasting + passing)), worst)
    return Imbalance(
        priced=min(IMBALANCE, worst), room=math.floor(100 * room) / 100, worst=math.floor(100 * worst) / 100
    )
