"""Mark uninitialised memory with a bit pattern, so that it is recognised however the values may later be written."""

from __future__ import annotations

import torch

from autoparallel.ir.nodes import is_inexact
from autoparallel.schedule.lower.transfer import as_bytes

_NAN, _UNLIKELY_INTEGER = 0xFF, 0x5A  # in every byte


def blank_(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel():
        as_bytes(tensor).fill_(_NAN if is_inexact(tensor.dtype) else _UNLIKELY_INTEGER)
    return tensor


def is_blank(tensor: torch.Tensor, is_parameter: bool) -> bool:
    """Return whether a tensor still lacks values.

    Any NaN counts in a parameter, since it may have been computed from a blank. A buffer may hold NaN on purpose.
    """
    if tensor.is_meta or not tensor.numel():
        return tensor.is_meta
    if not is_inexact(tensor.dtype):
        return bool((as_bytes(tensor) == _UNLIKELY_INTEGER).all())
    if is_parameter:
        return bool(tensor.isnan().any())
    return bool((as_bytes(tensor).view(-1, tensor.itemsize) == _NAN).all(1).any())
