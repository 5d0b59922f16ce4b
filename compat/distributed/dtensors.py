"""A DTensor's local tensor without the public calls' autograd functions, which cost more than a small op does."""

from __future__ import annotations

from collections.abc import Iterable

import torch


def shards_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each DTensor's own local tensor, outside autograd. A plain tensor stands for itself."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
