"""Predict the time and the memory of a step that runs forward and backward once.

Of a stretch of blocks that are planned alike, only a few are scheduled. The middle one stands for the rest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from autoparallel.cost.optimizer import Update
from autoparallel.ir.bodies import Bodies, Repeat, Shortened
from autoparallel.ir.nodes import Node
from autoparallel.ir.tangents import expected_tangents
from autoparallel.passes.scheduling import Schedule
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.liveness import KINDS, Lifetimes, changes_of, optimizer_update
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.simulator import Flight, Simulator


class Event(NamedTuple):
    instruction: Instruction
    start: float
    end: float


class Prediction(Protocol):
    """What the search reads of a step's simulation, however the step is executed."""

    @property
    def step_time(self) -> float: ...
    @property
    def optimizer_time(self) -> float: ...
    @property
    def peak_memory(self) -> int: ...
    @property
    def peak_by_kind(self) -> dict[str, int]: ...
    @property
    def peaks(self) -> np.ndarray: ...
    @property
    def instructions(self) -> list[Instruction]: ...


def total_time(prediction: Prediction) -> float:
    """Return the seconds that the search minimises: forward, backward and the optimizer's update."""
    return prediction.step_time + prediction.optimizer_time


@dataclass(frozen=True)
class Simulation:
    """The predicted time and memory of a step that runs forward once and then backward once.

    `instructions` are those of the shortened graph. `order` lists the whole model's instructions as positions in them.
    """

    short: Shortened
    instructions: list[Instruction]
    scheduled_forward: int  # how many of them are forward's
    seconds: np.ndarray  # of each on the compute stream; a wait lasts as long as it blocks
    flights: dict[int, list[Flight]]  # by the instruction that starts them, timed from its start
    order: np.ndarray
    memory: np.ndarray  # bytes by (kind, instruction in order); one more column is the optimizer's step
    optimizer_time: float

    @cached_property
    def _clock(self) -> list[float]:
        return [0.0, *self.seconds[self.order].cumsum().tolist()]

    @cached_property
    def events(self) -> list[Event]:
        return list(map(Event, map(self.instructions.__getitem__, self.order.tolist()), self._clock, self._clock[1:]))

    @cached_property
    def transfers(self) -> list[Flight]:
        return [
            flight._replace(start=began + flight.start, end=began + flight.end)
            for at, began in zip(self.order.tolist(), self._clock, strict=False)
            for flight in self.flights.get(at, ())
        ]

    @property
    def forward_instructions(self) -> int:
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
        """The peak bytes before and after the middle of backward. Activations make the first, gradients the second."""
        total, middle = self.memory.sum(0), (self.forward_instructions + len(self.order)) // 2
        return np.array([total[: middle + 1].max(), total[middle:].max()])


def simulate_step(placed: Placed, bodies: Bodies, simulator: Simulator) -> Simulation:
    flags = (nodes.__contains__ for nodes in (placed.recomputed, placed.offloaded) if nodes)
    repeats = bodies.repeats(placed.strategy_sets.__getitem__, placed.choices.__getitem__, *flags)
    for short in map(bodies.shortened, (repeats, ())):
        if found := simulate_schedule(Schedule(placed.shortened(short)), short, simulator):
            return found
    raise AssertionError("a graph with nothing left out can be played")


def simulate_schedule(schedule: Schedule, short: Shortened, simulator: Simulator) -> Simulation | None:
    """Simulate the schedule of a shortened graph as the whole model's.

    Return None if the blocks are so light that their windows are joined, and so cannot be repeated.
    """
    forward, backward = schedule.forward, schedule.backward(expected_tangents(short.graph))
    orders = [_order(forward, short.repeats, is_backward=False), _order(backward, short.repeats, is_backward=True)]
    if orders[0] is None or orders[1] is None:
        return None
    instructions, turn = forward.instructions + backward.instructions, len(forward.instructions)
    order = np.array([*orders[0], *(turn + at for at in orders[1])], dtype=int)
    kept = {each.root for each in (*(forward.sinks | backward.sinks).values(), *schedule.saved) if each}
    played = simulator.play(instructions, schedule.placed, forward.sources.values(), kept.__contains__, turn)
    parameters = [node.leader for node in backward.sinks if node.kind == "parameter_gradient" and node.leader]
    trained = [forward.sources[node] for node in parameters for _ in range(short.counts.get(node, 1))]
    update = optimizer_update(trained, schedule.placed, simulator.training, simulator.cluster)
    changes = _memory_changes(schedule, backward, played.lifetimes, simulator, short.counts, trained, update)
    taken, freed = changes[:, :, [*order, len(instructions)]]
    memory = (taken - freed).cumsum(1) + freed
    return Simulation(short, instructions, turn, played.seconds, played.flights, order, memory, update.seconds)


def _memory_changes(
    schedule: Schedule,
    backward: Phase,
    lives: Lifetimes,
    simulator: Simulator,
    counts: Mapping[Node, int],
    trained: Sequence[Buffer],
    update: Update,
) -> np.ndarray:
    """Return the bytes taken before, and freed after, each instruction, with shape (2, kinds, instructions + 1).

    The last column is the optimizer's step. State that is there from the start is taken as many times as `counts` says.
    """
    forward, loop = schedule.forward, simulator.training
    turn = len(forward.instructions)
    end = turn + len(backward.instructions)
    born, dies, spans = lives.born | dict.fromkeys(backward.sources.values(), turn), lives.dies, lives.spans
    dies |= dict.fromkeys([*forward.sources.values(), *backward.sources.values()], end)
    saved = {buffer.root for buffer in schedule.saved}
    differentiated = {node.leader for node in backward.sources}
    for buffer in saved:
        dies[buffer] = max(dies[buffer], turn)
    for node, sink in (forward.sinks | backward.sinks).items():
        if sink is not None:
            dies[sink.root] = max(dies[sink.root], end if node.backward or node in differentiated else turn - 1)
    outputs = {sink.root for node, sink in forward.sinks.items() if sink and node.kind == "output"}
    outputs = outputs - set(forward.sources.values()) if loop.keeps_outputs else set()
    dies |= dict.fromkeys(outputs, end)
    spans.append(("activations", sum(buffer.nbytes for buffer in outputs), 0, max(turn - 1, 0)))  # the last step's
    gradients = {sink.root for sink in backward.sinks.values() if sink}
    stored = {buffer for node, buffer in forward.sources.items() if node.kind in ("parameter", "buffer")}
    copies = {buffer: counts.get(node, 1) for node, buffer in forward.sources.items()}
    for buffer, birth in born.items():
        kind = "activations" if buffer in saved or buffer in outputs else "temporaries"
        kind = "gathered weights" if buffer.is_weight else kind
        kind = "parameters" if buffer in stored else "gradients" if buffer in gradients else kind
        spans.append((kind, buffer.nbytes * copies.get(buffer, 1), birth, dies[buffer]))
    spans += [("optimizer", update.state_nbytes, 0, end), ("temporaries", update.scratch_nbytes, end, end)]
    spans.append(("gradients", sum(buffer.nbytes for buffer in trained) * loop.keeps_gradients, 0, max(end - 1, 0)))
    return changes_of(spans, end + 1)


def _order(phase: Phase, repeats: Sequence[Repeat], is_backward: bool) -> list[int] | None:
    """Return the instructions' positions, with each repeat's windows as often as the whole model has them.

    Return None if the windows do not line up with the repeats.
    """
    order = list(range(len(phase.instructions)))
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
