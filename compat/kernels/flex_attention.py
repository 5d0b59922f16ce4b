"""Run flex attention on any device, although it was traced on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch


def flex_options(traced: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the traced kernel options of flex attention, adjusted for `device`.

    Torch turns off the store of the logsumexp for CPU tensors. On other devices a compiled backward reads it.
    """
    return {**traced, "OUTPUT_LOGSUMEXP": True} if device.type != "cpu" else dict(traced)


def flex_attention_backward(*args: Any) -> Any:
    """Run torch's `flex_attention_backward` op, with gradients for the closed-over tensors that need them.

    Its eager kernel gives a closed-over tensor a gradient only if that tensor requires one.
    """
    *leading, in_score, in_mask = args
    gradients = leading[8].graph.find_nodes(op="output")[0].args[0][5:]  # after the score's and the four indices'
    pairs = zip(in_score, gradients, strict=True)
    captured = [x if gradient is None else x.detach().requires_grad_() for x, gradient in pairs]
    with torch.no_grad():
        return torch.ops.higher_order.flex_attention_backward(*leading, tuple(captured), in_mask)
