"""The weights that torchao wraps for `enable_fsdp_float8_all_gather`.

The wrapper only tells FSDP2 to cast before it gathers. A plan does that unasked, so the weights become plain ones.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def is_wrapped(parameter: Tensor) -> bool:
    return type(parameter).__name__ == "WeightWithDynamicFloat8CastTensor"


def plain_weights(model: nn.Module) -> dict[Tensor, nn.Parameter]:
    """Return, for each wrapped weight, a plain parameter with the same memory."""
    wrapped: dict[str, Any] = {name: each for name, each in model.named_parameters() if is_wrapped(each)}
    owners = {id(each): name for name, each in model.named_parameters()}
    for name, weight in wrapped.items():
        if (owner := owners.setdefault(id(weight._tensor), name)) != name:
            raise ValueError(
                f"{name} was tied to {owner}, and enable_fsdp_float8_all_gather has made them two parameters in one "
                "memory. Turn that option off, or leave the layer out with module_filter_fn."
            )
    return {each: nn.Parameter(each._tensor.detach(), each.requires_grad) for each in wrapped.values()}


def unwrap_weights(model: nn.Module) -> None:
    """Make the wrapped weights plain. Each stays the same object, since an optimizer may hold it."""
    for weight, plain in plain_weights(model).items():
        plain.grad = weight.grad
        torch.utils.swap_tensors(weight, plain)
