"""The copies and the memory that a collective takes besides its time on the wire."""

from __future__ import annotations

from dataclasses import dataclass, field

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import copy_seconds
from autoparallel.schedule.phases import Buffer, Transfer
from autoparallel.sharding.layout import MeshShape
from autoparallel.sharding.packing import packing_of


@dataclass
class Staging:
    """What a transfer does besides sending."""

    wire: int = 0
    packing_seconds: float = 0.0
    unpacking_seconds: float = 0.0
    scratch: int = 0  # bytes of its own that it holds from its start to the end of its wait
    lent: list[Buffer] = field(default_factory=list)  # sent from where they lie, so alive until the wait
    filled: list[Buffer] = field(default_factory=list)  # received in place, so alive from the start


def staging_of(transfer: Transfer, mesh: MeshShape, cluster: Cluster) -> Staging:
    staging = Staging()
    for packet in transfer.packets:
        flat = len(packet) > 1
        staging.packing_seconds += flat * cluster.launch_seconds
        for step in packet:
            (source,), (target,) = step.inputs, step.outputs
            assert source.dtype and target.dtype and step.move
            packing = packing_of(step.move, mesh, flat, on_gloo=not cluster.native_reduce_scatter)
            sent = source.nbytes * target.dtype.itemsize // source.dtype.itemsize
            staging.wire += max(sent, target.nbytes)
            packed = sent != source.nbytes or packing.reorders or _is_permuted(source)
            copies = packed + (flat and not packing.repeats) + packing.in_place
            repeated = packing.repeats * (target.nbytes - packing.keeps_own * sent)
            staging.packing_seconds += packed * cluster.launch_seconds + copy_seconds(copies * sent + repeated, cluster)
            staging.scratch += repeated + (sent if copies and not packing.in_place else 0)
            if not copies and not packing.repeats:
                staging.lent.append(source.root)
            if received := target.nbytes * packing.restores + sent * packing.sums_locally:
                staging.scratch += received
                staging.unpacking_seconds += cluster.launch_seconds + copy_seconds(received, cluster)
            else:
                staging.filled.append(target)
    return staging


def _is_permuted(buffer: Buffer) -> bool:
    """Whether it views another buffer in an order that a collective cannot send."""
    value = buffer.value
    if buffer.base is None or value.stride is None:
        return False
    strides = [stride for stride, size in zip(value.stride, value.shape, strict=True) if size > 1]
    return strides != sorted(strides, reverse=True)
