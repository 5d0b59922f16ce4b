"""Copy a shard, which may have any strides, into the memory layout that a kernel assumes without checking."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

_VECTOR_NBYTES = 16


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.new_empty(tensor.shape).copy_(tensor)


def aligned_rows(tensor: Tensor, unit: int | None = None) -> Tensor:
    """Return `tensor`, or a copy of it, with dense rows that each start at a multiple of `unit` elements.

    By default `unit` is the number of elements in the 16 bytes of a vector load.
    """
    unit, width = unit or _VECTOR_NBYTES // tensor.element_size(), tensor.shape[-1]
    *outer, inner = tensor.stride()
    if inner == 1 and tensor.storage_offset() % unit == 0 and all(s >= width and s % unit == 0 for s in outer):
        return tensor
    return tensor.new_empty(*tensor.shape[:-1], width + -width % unit)[..., :width].copy_(tensor)


def packed(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy of it, that is contiguous and starts at an aligned address."""
    if tensor.is_contiguous() and tensor.storage_offset() * tensor.element_size() % _VECTOR_NBYTES == 0:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def packed_in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Return `tensor` dense and aligned, with its dimensions laid out in `order`, outermost first."""
    permuted = packed(tensor.permute(*order))
    # A new view, because a dimension of size 1 may have any stride.
    return permuted.view(-1).view(permuted.shape).permute([order.index(dim) for dim in range(tensor.ndim)])
