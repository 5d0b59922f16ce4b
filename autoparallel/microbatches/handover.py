"""Carry tensors between the stages of a pipeline: all at once around the loop, and one by one inside it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds
from autoparallel.cost.moves import Cost, send_cost
from autoparallel.ir.sharding.layout import local_shape
from autoparallel.ops.cost import CostCache
from autoparallel.schedule.instructions import Buffer, Instruction, Redistribute
from autoparallel.schedule.lower.emit import Code
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.lower.transfer import Item, as_bytes, item_of, viewed_as
from autoparallel.schedule.placed import Placed
from compat.distributed import functional as collectives

_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Parcel:
    """A move between a pipeline's stages: a gather from all to some, or a slice or a copy from one to others."""

    instr: Instruction
    holder: int | None
    takers: frozenset[int]

    @property
    def dtype(self) -> torch.dtype:
        assert self.instr.inputs[0].dtype is not None
        return self.instr.inputs[0].dtype

    @property
    def nbytes(self) -> int:
        """The bytes that go from one stage to one other."""
        return min(self.instr.inputs[0].nbytes, self.instr.outputs[0].nbytes)

    def goes(self, sender: int, receiver: int) -> bool:
        return self.holder in (None, sender) and receiver in self.takers


@dataclass(eq=False, slots=True)
class HandOver(Instruction):
    """One exchange of parcels between all stages, as one of them sees it."""

    stage: int
    parcels: list[Parcel]
    sent: list[Parcel]
    received: list[Parcel]

    only_communicates = True

    @staticmethod
    def of(stage: int, parcels: list[Parcel]) -> HandOver:
        sent = [parcel for parcel in parcels if parcel.holder in (None, stage)]
        received = [parcel for parcel in parcels if parcel.goes(parcel.holder or 0, stage)]
        inputs, outputs = [each.instr.inputs[0] for each in sent], [each.instr.outputs[0] for each in received]
        return HandOver(parcels[0].instr.node, inputs, outputs, stage, parcels, sent, received)

    def _nbytes(self, stages: int) -> tuple[int, int]:
        """Return the bytes that this stage sends, and those that it receives."""
        sent = sum(parcel.nbytes * len(parcel.takers) for parcel in self.sent)
        return sent, sum(parcel.nbytes * (stages if parcel.holder is None else 1) for parcel in self.received)

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        cluster, (sent, received) = costs.cluster, self._nbytes(placed.stages)
        latency, per_byte = send_cost(placed.stage_axis or 0, placed.mesh, cluster)
        launches = cluster.launch_seconds * sum(len(parcel.takers) + 1 for parcel in self.sent)
        staying = sum(parcel.nbytes for parcel in self.sent if self.stage in parcel.takers)
        wire = latency + (max(sent, received) - staying) * per_byte
        return Cost(launches + wire + copy_seconds(sent + received, cluster))

    def workspace_nbytes(self, placed: Placed, cluster: Cluster) -> int:
        return sum(self._nbytes(placed.stages)) + max(parcel.instr.moved_nbytes for parcel in self.parcels)

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        handed = code.call(_HandingOver(self, code.placed, code.rank).run, "hand_over", inputs)
        return code.unpack(handed, range(len(self.outputs)))


class _HandingOver:
    """One rank's code for a `HandOver`: an all-to-all in which each pair of stages has its own size."""

    def __init__(self, handover: HandOver, placed: Placed, rank: MeshRank) -> None:
        assert placed.stage_axis is not None
        self._handover, self._stages, self._device = handover, range(placed.stages), rank.device
        self._group, self._items = rank.groups[placed.stage_axis], dict[Parcel, Item]()
        for parcel in (*handover.sent, *handover.received):
            buffer = parcel.instr.inputs[0]
            whole = Item(None, None, local_shape(buffer.value.shape, buffer.layout, placed.mesh, rank.coords))
            self._items[parcel] = (
                item_of(parcel.instr, placed.mesh, rank.coords) if isinstance(parcel.instr, Redistribute) else whole
            )

    def _slots(self, pairs: Sequence[tuple[int, int]], parcels: Sequence[Parcel]) -> tuple[Any, list[int]]:
        """Return each parcel's slice of the flat bytes for each (sender, receiver), and each pair's total bytes."""
        slots, sizes, end = {}, [], 0
        for at, pair in enumerate(pairs):
            start = end
            for parcel in (parcel for parcel in parcels if parcel.goes(*pair) and pair[0] != pair[1]):
                nbytes = self._items[parcel].numel * parcel.dtype.itemsize
                slots[parcel, at], end = slice(end, end + nbytes), end + nbytes + -nbytes % _ALIGNMENT
            sizes.append(end - start)
        return slots, sizes

    def run(self, *tensors: Tensor) -> list[Tensor]:
        handover, own = self._handover, self._handover.stage
        slots, sent = self._slots([(own, other) for other in self._stages], handover.sent)
        flat, staying = torch.empty(sum(sent), dtype=torch.uint8, device=self._device), {}
        for parcel, tensor in zip(handover.sent, tensors, strict=True):
            rows = self._items[parcel].pack(tensor, parcel.dtype)
            for other, row in zip(self._stages, itertools.cycle(rows)):
                if (parcel, other) in slots:
                    flat[slots[parcel, other]] = as_bytes(row)
                elif parcel.goes(own, other):
                    staying[parcel] = as_bytes(row)
        slots, received = self._slots([(other, own) for other in self._stages], handover.received)
        flat = collectives.wait(collectives.all_to_all(flat, received, sent, self._group))
        results = []
        for parcel in handover.received:
            senders = (other for other in self._stages if parcel.goes(other, own))
            pieces = torch.cat(
                [staying.pop(parcel) if other == own else flat[slots[parcel, other]] for other in senders]
            )
            results.append(self._items[parcel].unpack(viewed_as(pieces, parcel.dtype)))
        return results


class Post:
    """Point-to-point sends and receives between this rank and its counterparts on the other stages.

    NCCL makes a communicator for each pair of ranks that exchange a tensor, unless the call is batched. Neighbours get
    one, which the budget counts, so that their sends do not queue behind each other. The others use the axis's.
    """

    def __init__(self, placed: Placed, rank: MeshRank) -> None:
        self._mesh, self._rank, self._axis = placed.mesh, rank, placed.stage_axis or 0
        self._group = rank.groups[self._axis]

    def connect(self, pairs: Collection[tuple[int, int]]) -> None:
        """Send a byte for each (sender, receiver), so that NCCL takes its memory before the step's tensors do."""
        byte, own = torch.zeros(1, dtype=torch.uint8, device=self._rank.device), self._rank.coords[self._axis]
        self._rank.all_reduce(byte, "sum", self._axis)  # all its ranks must make the first call on a communicator
        for source, target in sorted(pairs, key=lambda pair: (min(pair) % 2, pair)):  # half the neighbours at a time
            if own == source:
                settle(self._start(dist.isend, [byte], target))
            elif own == target:
                settle(self._start(dist.irecv, [byte], source))

    def send(self, tensors: Sequence[Tensor], stage: int) -> list[Any]:
        """Start sending the tensors to a stage, and return what to wait for, which keeps them alive until then."""
        return self._start(dist.isend, tensors, stage)

    def receive(self, buffers: Sequence[Buffer], stage: int) -> tuple[list[Tensor], list[Any]]:
        rank = self._rank
        shapes = (local_shape(buffer.value.shape, buffer.layout, self._mesh, rank.coords) for buffer in buffers)
        tensors = [torch.empty(s, dtype=b.dtype, device=rank.device) for s, b in zip(shapes, buffers, strict=True)]
        return tensors, self._start(dist.irecv, tensors, stage)

    def _start(self, operation: Callable[..., Any], tensors: Sequence[Tensor], stage: int) -> list[Any]:
        peer, flats = dist.get_global_rank(self._group, stage), [as_bytes(each) for each in tensors if each.numel()]
        if abs(stage - self._rank.coords[self._axis]) in (1, self._mesh[self._axis] - 1):
            return [(operation(flat, peer, self._group), flat) for flat in flats]
        batch = [dist.P2POp(operation, flat, peer, self._group) for flat in flats]
        return [(work, flats) for work in dist.batch_isend_irecv(batch)] if batch else []


def settle(pending: list[Any]) -> None:
    while pending:
        if work := pending.pop(0)[0]:
            work.wait()
