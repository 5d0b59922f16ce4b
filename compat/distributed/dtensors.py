"""Read a DTensor's local tensor without the public API's autograd functions, which cost more than a small op."""

from __future__ import annotations

from collections.abc import Iterable

import torch


def shards_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return each DTensor's own local tensor, outside autograd. A plain tensor is returned as it is."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
