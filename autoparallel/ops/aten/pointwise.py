"""Rules for elementwise ops, for ops that fill a tensor, and for the graph's sources and sinks."""

from __future__ import annotations

import torch

from autoparallel.ir.kinds import SCALE
from autoparallel.ir.nodes import SHARE, SINKS, SOURCES, Node, Value
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import POINTWISE, SPECS, OpSpec, along, rule
from autoparallel.ops.rule import LINEAR, Rule, letters, make, resize
from compat import kernels

_LINEAR_IN_SELF = frozenset(
    f"aten::{name}" for name in ("neg", "clone", "_to_copy", "lift_fresh_copy", "_conj", "_neg_view", "conj_physical")
) | {SHARE}


def _linear_groups(node: Node) -> list[tuple[str, ...]]:
    kind = node.kind.removeprefix("aten::")
    if node.kind in _LINEAR_IN_SELF or (kind == "div" and node.args.get("rounding_mode") is None):
        return [("self",)]
    if kind in ("add", "sub") and len(node.operands) == 2:
        return [("self", "other")]
    if kind == "mul":
        return [("self",), ("other",)]
    if kind == "masked_fill" and not isinstance(node["value"], Value) and node["value"] == 0:
        return [("self",)]
    return []


def _masked_fill(here: LocalOp, self: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Run `masked_fill` as `where`, since CUDA's own op would copy `value` to the host."""
    return torch.where(mask, value.to(self.dtype), self)


@rule(
    "_to_copy clone copy lift_fresh_copy where masked_fill fill _conj _neg_view complex polar floor_divide rsub "
    "native_dropout native_dropout_backward bernoulli uniform normal_functional exponential "
    "gelu gelu_backward silu_backward elu elu_backward leaky_relu leaky_relu_backward hardtanh hardtanh_backward "
    "hardswish hardswish_backward hardsigmoid hardsigmoid_backward mish mish_backward softplus softplus_backward "
    "threshold threshold_backward sigmoid_backward tanh_backward celu _prelu_kernel _prelu_kernel_backward "
    "hardshrink hardshrink_backward softshrink softshrink_backward "
    "randint_like __and__ __or__ __xor__ __lshift__ __rshift__"
)
def elementwise(node: Node) -> Rule:
    fills_from_tensor = node.kind == "aten::masked_fill" and "value" in node.operand_names
    return along(node, [], linear=_linear_groups(node), local=_masked_fill if fills_from_tensor else None)


SPECS[POINTWISE] = SPECS[SHARE] = OpSpec(elementwise)


@rule(SCALE)
def scaled(node: Node) -> Rule:
    return along(node, [], linear=LINEAR, adapt=lambda here, args: {"op": kernels.scale, **args})


@rule("zeros ones full empty rand randn randint")
def filled(node: Node) -> Rule:
    return make(node, [], ["..."], adapt=resize("size"))


def boundary(node: Node) -> Rule:
    """Return the rule of a source or sink. These are DTensors, so each whole dimension is one factor."""
    if node.kind in SOURCES:
        return make(node, [], [letters(node.result.ndim)], pending_side=("result",) * (node.kind == "input"))
    pending_side = ("operand",) * (node.kind in ("output", "input_update"))
    return make(node, [letters(node.operands[0].ndim)], [], pending_side=pending_side)


SPECS.update(dict.fromkeys(SOURCES | SINKS, OpSpec(boundary, may_recompute=False)))
