"""Attention: recognising its masks, splitting it, pricing it, and running it as tiles of the ordinary kernels."""

from dataclasses import replace

from autoparallel.ir.kinds import ATTENTION, ATTENTION_BACKWARD, KERNELS
from autoparallel.ops.attention import flex, rules  # noqa: F401
from autoparallel.ops.attention.cost import attention_cost, attention_workspace
from autoparallel.ops.attention.padding import follow_padding
from autoparallel.ops.registry import OpSpec, is_last_result, register

_BACKWARD = OpSpec(
    rules.attention_backward,
    is_heavy=True,
    positions="s",
    cost=attention_cost,
    workspace=attention_workspace,
    follow_padding=follow_padding,
)
register(ATTENTION_BACKWARD, _BACKWARD)
register(
    ATTENTION,
    replace(_BACKWARD, rule=rules.attention, is_state=is_last_result, is_random=lambda node: bool(node["dropout_p"])),
)
for _kernel in KERNELS:
    register(_kernel, OpSpec(rules.named_kernel, is_heavy=True, positions="s", is_state=lambda value: value.index > 1))
    register(f"{_kernel}_backward", OpSpec(rules.named_kernel, is_heavy=True))
