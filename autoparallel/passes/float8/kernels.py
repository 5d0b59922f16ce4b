"""What a rank computes under `float8=True`.

Each tensor has one scale, which is a power of two. Dividing by it is exact, so the float8 values are the same under any
larger scale until they underflow. That lets each shard and each microbatch of an activation have a scale of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from compat.kernels import fused

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_LEAST_SCALE = 2.0**-60  # the product of two scales must not underflow
# How a product wants a matrix: whether it is transposed, and whether it then lies column by column in memory.
Form: TypeAlias = tuple[bool, bool]


def abs_max(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the largest absolute value, which is 0 if there is none."""
    return torch.linalg.vector_norm(x, math.inf, dim, keepdim) if x.numel() else x.sum(dim, keepdim)


def _scale_for(x: Tensor, dtype: torch.dtype) -> Tensor:
    least = (abs_max(x).float() / torch.finfo(dtype).max).clamp(min=_LEAST_SCALE)
    return torch.exp2(torch.ceil(torch.log2(least)))


def _narrowed(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.float() / scale).to(dtype)


def _in_forms(narrow: Tensor, forms: tuple[Form, ...]) -> list[Tensor]:
    turned = [((narrow.t() if is_transposed else narrow), by_columns) for is_transposed, by_columns in forms]
    return [each.t().contiguous().t() if by_columns else each.contiguous() for each, by_columns in turned]


def _cast(x: Tensor, dtype: torch.dtype, forms: tuple[Form, ...]) -> list[Tensor]:
    scale = _scale_for(x, dtype)
    return [scale, *_in_forms(_narrowed(x, scale, dtype), forms)]


def in_form(narrow: Tensor, form: Form) -> Tensor:
    return fused(_in_forms, narrow, (form,))[0]


def cast_alike(x: Tensor, dtype: torch.dtype, largest: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Return a shard's scale and float8 values. `largest` gives the maximum of an integer over the other shards."""
    bits = fused(_scale_for, x, dtype).view(torch.int32) & torch.iinfo(torch.int32).max  # ordered as the floats are
    scale = largest(bits).view(torch.float32)
    return [scale, fused(_narrowed, x, scale, dtype)]


def weight_scale(maxima: Tensor) -> Tensor:
    return fused(_scale_for, maxima, VALUES)


def cast_weight(x: Tensor, scale: Tensor) -> Tensor:
    return fused(_narrowed, x, scale, VALUES)


def cast(x: Tensor, dtype: torch.dtype, forms: tuple[Form, ...]) -> list[Tensor]:
    """Return a matrix's scale, and then its float8 values in each of the forms."""
    return fused(_cast, x, dtype, forms)
