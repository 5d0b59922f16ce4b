"""A product with a number that is on the device."""

from __future__ import annotations

import torch
from torch import Tensor


def scale(x: Tensor, factor: Tensor) -> Tensor:
    """CUDA would round a factor with no dimensions to the dtype of `x` first, and so bias every element alike."""
    return torch.mul(x, factor.reshape([1] * x.ndim), out=torch.empty_like(x))
