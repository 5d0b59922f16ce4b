"""A matrix product that accumulates into a sum, even if the sum has a wider dtype than the operands."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

aten = torch.ops.aten


def _widening(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    aten.addmm.dtype_out(total, left, right, total.dtype, beta=beta, out=total)


@functools.cache
def _has_kernel(device: torch.device, narrow: torch.dtype, wide: torch.dtype) -> bool:
    """Return whether `addmm` can accumulate a product of `narrow` operands into a `wide` sum on this device.

    The first torch releases that have the op refuse a wide sum, or overwrite it.
    """
    total, ones = (torch.ones(16, 16, dtype=dtype, device=device) for dtype in (wide, narrow))
    try:
        _widening(total, ones, ones, 1)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError):
        return False
    return bool((total == 17).all())


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Add `left @ right` to `total` in place, and return it. Call this outside any trace.

    If `total` is None, start a new sum of `dtype`.
    """
    is_first = total is None
    if total is None:
        total = left.new_empty(len(left), right.shape[1], dtype=dtype)
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=int(not is_first), out=total)  # FlopCounterMode does not count `addmm_`
    elif left.numel() and right.numel() and _has_kernel(total.device, left.dtype, total.dtype):
        _widening(total, left, right, int(not is_first))
    else:
        (total.copy_ if is_first else total.add_)(left @ right)
    return total
