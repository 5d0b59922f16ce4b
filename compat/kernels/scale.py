"""Multiply a tensor by a scalar that is on the device."""

from __future__ import annotations

import torch
from torch import Tensor


def scale(x: Tensor, factor: Tensor) -> Tensor:
    """Return `x * factor` in the dtype of `x`, without rounding `factor` first.

    CUDA would round a factor with no dimensions to the dtype of `x`, and so bias every element alike.
    """
    return torch.mul(x, factor.reshape([1] * x.ndim), out=torch.empty_like(x))
