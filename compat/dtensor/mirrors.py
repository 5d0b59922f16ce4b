"""Gathered copies of sharded tensors, kept in sync with them. A view that crosses shards views such a copy."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from compat.dtensor.collectives import moved
from compat.dtensor.layouts import layout_of
from compat.eager.subclasses import change_watcher

_alive: dict[int, weakref.ref[Mirror]] = {}


class Mirror:
    """A gathered copy of a sharded tensor.

    Writes to the copy are copied back to the shards, and it is gathered again after a write to the shards.
    """

    def __init__(self, base: DTensor) -> None:
        self._base, self.shard, self._layout = base, base._local_tensor, layout_of(base)
        stride = torch.empty_like(torch.empty_strided(base.shape, base.stride(), device="meta")).stride()
        self.has_base_strides = are_same_strides(base, stride)
        with torch.inference_mode(base.is_inference()):
            self.whole = self.shard.new_empty_strided(base.shape, stride)
        self._gather()
        key = id(self)
        _alive[key] = weakref.ref(self, lambda _: _alive.pop(key))

    def _gather(self) -> None:
        self.whole.copy_(moved(self.shard, self._layout, self._layout.replicated()))
        self._agree()

    def _agree(self, uncounted: int = 0) -> None:
        self._is_stale = False
        self._base_changed, self._shard_changed = change_watcher(self._base, uncounted), change_watcher(self.shard)

    def is_outdated(self) -> bool:
        return self._is_stale or self._base_changed() or self._shard_changed()

    def refresh(self) -> None:
        if self._is_stale or self._base_changed():  # a compiled function's writes show only in the base's version
            self._gather()
        elif self._shard_changed():  # the other ranks may not know, so they would not join a collective
            raise RuntimeError(
                "This view crosses the shards of a DTensor whose local tensor has been changed since, as by loading a "
                "checkpoint. Take the view again."
            )

    def write_back(self) -> None:
        self.shard.copy_(moved(self.whole, self._layout.replicated(), self._layout))
        note_writes([self.shard])
        self._agree(uncounted=1)  # torch counts this write once dispatch has returned


def are_same_strides(tensor: Tensor, stride: Sequence[int]) -> bool:
    dims = zip(tensor.shape, tensor.stride(), stride, strict=True)
    return all(size == 1 or one == other for size, one, other in dims)


def note_writes(shards: Iterable[Tensor]) -> None:
    """Mark the mirrors of these local tensors' memory as stale. Every rank calls this."""
    if _alive:
        memories = {shard.untyped_storage()._cdata for shard in shards}
        for reference in list(_alive.values()):
            if (mirror := reference()) and mirror.shard.untyped_storage()._cdata in memories:
                mirror._is_stale = True
