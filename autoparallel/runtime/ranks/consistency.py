"""The elementwise maximum of a few numbers over some ranks, in time that grows with the logarithm of their count."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.distributed as dist


class ConsistencyCheck:
    """Takes the ranks' elementwise maximum by one all-reduce, which NCCL runs as a tree at this size.

    It has a stream of its own, so the host waits for the other ranks and not for the work that it has queued.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self._devices = torch.get_device_module(device.type)
        self._stream = self._devices.Stream(priority=-1)
        self._posted: list[tuple[Any, torch.Tensor]] = []
        self.count = 0  # the checks that have taken place, which excludes one that was refused during a save

    def largest(self, words: np.ndarray) -> np.ndarray:
        with self._devices.stream(self._stream):
            self._settle()
            words = self._exchange(words)
        self.count += 1
        return words

    def post(self, words: np.ndarray) -> None:
        """Join a check without waiting for it. `words` reaches every rank, unless those that another rank posted do."""
        with self._devices.stream(self._stream):
            self._posted += self._start(words)
        self.count += 1

    def _settle(self) -> None:
        while self._posted:
            self._posted[0][0].wait()
            del self._posted[0]

    def _start(self, words: np.ndarray) -> list[tuple[Any, torch.Tensor]]:
        tensor = torch.tensor(words, device=self.device)
        return [(dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group, async_op=True), tensor)]

    def _exchange(self, words: np.ndarray) -> np.ndarray:
        ((work, tensor),) = self._start(words)
        work.wait()
        return tensor.cpu().numpy()


class GlooConsistencyCheck(ConsistencyCheck):
    """Takes the maximum in logarithmic time on gloo, whose all-reduce is a ring.

    In successive rounds, each rank sends its maximum so far to the rank 1, 2, 4, ... places ahead.
    """

    def _distances(self) -> list[int]:
        return [1 << power for power in range((self.group.size() - 1).bit_length())]

    def _pass_on(self, words: np.ndarray, distance: int) -> list[tuple[Any, torch.Tensor]]:
        group, sent, heard = self.group, torch.from_numpy(words), torch.from_numpy(np.empty_like(words))
        ahead, behind = (dist.get_global_rank(group, (group.rank() + d) % group.size()) for d in (distance, -distance))
        return [(dist.irecv(heard, behind, group), heard), (dist.isend(sent, ahead, group), sent)]

    def _start(self, words: np.ndarray) -> list[tuple[Any, torch.Tensor]]:
        return [pair for distance in self._distances() for pair in self._pass_on(words, distance)]

    def _exchange(self, words: np.ndarray) -> np.ndarray:
        for distance in self._distances():
            (receiving, heard), (sending, _) = self._pass_on(words, distance)
            receiving.wait()
            sending.wait()
            words = np.maximum(words, heard.numpy())
        return words
