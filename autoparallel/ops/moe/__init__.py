"""Routed experts as three ops: recognising them, splitting them, pricing them, and running them."""

from dataclasses import replace

from autoparallel.ops.moe import groups, rules  # noqa: F401
from autoparallel.ops.moe.cost import head_start_cost, head_start_nbytes, routed_cost, routed_workspace
from autoparallel.ops.moe.imbalance import imbalance_details
from autoparallel.ops.moe.kinds import EXPERTS, EXPERTS_BACKWARD, ROUTE
from autoparallel.ops.moe.padding import follow_padding
from autoparallel.ops.registry import HeadStart, OpSpec, is_last_result, register

_ROUTED = OpSpec(rules.routes, is_heavy=True, cost=routed_cost, workspace=routed_workspace)
# The first round's tokens travel while a shared expert runs.
_HEAD_START = HeadStart(lambda node: 1 + len(node["tokens"]), head_start_cost, head_start_nbytes, rules.first_dispatch)
_EXPERTS = replace(_ROUTED, rule=rules.experts, follow_padding=follow_padding, head_start=_HEAD_START)
# Routing is never recomputed, since that would make the host wait for the device again.
register(ROUTE, replace(_ROUTED, is_state=is_last_result, may_recompute=False))
register(EXPERTS, replace(_EXPERTS, is_state=is_last_result, makes_state_alone=True, details=imbalance_details))
register(EXPERTS_BACKWARD, replace(_EXPERTS, find_nonlinear=rules.find_nonlinear))
