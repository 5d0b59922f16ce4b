"""Predict a schedule's time and memory: one stream computes, and each mesh axis has one for its collectives."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import copy_seconds
from autoparallel.cost.moves import collective_cost
from autoparallel.cost.node_time import node_seconds
from autoparallel.graph.tangents import expected_tangents
from autoparallel.schedule.liveness import KINDS, Loop, live_nbytes
from autoparallel.schedule.phases import COMPUTE, START, Step, Transfer
from autoparallel.schedule.schedule import Schedule
from autoparallel.schedule.staging import Staging, staging_of


class Event(NamedTuple):
    step: Step
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    events: list[Event]  # on the compute stream, one per step; a wait lasts as long as it blocks
    transfers: list[Event]
    forward_steps: int
    memory: np.ndarray  # bytes by (kind, step); one more column is the optimizer's step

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


class Simulator:
    """Remembers what ops cost, so that the schedules of one graph on one mesh are priced quickly."""

    def __init__(
        self, cluster: Cluster, optimizer_states: int, steps_optimizer: bool = False, keeps_outputs: bool = False
    ) -> None:
        self.cluster, self.loop = cluster, Loop(optimizer_states, steps_optimizer, keeps_outputs)
        self.known: dict[Hashable, float] = {}

    def run(self, schedule: Schedule) -> Simulation:
        backward = schedule.backward(expected_tangents(schedule.placed.graph))
        steps = schedule.forward.steps + backward.steps
        started = [step.transfer for step in steps if step.kind == START and step.transfer]
        staging = {transfer: staging_of(transfer, schedule.placed.mesh, self.cluster) for transfer in started}
        events, transfers = self._time(steps, schedule, staging)
        memory = live_nbytes(schedule, backward, staging, self.cluster, self.loop)
        return Simulation(events, transfers, len(schedule.forward.steps), memory)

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
        self, steps: list[Step], schedule: Schedule, staging: dict[Transfer, Staging]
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
