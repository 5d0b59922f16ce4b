"""A circle of ranks over a process group."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch.distributed import ProcessGroup

from autoparallel.lower.transfer import as_bytes, viewed_as
from autoparallel.sharding.layout import Coords
from compat.distributed import functional as collectives


class GroupCircle:
    def __init__(self, group: ProcessGroup, members: Sequence[Coords], place: int) -> None:
        self._group, self.members, self.place = group, members, place

    def send(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], torch.Tensor]:
        """As bytes, since gloo rejects the rarer dtypes."""
        dtype, shape = rows.dtype, rows.shape[1:]
        width = math.prod(shape) * dtype.itemsize
        flat = as_bytes(rows)
        arriving = collectives.all_to_all(flat, [n * width for n in received], [n * width for n in sent], self._group)
        return lambda: viewed_as(collectives.wait(arriving), dtype).view(sum(received), *shape)
