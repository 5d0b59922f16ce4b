"""Read the private parts of DTensors, and of the distributed checkpoints that hold them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


def shards_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return each DTensor's own local tensor, outside autograd. A plain tensor is returned as it is.

    The public API goes through autograd functions, which cost more than a small op.
    """
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def records_of(metadata: Any) -> list[tuple[str, int, int]]:
    """Return the file, the offset and the length of each item of a distributed checkpoint, in the files' order."""
    return sorted((each.relative_path, each.offset, each.length) for each in metadata.storage_data.values())
