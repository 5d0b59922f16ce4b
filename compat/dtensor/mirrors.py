"""Gathered copies of sharded tensors, kept in sync with them. A view that crosses shards views such a copy."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from compat.dtensor.collectives import moved
from compat.dtensor.layouts import layout_of
from compat.eager.subclasses import change_watcher

_alive: dict[int, weakref.ref[Mirror]] = {}
_watching: weakref.WeakSet[_Writes] = weakref.WeakSet()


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


class _Writes:
    """Whether an op on a DTensor has written to some memory. It sees what no version counts, such as `.data`."""

    def __init__(self, shards: Iterable[Tensor]) -> None:
        self.memories, self.is_written = _memories(shards), False


def _memories(shards: Iterable[Tensor]) -> set[int]:
    return {shard.untyped_storage()._cdata for shard in shards}


def write_watcher(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Return a function that tells whether one of these tensors or DTensors has been written to, or given new data."""
    sharded = [each for each in tensors if isinstance(each, DTensor)]
    shards = [each._local_tensor for each in sharded]
    watchers, writes = list(map(change_watcher, (*tensors, *shards))), _Writes(shards)
    _watching.add(writes)

    def has_changed() -> bool:
        is_replaced = any(each._local_tensor is not shard for each, shard in zip(sharded, shards, strict=True))
        return writes.is_written or is_replaced or any(watcher() for watcher in watchers)

    return has_changed


def note_writes(shards: Iterable[Tensor]) -> None:
    """Tell the mirrors and the watchers of these local tensors' memory that it has changed. Every rank calls this."""
    if _alive or _watching:
        memories = _memories(shards)
        for reference in list(_alive.values()):
            if (mirror := reference()) and mirror.shard.untyped_storage()._cdata in memories:
                mirror._is_stale = True
        for writes in [each for each in _watching if not memories.isdisjoint(each.memories)]:
            writes.is_written = True
            _watching.discard(writes)
