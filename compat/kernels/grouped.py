"""Grouped matrix products."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
_ALIGNMENT_NBYTES = 16


def _aligned_matrices(tensor: Tensor, by_column: bool) -> Tensor:
    """`tensor` with each row, or else each column, dense and at an aligned address."""
    rows = tensor.mT if by_column else tensor
    unit = _ALIGNMENT_NBYTES // tensor.element_size()
    padding = -rows.shape[-1] % unit
    # A new view, because a dimension of size 1 may have any stride.
    dense = F.pad(rows, (0, padding)).flatten() if padding or rows.storage_offset() % unit else rows.flatten()
    rows = dense.contiguous().view(*rows.shape[:-1], -1)[..., : rows.shape[-1]]
    return rows.mT if by_column else rows


def grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor, bias: None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`aten._grouped_mm` on shards, whose strides need not be the multiples of 16 bytes that it demands."""
    # Groups may start at any row, so the grouped dimension must not be the dense one.
    left = _aligned_matrices(left, by_column=right.ndim == 2)
    right = _aligned_matrices(right, by_column=right.ndim == 3 and right.stride(2) != 1)
    return aten._grouped_mm(left, right, offs, bias, out_dtype)
