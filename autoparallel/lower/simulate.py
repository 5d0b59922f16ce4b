"""Predict a schedule's time and memory: one stream computes, and each mesh axis has one for its collectives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.collectives import collective_cost, is_strided
from autoparallel.cost.compute import copy_seconds
from autoparallel.cost.nodes import node_seconds
from autoparallel.ir.layout import MeshShape
from autoparallel.ir.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER
from autoparallel.ir.schedule import COMPUTE, START, WAIT, Buffer, Phase, Step, Transfer
from autoparallel.ir.tangents import expected_tangents
from autoparallel.lower.schedule import Schedule

KINDS = ("parameters", "optimizer", "gradients", "activations", "gathered weights", "temporaries")


class Event(NamedTuple):
    step: Step
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    events: list[Event]  # on the compute stream, one per step; a wait lasts as long as it blocks
    transfers: list[Event]
    forward_steps: int
    memory: np.ndarray  # bytes by (kind, step); one more column holds what outlives the last step

    @property
    def step_time(self) -> float:
        return self.events[-1].end if self.events else 0.0

    @property
    def peak_memory(self) -> int:
        return int(self.memory.sum(0).max())

    @property
    def peak_by_kind(self) -> dict[str, int]:
        return dict(zip(KINDS, map(int, self.memory[:, self.memory.sum(0).argmax()]), strict=True))

    @property
    def peaks(self) -> np.ndarray:
        """Before and after the middle of backward: activations make the first, and gradients the second."""
        total, middle = self.memory.sum(0), (self.forward_steps + len(self.events)) // 2
        return np.array([total[: middle + 1].max(), total[middle:].max()])


@dataclass
class _Staging:
    """What a transfer does besides sending, as `transfer.Exchange` carries it out."""

    wire: int = 0
    packing_seconds: float = 0.0
    unpacking_seconds: float = 0.0
    scratch: int = 0  # bytes of its own that it holds from its start to the end of its wait
    lent: list[Buffer] = field(default_factory=list)  # sent from where they lie, so alive until the wait
    filled: list[Buffer] = field(default_factory=list)  # received in place, so alive from the start


def _staging(transfer: Transfer, mesh: MeshShape, cluster: Cluster) -> _Staging:
    staging, kind = _Staging(), transfer.kind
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
            copies = packed + flat + (kind == ALL_REDUCE)
            staging.packing_seconds += packed * cluster.launch_seconds + copies * copy_seconds(sent, cluster)
            if not copies:
                staging.lent.append(source.root)
            elif kind != ALL_REDUCE:
                staging.scratch += sent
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


class Simulator:
    """Remembers what ops cost, so that the schedules of one graph on one mesh are priced quickly."""

    def __init__(self, cluster: Cluster, optimizer_states: int) -> None:
        self.cluster, self.optimizer_states = cluster, optimizer_states
        self.known: dict[Hashable, float] = {}

    def run(self, schedule: Schedule) -> Simulation:
        backward = schedule.backward(expected_tangents(schedule.placed.graph))
        steps = schedule.forward.steps + backward.steps
        started = [step.transfer for step in steps if step.kind == START and step.transfer]
        staging = {transfer: _staging(transfer, schedule.placed.mesh, self.cluster) for transfer in started}
        events, transfers = self._time(steps, schedule, staging)
        return Simulation(events, transfers, len(schedule.forward.steps), self._memory(schedule, backward, staging))

    def _seconds(self, step: Step, schedule: Schedule) -> float:
        if step.kind != COMPUTE:
            return self.cluster.launch_seconds + copy_seconds(step.outputs[0].nbytes, self.cluster)
        node, cluster = step.node, self.cluster
        menu, choice = schedule.placed.menus[node], schedule.placed.choices[node]
        key = (menu, choice, *[value.stride for value in node.operands])
        if key not in self.known:
            self.known[key] = node_seconds(node, menu, choice, cluster)
        return self.known[key]

    def _time(
        self, steps: list[Step], schedule: Schedule, staging: dict[Transfer, _Staging]
    ) -> tuple[list[Event], list[Event]]:
        cluster, mesh = self.cluster, schedule.placed.mesh
        now, free, arrival = 0.0, [0.0] * len(mesh), {}
        events, transfers = [], []
        for step in steps:
            began, transfer = now, step.transfer
            if transfer is None:
                now += self._seconds(step, schedule)
            elif step.kind == START:
                now += cluster.launch_seconds + staging[transfer].packing_seconds
                latency, per_byte = collective_cost(transfer.kind, transfer.axis, mesh, cluster)
                start = max(now, free[transfer.axis])
                arrival[transfer] = free[transfer.axis] = start + latency + staging[transfer].wire * per_byte
                transfers.append(Event(step, start, arrival[transfer]))
                now = now if cluster.overlaps else arrival[transfer]
            else:
                now = max(now, arrival[transfer]) + staging[transfer].unpacking_seconds
            events.append(Event(step, began, now))
        return events, transfers

    def _memory(self, schedule: Schedule, backward: Phase, staging: dict[Transfer, _Staging]) -> np.ndarray:
        forward = schedule.forward
        steps, turn = forward.steps + backward.steps, len(forward.steps)
        end = len(steps)
        born: dict[Buffer, int] = dict.fromkeys(forward.sources.values(), 0)
        born |= dict.fromkeys(backward.sources.values(), turn)
        dies: dict[Buffer, int] = defaultdict(int, dict.fromkeys(born, end))
        spans: list[tuple[str, int, int, int]] = []
        started: dict[Transfer, int] = {}
        for at, step in enumerate(steps):
            for buffer in step.outputs:
                born.setdefault(buffer.root, at)
            for buffer in step.inputs + step.outputs:
                dies[buffer.root] = max(dies[buffer.root], at)
            if step.transfer and step.kind == START:
                started[step.transfer] = at
            elif step.transfer and step.kind == WAIT:
                staged, began = staging[step.transfer], started[step.transfer]
                spans.append(("temporaries", staged.scratch, began, at))
                born |= dict.fromkeys(staged.filled, began)
                dies |= {buffer: max(dies[buffer], at) for buffer in staged.lent}
        saved = {buffer.root for buffer in schedule.saved}
        differentiated = {node.leader for node in backward.sources}
        for buffer in saved:
            dies[buffer] = max(dies[buffer], turn)
        for node, sink in (forward.sinks | backward.sinks).items():
            if sink is not None:
                dies[sink.root] = max(dies[sink.root], end if node.backward or node in differentiated else turn - 1)
        gradients = {sink.root for sink in backward.sinks.values() if sink}
        stored = {buffer for node, buffer in forward.sources.items() if node.kind in ("parameter", "buffer")}
        for buffer, birth in born.items():
            kind = "gathered weights" if buffer.is_weight else "activations" if buffer in saved else "temporaries"
            kind = "parameters" if buffer in stored else "gradients" if buffer in gradients else kind
            spans.append((kind, buffer.nbytes, birth, dies[buffer]))
        trained = [forward.sources[n.leader] for n in backward.sinks if n.kind == "parameter_gradient" and n.leader]
        spans.append(("optimizer", self.optimizer_states * sum(buffer.nbytes for buffer in trained), 0, end))
        changes = np.zeros((len(KINDS), end + 2), dtype=np.int64)
        rows, nbytes, births, deaths = zip(*((KINDS.index(kind), *rest) for kind, *rest in spans), strict=True)
        np.add.at(changes, (rows, births), nbytes)
        np.subtract.at(changes, (rows, np.add(deaths, 1)), nbytes)
        return changes.cumsum(1)[:, :-1]
