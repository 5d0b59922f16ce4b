"""Condense a simulation: where its time and memory go."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from autoparallel.ir.nodes import LOOP, SHARE, Node
from autoparallel.ir.sharding.route import ALL_GATHER
from autoparallel.plans.details import ACTIVITIES, IDLE, Collective, Lane, Stage
from autoparallel.schedule import collectives
from autoparallel.schedule.instructions import Instruction
from autoparallel.schedule.liveness import KINDS
from autoparallel.schedule.offload.copies import HostTransfer
from autoparallel.schedule.simulator import Flight
from autoparallel.search.simulation import Simulation

_TIME_SLICES = 1200
_MEMORY_SLICES = 200
_LETTERS = {activity.replace("-", "_"): letter for letter, activity in ACTIVITIES.items()}


class Profile:
    def __init__(self, simulation: Simulation) -> None:
        self.weights, self.simulation = simulation.short.graph.weights, simulation
        turn = simulation.scheduled_forward
        self.scheduled_letters = [self._letter(instr, at < turn) for at, instr in enumerate(simulation.instructions)]
        self.letters = [self.scheduled_letters[at] for at in simulation.order.tolist()]

    def _letter(self, instr: Instruction, in_forward: bool) -> str:
        """Return the letter of an instruction's activity.

        Packing and unpacking a collective count as waiting for it.
        """
        if instr.only_communicates:
            return "h" if isinstance(instr, HostTransfer) else "w"
        again = (
            instr.does_arithmetic
            and not instr.node.backward
            and instr.node not in self.weights
            and instr.node.time == LOOP
        )
        return "f" if in_forward else "r" if again else "b"

    def seconds(self) -> dict[str, float]:
        totals = dict.fromkeys("frbw" + "h" * ("h" in self.scheduled_letters), 0.0)
        for letter, event in zip(self.letters, self.simulation.events, strict=True):
            totals[letter] += event.end - event.start
        return {ACTIVITIES[letter]: round(float(seconds), 9) for letter, seconds in totals.items()}

    def by_module(self) -> dict[str, dict[str, float]]:
        """Return each module's own seconds, and counts of what backward recomputes or gathers again.

        A bucket's time is shared among its modules by bytes.
        """
        costs: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

        def share_out(transfer: collectives.Transfer, key: str, seconds: float) -> None:
            total = sum(move.moved_nbytes for move in transfer.moves) or 1
            for move in transfer.moves:
                costs[self._module(move.node)][key] += seconds * move.moved_nbytes / total

        simulation = self.simulation
        for at, (instr, seconds) in enumerate(zip(simulation.instructions, simulation.seconds.tolist(), strict=True)):
            flying = sum(flight.end - flight.start for flight in simulation.flights.get(at, ()))
            if isinstance(instr, collectives.Collective):
                share_out(instr.transfer, "waiting_seconds", seconds)
                share_out(instr.transfer, "collective_seconds", flying)
                if instr.transfer.kind == ALL_GATHER and at >= simulation.scheduled_forward:
                    for move in instr.transfer.moves:
                        costs[self._module(move.node)]["regathers"] += move.inputs[0].is_weight
            elif isinstance(instr, HostTransfer):
                costs[self._module(instr.node)]["waiting_seconds"] += seconds
            elif seconds:
                own = costs[self._module(instr.node)]
                own["compute_seconds"] += seconds
                own["collective_seconds"] += flying
                own["recomputations"] += self.scheduled_letters[at] == "r"
        pairs = simulation.short.standing_for.items()
        typical = {node.module: other.module for node, other in pairs if node.kind != SHARE}
        return {path: costs[other] for path, other in typical.items()}

    def _module(self, node: Node) -> str:
        parameter = node.leader if node.kind == "parameter_gradient" else self.weights.get(node)
        return (parameter or node).module

    def flights(self) -> list[tuple[Flight, float]]:
        """Return each collective with the number of calls that it stands for. It lasts as long as they all do."""
        return [(flight, 1.0) for flight in self.simulation.transfers]

    def collectives(self, axis_names: Sequence[str]) -> list[Collective]:
        found = defaultdict(list)
        for flight, calls in self.flights():
            found[flight.axes, flight.kind].append((flight, calls))
        return [
            Collective(
                kind=ACTIVITIES[_LETTERS[kind]],
                axis=" + ".join(axis_names[axis] for axis in axes),
                calls=round(sum(calls for _, calls in flights)),
                nbytes=round(sum(flight.nbytes * calls for flight, calls in flights)),
                seconds=round(float(sum(flight.end - flight.start for flight, _ in flights)), 9),
            )
            for (axes, kind), flights in sorted(found.items())
        ]

    def timeline(self, axis_names: Sequence[str]) -> list[Lane]:
        lanes: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
        for letter, event in zip(self.letters, self.simulation.events, strict=True):
            lanes["compute"][letter].append((event.start, event.end))
        for axis, name in enumerate(axis_names):
            for flight in self.simulation.transfers:
                if axis in flight.axes:
                    lanes[f"{name} collectives"][_LETTERS[flight.kind]].append((flight.start, flight.end))
        return [Lane(name=name, samples=letters_of(lane, self.simulation.step_time)) for name, lane in lanes.items()]

    def stages(self) -> list[Stage]:
        """Return an entry for each stage, or none if all ranks run the whole graph."""
        return []

    def memory(self) -> dict[str, list[int]]:
        simulation = self.simulation
        return memory_slices(simulation.memory, [event.end for event in simulation.events], simulation.step_time)


def memory_slices(memory: np.ndarray, ends: Sequence[float], step_time: float) -> dict[str, list[int]]:
    """Return, by kind, the thousandths of the peak at the highest point of each of the step's equal slices.

    `memory` is indexed by (kind, moment), and `ends` says when each moment but the last is over.
    """
    total = memory.sum(0)
    edges = np.searchsorted(ends, np.linspace(0, step_time, _MEMORY_SLICES + 1)).tolist()
    edges[-1] = len(total) - 1
    highest = [first + total[first : last + 1].argmax() for first, last in itertools.pairwise(edges)]
    shares = np.rint(memory[:, highest] * 1000 / max(total.max(), 1)).astype(int)
    return dict(zip(KINDS, shares.tolist(), strict=True))


def letters_of(lane: Mapping[str, Sequence[tuple[float, float]]], step_time: float) -> str:
    """Return a lane of the timeline as one letter for each equal slice of the step.

    Each slice goes to the activity in it that has been shown least for its time so far, so that short, regular events
    keep their share.
    """
    edges = np.linspace(0, step_time, _TIME_SLICES + 1)
    shares = {}
    for letter, events in lane.items():
        times = np.array(events)
        busy = np.repeat(np.cumsum([0, *(times[:, 1] - times[:, 0])]), 2)[1:-1]
        shares[letter] = np.diff(np.interp(edges, times.ravel(), busy)) * _TIME_SLICES / (step_time or 1)
    shares[IDLE] = 1 - sum(shares.values(), np.zeros(_TIME_SLICES))
    names, owed, chosen = list(shares), [0.0] * len(shares), []
    for parts in np.array(list(shares.values())).T.tolist():
        present = [at for at, part in enumerate(parts) if part > 1e-6]
        for at in present:
            owed[at] += parts[at]
        most = max(present, key=owed.__getitem__)
        owed[most] -= 1
        chosen.append(names[most])
    return "".join(chosen)
