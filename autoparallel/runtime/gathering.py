"""Whole weights for Python that each rank runs by itself, and whose course may differ between the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.ranks.job import SUM, Job
from autoparallel.ranks.peers import Purpose, stable_hash
from autoparallel.ranks.shards import Sharding, whole_of
from autoparallel.runtime.program import FirstOnly
from compat.distributed.dtensors import shards_of
from compat.python.guards import checksum


class Gatherer:
    """A rank asks for one parameter at a time, and helps to gather what the others ask for until it is served."""

    def __init__(self, modules: Sequence[nn.Module], job: Job) -> None:
        self._job, self._owners = job, modules
        self._weights = list({id(p): p for module in modules for p in module.parameters(recurse=False)}.values())
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._weights, 1)}
        self._assigned = self._present_buffers()
        self._before: dict[int, tuple[Tensor, Tensor]] = {}

    def _present_buffers(self) -> dict[tuple[int, str], Tensor]:
        modules = enumerate(self._owners)
        return {(at, name): buffer for at, module in modules for name, buffer in module.named_buffers(recurse=False)}

    def is_parameter(self, tensor: Tensor) -> bool:
        return id(tensor) in self._numbers or isinstance(tensor, nn.Parameter)

    def parameter(self, parameter: Tensor, weight: float) -> Tensor:
        """Gather a parameter. Its gradient is the sum of all ranks' gradients, each times that rank's `weight`."""
        job, trains = self._job, parameter.requires_grad and torch.is_grad_enabled()
        if id(parameter) not in self._numbers:
            raise RuntimeError("A parameter was added while the model's Python runs. Add it before.")
        number = self._numbers[id(parameter)]
        whole = self._ask(number, trains)
        return _Gathered.apply(parameter, [whole], job, number, weight) if trains else whole

    def total(self, rows: int) -> int:
        """Add up the ranks' numbers of rows, for a call that computes gradients. Every rank calls this."""
        self._ask(len(self._weights) + 1, True)
        return sum(each["rows"][0] for each in self._job.peers.shapes({"rows": (rows,)}))

    def _ask(self, number: int, trains: bool) -> Any:
        job = self._job
        while True:
            highest, lowest, any_trains = job.peers.agree([number, -number, trains], Purpose.GATHER, job.identity)
            if any_trains and highest != -lowest:
                raise RuntimeError(
                    "The ranks take different ways through the model's Python, so its gradients cannot be reduced. "
                    "Run it under torch.no_grad()."
                )
            if not 0 < highest <= len(self._weights):
                return None
            parameter = self._weights[highest - 1]
            whole = whole_of(shards_of([parameter])[0].detach(), _sharding(parameter, job), job.rank)
            if highest == number:
                return whole

    def buffer(self, buffer: Tensor) -> Tensor:
        """This rank's own replica."""
        (shard,) = shards_of([buffer])
        if id(buffer) not in self._before:
            self._before[id(buffer)] = shard, shard.clone()
        return shard

    def finish(self) -> None:
        """Serve the others until all are done."""
        self._ask(0, False)
        written = {key for key, (shard, old) in self._before.items() if not torch.equal(shard, old)}
        changed = {
            key: checksum(shards_of([buffer])[0])
            for key, buffer in self._present_buffers().items()
            if id(buffer) in written or buffer is not self._assigned.get(key)
        }
        if not self._job.peers.are_alike(changed):
            raise RuntimeError(
                "The model's Python has changed a buffer differently on each rank, as BatchNorm does with a rank's own "
                "rows. The buffers are put back. Pass DTensors, or use eval mode."
            )

    def restore_buffers(self) -> None:
        with torch.inference_mode():
            for shard, old in self._before.values():
                if not torch.equal(shard, old):
                    shard.copy_(old)
        for (at, name), buffer in self._assigned.items():
            setattr(self._owners[at], name, buffer)


def _sharding(parameter: Tensor, job: Job) -> Sharding:
    return Sharding.of(parameter) if isinstance(parameter, DTensor) else job.whole(parameter.shape)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, box: list[Tensor], job: Job, number: int, weight: float) -> Tensor:
        ctx.sharding, ctx.is_plain = _sharding(parameter, job), not isinstance(parameter, DTensor)
        ctx.job, ctx.number, ctx.weight, ctx.averages = job, number, weight, job.local_loss != SUM
        return box.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        job: Job = ctx.job
        job.peers.agree((), Purpose.REDUCE, stable_hash(job.identity, ctx.number))
        total = gradient.detach() * ctx.weight
        real = torch.view_as_real(total) if total.is_complex() else total
        for axis, group in enumerate(job.rank.groups):
            if group.size() > 1:
                real = job.rank.all_reduce(real, "sum", axis)
        total = torch.view_as_complex(real) if total.is_complex() else real
        return FirstOnly.apply(total if ctx.is_plain else ctx.sharding.shard(total), gradient), None, None, None, None
