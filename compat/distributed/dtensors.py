"""Into and out of DTensors without the public calls' autograd functions, which cost more than a small op does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor


def shards_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each DTensor's own local tensor, outside autograd. A plain tensor stands for itself."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def wrapper_like(template: DTensor) -> Callable[[torch.Tensor], DTensor]:
    """A function that makes a local tensor a DTensor of `template`'s shape, dtype and placements, outside autograd."""
    spec = template._spec
    construct: Any = DTensor
    return lambda local: construct(local, spec, requires_grad=False)
