"""The copies and the memory that a collective takes besides its time on the wire."""

from __future__ import annotations

from dataclasses import dataclass, field

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import copy_seconds
from autoparallel.cost.moves import is_strided
from autoparallel.schedule.phases import Buffer, Transfer
from autoparallel.sharding.layout import MeshShape
from autoparallel.sharding.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER


@dataclass
class Staging:
    """What a transfer does besides sending, as `transfer.Exchange` carries it out."""

    wire: int = 0
    packing_seconds: float = 0.0
    unpacking_seconds: float = 0.0
    scratch: int = 0  # bytes of its own that it holds from its start to the end of its wait
    lent: list[Buffer] = field(default_factory=list)  # sent from where they lie, so alive until the wait
    filled: list[Buffer] = field(default_factory=list)  # received in place, so alive from the start


def staging_of(transfer: Transfer, mesh: MeshShape, cluster: Cluster) -> Staging:
    staging, kind = Staging(), transfer.kind
    repeated = kind == ALL_GATHER and not cluster.native_reduce_scatter  # gloo is given one copy for each rank
    for packet in transfer.packets:
        flat = len(packet) > 1
        staging.packing_seconds += flat * cluster.launch_seconds
        for step in packet:
            (source,), (target,) = step.inputs, step.outputs
            assert source.dtype and target.dtype
            sent = source.nbytes * target.dtype.itemsize // source.dtype.itemsize
            staging.wire += max(sent, target.nbytes)
            packed = sent != source.nbytes or is_strided(target.layout, transfer.axis, mesh) or _is_permuted(source)
            # An all-reduce works in place on a copy, which becomes its result.
            copies = packed + (flat and not repeated) + (kind == ALL_REDUCE)
            staging.packing_seconds += packed * cluster.launch_seconds + copies * copy_seconds(sent, cluster)
            if not copies and not repeated:
                staging.lent.append(source.root)
            elif copies and kind != ALL_REDUCE:
                staging.scratch += sent
            if repeated:
                staging.scratch += target.nbytes - flat * sent
                staging.packing_seconds += copy_seconds(target.nbytes - flat * sent, cluster)
            received = 0
            if kind in (ALL_GATHER, ALL_TO_ALL) and (flat or is_strided(source.layout, transfer.axis, mesh)):
                received = target.nbytes
            elif kind == REDUCE_SCATTER and not cluster.native_reduce_scatter:
                received = sent
            if received:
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
