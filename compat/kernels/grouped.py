"""Grouped matrix products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from compat.kernels.alignment import aligned_rows, packed
from compat.version import grouped_mm_hangs_on_empty_groups

aten = torch.ops.aten
GroupedMm = Callable[[Tensor, Tensor, Tensor], Tensor]


def grouped_mm_kernel(device: torch.device, dtype: torch.dtype) -> GroupedMm:
    """Return `aten._grouped_mm` where it is one kernel on the device, or else `looped_mm`. Call it outside any trace.

    Either takes `(n k, e k j)` or `(k n, n j)`, and the row at which each group ends. Rows past the last are undefined.
    """
    return _fused if _has_kernel(device, dtype) else looped_mm


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `aten._grouped_mm` is one usable kernel for this device and dtype.

    On other GPUs and dtypes the op succeeds too, but by a loop that waits for the device in every call.
    """
    if device.type == "cuda":
        is_supported = dtype == torch.bfloat16 and not torch.version.hip and not grouped_mm_hangs_on_empty_groups()
        if not (is_supported and torch.cuda.get_device_capability(device)[0] in (9, 10)):
            return False
    return _op_runs(device, dtype)


@functools.cache
def _op_runs(device: torch.device, dtype: torch.dtype) -> bool:
    rows, matrices = torch.zeros(2, 16, 16, dtype=dtype, device=device).split(1)
    try:
        aten._grouped_mm(rows[0], matrices.mT, torch.full((1,), 16, dtype=torch.int32, device=device))
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError):
        return False
    return True


def _aligned_matrices(tensor: Tensor, by_column: bool) -> Tensor:
    return aligned_rows(tensor.mT).mT if by_column else aligned_rows(tensor)


def _fused(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    # Groups may start at any row, so the grouped dimension must not be the dense one.
    left = _aligned_matrices(left, by_column=right.ndim == 2)
    right = _aligned_matrices(right, by_column=right.ndim == 3 and right.stride(2) != 1)
    result = aten._grouped_mm(left, right, packed(offs.int()))
    if right.ndim == 2:  # some GPUs' kernels never write the matrix of an empty group
        result.masked_fill_((offs.diff(prepend=offs.new_zeros(1)) == 0).view(-1, 1, 1), 0)
    return result


def looped_mm(left: Tensor, right: Tensor, offs: Tensor | np.ndarray) -> Tensor:
    """Run one product for each group. The host waits for the device, unless it is given `offs` as an array."""
    leading = (len(offs),) if right.ndim == 2 else ()
    result = left.new_zeros(*leading, left.shape[0], right.shape[-1])
    for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < end and right.ndim == 2:
            torch.mm(left[:, start:end], right[start:end], out=result[group])
        elif start < end:
            torch.mm(left[start:end], right[group], out=result[start:end])
    return result
