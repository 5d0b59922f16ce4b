"""The instructions that copy buffers to the host and back."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost
from autoparallel.ir.nodes import LOOP, Graph, Value
from autoparallel.ops.cost import CostCache
from autoparallel.ops.registry import is_kernel_state
from autoparallel.schedule.instructions import Buffer, Instruction
from autoparallel.schedule.offload import link
from autoparallel.schedule.placed import Placed

if TYPE_CHECKING:
    from autoparallel.schedule.lower.emit import Code

_CALLS_TO_START = 3  # besides its copies, a start records two events and has a stream wait


def is_offloadable(value: Value, graph: Graph) -> bool:
    """Return whether a value is an activation that could wait for backward on the host."""
    node = value.node
    if node.backward or node.is_boundary or node.time != LOOP or node.runs_in_chunks or node in graph.weights:
        return False
    return value.is_static and value.numel > 1 and not is_kernel_state(value)


def on_host(buffer: Buffer) -> Buffer:
    """Return a buffer for the same shard in the host's memory."""
    return Buffer(buffer.value, buffer.layout, buffer.dtype, 0, is_weight=buffer.is_weight, is_on_host=True)


def link_seconds(nbytes: float, count: int, cluster: Cluster) -> float:
    """Return the time for which `count` copies of `nbytes` in all occupy one direction of the host's link."""
    return count * cluster.launch_seconds + nbytes / cluster.host_bandwidth


@dataclass(eq=False, slots=True)
class HostCopy(Instruction):
    """Copy a buffer to the host or from it. `overlap.py` turns these into starts and waits."""

    @property
    def is_outward(self) -> bool:
        return self.outputs[0].is_on_host


@dataclass(eq=False, slots=True)
class HostTransfer(Instruction):
    """The start of some copies in one direction, or the wait for them. The simulator times it."""

    copies: list[HostCopy]

    only_communicates = True

    @property
    def is_outward(self) -> bool:
        return self.copies[0].is_outward

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        return Cost(0.0)

    def sends(self, placed: Placed) -> bool:
        return True  # a compiler knows nothing of the other stream

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self.is_outward


@dataclass(eq=False, slots=True)
class StartCopies(HostTransfer):
    """Allocate the targets and start the copies. Its one output is the handle that the wait takes."""

    def link_seconds(self, cluster: Cluster) -> float:
        return link_seconds(sum(each.moved_nbytes for each in self.copies), len(self.copies), cluster)

    @property
    def host_calls(self) -> float:
        return _CALLS_TO_START + 2 * len(self.copies)

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        start, name = (_store, "to_host") if self.is_outward else (_fetch, "from_host")
        return [code.call(partial(start, code.rank.device), name, inputs)]


@dataclass(eq=False, slots=True)
class AwaitCopies(HostTransfer):
    """Wait for the copies, and give one output for each. Its inputs are the handle and the sources, which it holds."""

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return code.unpack(code.call(_finish, "await_copies", inputs[:1]), range(len(self.outputs)))


@dataclass(frozen=True)
class _Stored:
    """An activation on the host. It is no tensor, so that saved-tensor hooks and their counts of memory pass it by."""

    memory: Tensor
    shape: Sequence[int]
    stride: Sequence[int]


class _Started(NamedTuple):
    copying: link.Copying
    results: list[Any]


def _memory_of(tensor: Tensor) -> Tensor:
    """Return a vector of all the memory from a tensor's first element to its last. Kernels may rely on its strides."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _store(device: torch.device, *tensors: Tensor) -> _Started:
    own, sources = link.link_of(device), list(map(_memory_of, tensors))
    targets = [own.on_host(each.numel(), each.dtype) for each in sources]
    stored = [_Stored(target, each.shape, each.stride()) for target, each in zip(targets, tensors, strict=True)]
    return _Started(own.start(list(zip(targets, sources, strict=True)), outward=True), stored)


def _fetch(device: torch.device, *values: _Stored | Tensor) -> _Started:
    """Start to copy activations that `_store` has stored, and frozen weights, to the device."""
    stored = [
        each if isinstance(each, _Stored) else _Stored(_memory_of(each), each.shape, each.stride()) for each in values
    ]
    pairs = [(torch.empty_like(each.memory, device=device), each.memory) for each in stored]
    results = [target.as_strided(each.shape, each.stride) for (target, _), each in zip(pairs, stored, strict=True)]
    return _Started(link.link_of(device).start(pairs, outward=False), results)


def _finish(started: _Started) -> list[Any]:
    started.copying.wait()
    return started.results
