"""Flex attention, which was traced on the CPU, on any device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch


def flex_options(traced: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Torch turns off the store of the logsumexp for CPU tensors. Elsewhere a compiled backward reads it."""
    return {**traced, "OUTPUT_LOGSUMEXP": True} if device.type != "cpu" else dict(traced)


def flex_attention_backward(*args: Any) -> Any:
    """The op of that name. Its eager kernel gives a captured tensor a gradient only if it requires one."""
    *leading, in_score, in_mask = args
    gradients = leading[8].graph.find_nodes(op="output")[0].args[0][5:]  # after the score's and the four indices'
    pairs = zip(in_score, gradients, strict=True)
    captured = [x if gradient is None else x.detach().requires_grad_() for x, gradient in pairs]
    with torch.no_grad():
        return torch.ops.higher_order.flex_attention_backward(*leading, tuple(captured), in_mask)
