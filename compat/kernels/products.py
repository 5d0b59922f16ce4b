"""A matrix product that adds to a sum as it goes, also where the sum is wider than its operands."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

aten = torch.ops.aten


def _widening(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    aten.addmm.dtype_out(total, left, right, total.dtype, beta=beta, out=total)


@functools.cache
def _has_kernel(device: torch.device, narrow: torch.dtype, wide: torch.dtype) -> bool:
    """The first versions with the op refuse a wide sum, or write over it."""
    total, ones = (torch.ones(16, 16, dtype=dtype, device=device) for dtype in (wide, narrow))
    try:
        _widening(total, ones, ones, 1)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError):
        return False
    return bool((total == 17).all())


def add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """The first writes over `total`, whatever that holds. Call it outside any trace."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=int(not is_first))
    elif left.numel() and right.numel() and _has_kernel(total.device, left.dtype, total.dtype):
        _widening(total, left, right, int(not is_first))
    else:
        (total.copy_ if is_first else total.add_)(left @ right)
