"""Buffers that every rank holds whole, while each rank's Python may change its own replica."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from autoparallel.runtime.ranks.peers import Peers
from compat.distributed.dtensors import shards_of
from compat.python.guards import checksum


class ReplicatedBuffers:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._owners = modules
        self._assigned = self._present()
        self._before: dict[int, tuple[Tensor, Tensor]] = {}

    def _present(self) -> dict[tuple[int, str], Tensor]:
        modules = enumerate(self._owners)
        return {(at, name): buffer for at, module in modules for name, buffer in module.named_buffers(recurse=False)}

    def replica(self, buffer: Tensor) -> Tensor:
        """Return this rank's replica of a buffer, and keep a copy of its values to compare and restore."""
        (shard,) = shards_of([buffer])
        if id(buffer) not in self._before:
            self._before[id(buffer)] = shard, shard.clone()
        return shard

    def require_alike(self, peers: Peers) -> None:
        """Raise if the ranks have changed their buffers in different ways. Every rank calls this."""
        written = {key for key, (shard, old) in self._before.items() if not torch.equal(shard, old)}
        changed = {
            key: checksum(shards_of([buffer])[0])
            for key, buffer in self._present().items()
            if id(buffer) in written or buffer is not self._assigned.get(key)
        }
        if not peers.are_alike(changed):
            raise RuntimeError(
                "The model's Python has changed a buffer differently on each rank, as BatchNorm does with a rank's own "
                "rows. The buffers are put back. Pass DTensors, or use eval mode."
            )

    def restore(self) -> None:
        with torch.inference_mode():
            for shard, old in self._before.values():
                if not torch.equal(shard, old):
                    shard.copy_(old)
        for (at, name), buffer in self._assigned.items():
            setattr(self._owners[at], name, buffer)
