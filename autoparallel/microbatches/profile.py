"""Condense the simulation of a step with microbatches: the average stage's costs, and each stage's own timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autoparallel.ir.nodes import LOOP
from autoparallel.microbatches.simulation import LoopSimulation, PlayedPhase
from autoparallel.microbatches.timetable import BACKWARD, FORWARD, WEIGHTS
from autoparallel.plans.details import Collective, Lane, Stage
from autoparallel.plans.report.reading import fold_paths
from autoparallel.schedule.instructions import Instruction
from autoparallel.schedule.simulator import Flight
from autoparallel.search.profile import Profile, letters_of, memory_slices
from autoparallel.search.simulation import Simulation
from autoparallel.search.workload import Workload

_LETTERS = {FORWARD: "f", BACKWARD: "b", WEIGHTS: "d"}


def _as_one_step(simulation: LoopSimulation, workload: Workload) -> tuple[Simulation, list[float]]:
    """Return the average stage's work as one flat simulation, and how often that stage runs each instruction.

    Each phase appears once, and lasts as long as it keeps the average stage busy.
    """
    stages, count = len(simulation.ends), simulation.schedule.microbatching.iterations
    turns = sorted(simulation.turns.items(), key=lambda item: item[0].kind != FORWARD)
    phases: list[tuple[PlayedPhase, float]] = [(prologue, 1 / stages) for prologue, _ in simulation.ends]
    phases += [(played, count / stages) for _, played in turns]
    forward = sum(
        len(played.phase.instructions) for played, _ in phases[: stages + sum(t.kind == FORWARD for t, _ in turns)]
    )
    phases += [(epilogue, 1 / stages) for _, epilogue in simulation.ends]
    instructions, times, flights = list[Instruction](), list[float](), {}
    for played, often in phases:
        for at, own in played.flights.items():
            flights[len(instructions) + at] = [
                each._replace(start=each.start * often, end=each.end * often) for each in own
            ]
        instructions += played.phase.instructions
        times += [often] * len(played.phase.instructions)
    seconds = np.concatenate([played.seconds for played, _ in phases]) * times
    short, order = workload.bodies.shortened(()), np.arange(len(instructions))
    return Simulation(short, instructions, forward, seconds, flights, order, np.zeros(0), 0.0), times


class LoopProfile(Profile):
    def __init__(self, simulation: LoopSimulation, workload: Workload) -> None:
        flat, self._times = _as_one_step(simulation, workload)
        super().__init__(flat)
        self._looped, self._workload = simulation, workload

    def seconds(self) -> dict[str, float]:
        busy = super().seconds()
        idle = round(max(0.0, self._looped.step_time - sum(busy.values())), 9)
        return busy | {"bubbles": idle} if len(self._looped.ends) > 1 else busy

    def flights(self) -> list[tuple[Flight, float]]:
        return [(flight, self._times[at]) for at, own in self.simulation.flights.items() for flight in own]

    def collectives(self, axis_names: Sequence[str]) -> list[Collective]:
        found, schedule = super().collectives(axis_names), self._looped.schedule
        if (axis := schedule.placed.stage_axis) is not None:
            often, sends = schedule.microbatching.iterations / schedule.placed.stages, self._looped.sends.values()
            nbytes, seconds = (often * sum(each[at] for each in sends) for at in range(2))
            calls = round(often * len(sends))
            found.append(
                Collective(kind="send", axis=axis_names[axis], calls=calls, nbytes=int(nbytes), seconds=seconds)
            )
        return found

    def timeline(self, axis_names: Sequence[str]) -> list[Lane]:
        lanes = []
        for stage, busy in enumerate(self._looped.busy):
            lane = defaultdict(list)
            for each in busy:
                lane[_LETTERS.get(each.kind, "w")].append((each.start, each.end))
            name = f"stage {stage}" if len(self._looped.busy) > 1 else "compute"
            lanes.append(Lane(name=name, samples=letters_of(lane, self._looped.step_time)))
        return lanes

    def memory(self) -> dict[str, list[int]]:
        looped, stage = self._looped, self._looped.fullest
        return memory_slices(looped.memory[stage].T, looped.moments[stage][:-1], looped.step_time)

    def stages(self) -> list[Stage]:
        looped, segments = self._looped, self._workload.segments
        if len(looped.ends) == 1:
            return []
        names: list[dict[str, None]] = [{} for _ in looped.ends]
        weights = self._workload.graph.weights
        for node, chunk in looped.schedule.largest.body.chunks.of.items():
            reads_weight = node not in weights and any(value.node in weights for value in node.operands)
            if reads_weight and node.time == LOOP and not node.backward:
                names[looped.schedule.largest.body.stage_of(chunk)][
                    segments.names[segments.index[node]] or node.module or "the model"
                ] = None
        return [
            Stage(
                modules=fold_paths(list(own)),
                peak_memory=peak,
                bubble_seconds=round(max(0.0, looped.step_time - sum(each.end - each.start for each in busy)), 9),
            )
            for own, peak, busy in zip(names, looped.stage_peaks, looped.busy, strict=True)
        ]
