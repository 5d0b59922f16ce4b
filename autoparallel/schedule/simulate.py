"""Predict a schedule's time and memory: one stream computes, and each mesh axis has one for its collectives.

Of a stretch of blocks that are planned alike, only a few are scheduled. The steps of the middle one are then repeated.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import copy_seconds
from autoparallel.cost.kernels import stream_seconds
from autoparallel.cost.moves import Interlude, collective_cost, send_cost
from autoparallel.cost.node_time import node_price
from autoparallel.graph.bodies import Bodies, Repeat, Shortened
from autoparallel.graph.tangents import expected_tangents
from autoparallel.schedule.fusion import Group, fusion_groups
from autoparallel.schedule.host import calls_by_stretch
from autoparallel.schedule.liveness import KINDS, Training, memory_changes
from autoparallel.schedule.phases import ACCUMULATE, COMPUTE, START, Chunking, Phase, Step, Strips, Transfer
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.schedule import Schedule
from autoparallel.schedule.staging import Staging, staging_of
from autoparallel.sharding.layout import PENDING

Price = tuple[float, list[Interlude]]  # a step's own seconds, and the collectives that it runs


class Flight(NamedTuple):
    """One collective on the wire."""

    kind: str
    axes: tuple[int, ...]
    nbytes: int
    start: float
    end: float


class Event(NamedTuple):
    step: Step
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """`steps` are those that were scheduled, and `order` has a position in them for each step of the whole model."""

    short: Shortened
    steps: list[Step]
    scheduled_forward: int  # how many of them are forward's
    seconds: np.ndarray  # of each on the compute stream; a wait lasts as long as it blocks
    flights: dict[int, list[Flight]]  # of each that starts any, timed from its own start
    order: np.ndarray
    memory: np.ndarray  # bytes by (kind, step in order); one more column is the optimizer's step

    @cached_property
    def _clock(self) -> list[float]:
        return [0.0, *self.seconds[self.order].cumsum().tolist()]

    @cached_property
    def events(self) -> list[Event]:
        return list(map(Event, map(self.steps.__getitem__, self.order.tolist()), self._clock, self._clock[1:]))

    @cached_property
    def transfers(self) -> list[Flight]:
        return [
            flight._replace(start=began + flight.start, end=began + flight.end)
            for at, began in zip(self.order.tolist(), self._clock, strict=False)
            for flight in self.flights.get(at, ())
        ]

    @property
    def has_strips(self) -> bool:
        return any(step.strips for step in self.steps)

    @property
    def forward_steps(self) -> int:
        return int((self.order < self.scheduled_forward).sum())

    @property
    def step_time(self) -> float:
        return self._clock[-1]

    @property
    def peak_memory(self) -> int:
        return int(self.memory.sum(0).max())

    @property
    def peak_by_kind(self) -> dict[str, int]:
        return dict(zip(KINDS, map(int, self.memory[:, self.memory.sum(0).argmax()]), strict=True))

    @property
    def peaks(self) -> np.ndarray:
        """Before and after the middle of backward: activations make the first, and gradients the second."""
        total, middle = self.memory.sum(0), (self.forward_steps + len(self.order)) // 2
        return np.array([total[: middle + 1].max(), total[middle:].max()])


class Simulator:
    """Remembers what ops cost, so that the schedules of one graph on one mesh are priced quickly."""

    def __init__(
        self,
        cluster: Cluster,
        optimizer_states: int,
        steps_optimizer: bool = False,
        keeps_outputs: bool = False,
        keeps_gradients: bool = False,
    ) -> None:
        self.cluster, self.loop = cluster, Training(optimizer_states, steps_optimizer, keeps_outputs, keeps_gradients)
        self.known: dict[Hashable, Price] = {}

    def run(self, placed: Placed, bodies: Bodies) -> Simulation:
        repeats = bodies.repeats(placed.menus.__getitem__, placed.choices.__getitem__, placed.recomputed.__contains__)
        for short in map(bodies.shortened, (repeats, ())):
            if found := self.play(Schedule(placed.shortened(short)), short):
                return found
        raise AssertionError("a graph with nothing left out can be played")

    def play(self, schedule: Schedule, short: Shortened) -> Simulation | None:
        """None if the blocks are so light that their windows are joined."""
        forward, backward = schedule.forward, schedule.backward(expected_tangents(short.graph))
        orders = [_order(forward, short.repeats, is_backward=False), _order(backward, short.repeats, is_backward=True)]
        if orders[0] is None or orders[1] is None:
            return None
        steps, turn = forward.steps + backward.steps, len(forward.steps)
        order = np.array([*orders[0], *(turn + at for at in orders[1])], dtype=int)
        started = [step.transfer for step in steps if step.kind == START and step.transfer]
        staging = {transfer: staging_of(transfer, schedule.placed.mesh, self.cluster) for transfer in started}
        sinks = {sink.root for sink in (forward.sinks | backward.sinks).values() if sink}
        groups = fusion_groups(
            steps, {*sinks, *(each.root for each in schedule.saved)}.__contains__, schedule.placed, turn
        )
        changes = memory_changes(schedule, backward, staging, self.cluster, self.loop, short.counts, groups)
        taken, freed = changes[:, :, [*order, len(steps)]]
        memory = (taken - freed).cumsum(1) + freed
        return Simulation(short, steps, turn, *self.time(steps, schedule.placed, staging, groups), order, memory)

    def _prices(self, steps: Sequence[Step], placed: Placed, groups: Sequence[Group]) -> list[Price]:
        """The steps of a group share its time as they would have shared a longer one."""
        prices = [(0.0, []) if step.transfer else self._price(step, placed) for step in steps]
        for group in groups:
            share = min(1.0, group.seconds(self.cluster) / sum(prices[at][0] for at in group.steps))
            prices[group.steps.start : group.steps.stop] = [(share * prices[at][0], []) for at in group.steps]
        return prices

    def _price(self, step: Step, placed: Placed) -> Price:
        if step.handover:
            sent, received = step.handover.nbytes(placed.stages)
            latency, per_byte = send_cost(placed.stage_axis or 0, placed.mesh, self.cluster)
            launches = self.cluster.launch_seconds * sum(len(parcel.takers) + 1 for parcel in step.handover.sent)
            wire = latency + max(sent, received) * (1 - 1 / placed.stages) * per_byte
            return launches + wire + copy_seconds(sent + received, self.cluster), []
        if step.chunks:
            return self._price_chunks(step.chunks)
        if step.strips:
            return self._price_strips(step, step.strips, placed)
        if step.product:  # it reads and writes the sum while it multiplies
            nbytes = step.product.outputs[0].numel * step.node.result.itemsize
            return math.hypot(self._price(step.product, placed)[0], copy_seconds(nbytes, self.cluster)), []
        if step.kind not in (COMPUTE, ACCUMULATE):
            return self.cluster.launch_seconds + copy_seconds(step.outputs[0].nbytes, self.cluster), []
        node, cluster = step.node, self.cluster
        menu, choice = placed.menus[node], placed.choices[node]
        key = (menu, choice, step.is_for_state, *[value.stride for value in node.operands])
        if key not in self.known:
            self.known[key] = node_price(node, menu, choice, cluster, step.is_for_state)
        return self.known[key]

    def _price_chunks(self, chunks: Chunking) -> Price:
        cluster, placed, steps = self.cluster, chunks.placed, chunks.all_steps
        prices = self._prices(steps, placed, fusion_groups(steps, chunks.outputs.__contains__, placed))
        seconds = sum(own for own, _ in prices)
        for buffer in (buffer for buffer in (*chunks.inputs, *chunks.outputs) if buffer.layout[-1]):
            traffic = 2 * buffer.nbytes
            if buffer.layout[-1] == PENDING:
                wide = buffer.nbytes * max(1, 4 // buffer.value.itemsize)
                traffic = wide if buffer in chunks.products else buffer.nbytes + 2 * wide
            seconds += cluster.launch_seconds + stream_seconds(traffic, cluster)
        return chunks.count * seconds, chunks.count * [each for _, own in prices for each in own]

    def _price_strips(self, step: Step, strips: Strips, placed: Placed) -> Price:
        """Nothing hides the last strip's reduction. Each strip reads the left operand again."""
        cluster, transfer, count = self.cluster, strips.transfer, strips.count
        whole = self._price(Step(COMPUTE, step.node, [], []), placed)[0]
        staging, launch = staging_of(transfer, placed.mesh, cluster), cluster.launch_seconds
        strip = math.hypot(whole / count, stream_seconds(step.inputs[-2].nbytes, cluster)) + 3 * launch
        strip += staging.packing_seconds
        joining = count * staging.unpacking_seconds + launch + copy_seconds(step.outputs[0].nbytes, cluster)
        besides = [strip * cluster.overlaps] * (count - 1) + [0.0]
        return count * strip + joining, [Interlude(transfer.kind, transfer.axes, staging.wire, x) for x in besides]

    def time(
        self, steps: list[Step], placed: Placed, staging: dict[Transfer, Staging], groups: Sequence[Group]
    ) -> tuple[np.ndarray, dict[int, list[Flight]]]:
        cluster = self.cluster
        now, free, arrival = 0.0, [0.0] * len(placed.mesh), {}
        seconds: list[float] = []
        flights: dict[int, list[Flight]] = {}

        def send(kind: str, axes: tuple[int, ...], nbytes: int) -> float:
            latency, per_byte = collective_cost(kind, axes, placed.mesh, cluster)
            start = max(now, *(free[axis] for axis in axes))
            end = start + latency + nbytes * per_byte
            flights.setdefault(len(seconds), []).append(Flight(kind, axes, nbytes, start - began, end - began))
            for axis in axes:
                free[axis] = end
            return end

        calls, stretch_began = calls_by_stretch(steps, placed, groups) if cluster.is_gpu else {}, 0.0
        for step, (own, interludes) in zip(steps, self._prices(steps, placed, groups), strict=True):
            began, transfer = now, step.transfer
            if transfer is None:
                now += cluster.together(own - sum(each.beside for each in interludes), max(now, *free) - now)
                for kind, axes, nbytes, beside in interludes:
                    end = send(kind, axes, nbytes)
                    now = max(now + cluster.together(beside, end - now), end)
            elif step.kind == START:
                now += cluster.launch_seconds + staging[transfer].packing_seconds
                arrival[transfer] = send(transfer.kind, transfer.axes, staging[transfer].wire)
                now = now if cluster.overlaps else arrival[transfer]
            else:
                now = max(now, arrival[transfer]) + staging[transfer].unpacking_seconds
            if len(seconds) in calls:
                now = stretch_began = max(now, stretch_began + calls[len(seconds)] * cluster.host_seconds)
            seconds.append(now - began)
        return np.array(seconds), flights


def _order(phase: Phase, repeats: Sequence[Repeat], is_backward: bool) -> list[int] | None:
    """The positions of the steps, with each repeat's windows as often as the whole model has them."""
    order = list(range(len(phase.steps)))
    for repeat in (repeats if is_backward else reversed(repeats)) if order else ():
        openers = [repeat.start - repeat.period, repeat.start, repeat.left_out.stop]
        if is_backward:
            openers = [segment + repeat.period - 1 for segment in reversed(openers)]
        if not all(segment in phase.windows for segment in openers):
            return None
        before, start, stop = (phase.windows[segment].start for segment in openers)
        if stop - start != start - before:
            return None
        order[start:stop] *= 1 + repeat.copies
    return order
