"""The instructions that start a collective and wait for it, and the copies that pack and unpack its tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import fx

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds
from autoparallel.cost.moves import Cost
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.packing import packing_of
from autoparallel.ops.cost import CostCache
from autoparallel.schedule.instructions import Buffer, Instruction, Redistribute
from autoparallel.schedule.lower.transfer import Exchange
from autoparallel.schedule.placed import Placed

if TYPE_CHECKING:
    from autoparallel.schedule.lower.emit import Code

CALLS_TO_START = 5  # a collective also passes through its group, events and a stream of its own


@dataclass(eq=False, slots=True)
class Transfer:
    """One collective call. The moves in each packet travel as one flat tensor."""

    kind: str
    axes: tuple[int, ...]
    packets: list[list[Redistribute]]

    @property
    def moves(self) -> list[Redistribute]:
        return [instr for packet in self.packets for instr in packet]

    @property
    def form(self) -> Hashable:
        """A key of everything about this transfer that emitted code depends on."""
        return tuple(tuple((x.move, x.inputs[0].form, x.outputs[0].form) for x in packet) for packet in self.packets)

    def exchange(self, code: Code) -> Exchange:
        rank = code.rank
        return Exchange(self, code.placed.mesh, rank.coords, rank.group(self.axes), rank.device.type == "cpu")


@dataclass(eq=False, slots=True)
class Collective(Instruction):
    """The start of a transfer or its wait. The simulator times it, since that depends on what else is in flight."""

    transfer: Transfer

    only_communicates = True

    def group_axes(self, placed: Placed) -> tuple[int, ...]:
        return self.transfer.axes

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        return Cost(0.0)

    @property
    def gains_from_compiling(self) -> bool:
        return False

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self.transfer.form


@dataclass(eq=False, slots=True)
class Start(Collective):
    """Pack the inputs and send them. Its one output is the handle that the wait takes."""

    @property
    def host_calls(self) -> float:
        return CALLS_TO_START

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return [code.call(self.transfer.exchange(code).start, self.transfer.kind, inputs)]


@dataclass(eq=False, slots=True)
class Wait(Collective):
    """Wait for a transfer, and unpack one output for each of its moves."""

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return code.unpack(code.call(self.transfer.exchange(code).finish, "wait", inputs), range(len(self.outputs)))


@dataclass
class Staging:
    """The bytes that a transfer sends, and the time and memory that it takes to pack and unpack them."""

    wire: int = 0
    packing_seconds: float = 0.0
    unpacking_seconds: float = 0.0
    scratch: int = 0  # bytes of its own that it holds from its start to the end of its wait
    sent_in_place: list[Buffer] = field(default_factory=list)  # sent from where they lie, so alive until the wait
    filled: list[Buffer] = field(default_factory=list)  # received in place, so alive from the start


def staging_of(transfer: Transfer, mesh: MeshShape, cluster: Cluster) -> Staging:
    staging = Staging()
    for packet in transfer.packets:
        flat = len(packet) > 1
        staging.packing_seconds += flat * cluster.launch_seconds
        for instr in packet:
            (source,), (target,) = instr.inputs, instr.outputs
            assert source.dtype and target.dtype
            packing = packing_of(instr.move, mesh, flat, on_gloo=not cluster.native_reduce_scatter)
            sent = source.nbytes * target.dtype.itemsize // source.dtype.itemsize
            staging.wire += max(sent, target.nbytes)
            packed = sent != source.nbytes or packing.reorders or _is_permuted(source)
            copies = packed + (flat and not packing.repeats) + packing.in_place
            repeated = packing.repeats * (target.nbytes - packing.keeps_own * sent)
            staging.packing_seconds += packed * cluster.launch_seconds + copy_seconds(copies * sent + repeated, cluster)
            staging.scratch += repeated + (sent if copies and not packing.in_place else 0)
            if not copies and not packing.repeats:
                staging.sent_in_place.append(source.root)
            if received := target.nbytes * packing.restores + sent * packing.sums_locally:
                staging.scratch += received
                staging.unpacking_seconds += cluster.launch_seconds + copy_seconds(received, cluster)
            else:
                staging.filled.append(target)
    return staging


def _is_permuted(buffer: Buffer) -> bool:
    """Return whether the buffer views another one in a dimension order that a collective cannot send."""
    value = buffer.value
    if buffer.base is None or value.stride is None:
        return False
    strides = [stride for stride, size in zip(value.stride, value.shape, strict=True) if size > 1]
    return strides != sorted(strides, reverse=True)
