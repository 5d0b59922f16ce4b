"""Put the simulated phases of a step with microbatches in the timetable's order, for every stage's time and memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoparallel.cost.moves import send_cost
from autoparallel.cost.optimizer import Update
from autoparallel.microbatches.body import Body
from autoparallel.microbatches.handover import HandOver
from autoparallel.microbatches.schedule import LoopSchedule
from autoparallel.microbatches.timetable import POST, RUN, SEND, SETTLE, Action, Link, Turn
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.liveness import KINDS, changes_of, optimizer_update
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.simulator import Flight, Simulator

PROLOGUE, EPILOGUE = "prologue", "epilogue"
# A step with more turns than about this many is played with fewer microbatches, though with enough groups of them to
# reach its steady state. The rest is inserted into the timeline in `_INSERTED_PARTS` parts.
_MOST_TURNS, _LEAST_GROUPS, _INSERTED_PARTS = 2048, 4, 256


class PlayedPhase(NamedTuple):
    """The simulation of one phase by itself. Its memory is by kind, on top of what was held when it began."""

    phase: Phase
    seconds: np.ndarray
    flights: dict[int, list[Flight]]
    rise: np.ndarray  # at its peak
    change: np.ndarray  # at its end


class Busy(NamedTuple):
    kind: str
    start: float
    end: float


@dataclass(frozen=True)
class LoopSimulation:
    """The predicted time and memory of a step with microbatches.

    Lists are by stage. A stage's memory is by (moment, kind), and its last two moments follow the loop.
    """

    schedule: LoopSchedule
    turns: dict[Turn, PlayedPhase]
    ends: list[tuple[PlayedPhase, PlayedPhase]]
    busy: list[list[Busy]]
    memory: list[np.ndarray]
    moments: list[list[float]]
    sends: dict[Link, tuple[int, float]]  # the bytes and the seconds of each, for one microbatch
    optimizer_time: float

    @property
    def step_time(self) -> float:
        return max(own[-1].end for own in self.busy)

    @property
    def instructions(self) -> list[Instruction]:
        """The instructions of one microbatch."""
        return [instr for played in self.turns.values() for instr in played.phase.instructions]

    @property
    def stage_peaks(self) -> list[int]:
        return [int(own.sum(1).max()) for own in self.memory]

    @property
    def peak_memory(self) -> int:
        return max(self.stage_peaks)

    @property
    def fullest(self) -> int:
        return int(np.argmax(self.stage_peaks))

    @property
    def peak_by_kind(self) -> dict[str, int]:
        own = self.memory[self.fullest]
        return dict(zip(KINDS, map(int, own[own.sum(1).argmax()]), strict=True))

    @property
    def peaks(self) -> np.ndarray:
        """The peak bytes of any stage until the loop ends, and after it."""
        totals = [own.sum(1) for own in self.memory]
        return np.array([max(own[:-2].max() for own in totals), max(own[-2:].max() for own in totals)])


def simulate_loop(placed: Placed, simulator: Simulator) -> LoopSimulation:
    """Simulate a step with microbatches, pricing every microbatch as the largest."""
    return _Player(LoopSchedule(placed), simulator).run()


def counts_to_play(count: int, stages: int, rounds: int) -> tuple[int, ...]:
    """Return the count of microbatches itself, or two smaller ones whose difference shows the steady state's pace.

    Microbatches go through the chunks in groups. The smaller counts keep the groups' size, and so the peak memory.
    """
    groups, enough = max(1, count // stages), max(_LEAST_GROUPS, _MOST_TURNS // (2 * stages * stages * rounds))
    return (count,) if groups <= 3 * enough else tuple(-(-count * each // groups) for each in (enough, 2 * enough))


def _lengthen(
    busy: list[list[Busy]],
    moments: list[list[float]],
    turns: Mapping[Turn, PlayedPhase],
    body: Body,
    count: int,
    period: float,
) -> None:
    """Insert `count` more microbatches of the steady state into the middle of each stage's times."""
    loads: list[dict[str, float]] = [defaultdict(float) for _ in busy]
    for turn, played in turns.items():
        loads[body.stage_of(turn.chunk)][turn.kind] += count * float(played.seconds.sum())
    added = max(count * period, *(sum(load.values()) for load in loads))
    for own, times, load in zip(busy, moments, loads, strict=True):
        middle = len(own) // 2
        cut, inserted = own[middle - 1].end, []
        for part in range(_INSERTED_PARTS):
            edges = itertools.accumulate(
                (s / _INSERTED_PARTS for s in load.values()), initial=cut + added * part / _INSERTED_PARTS
            )
            inserted += [Busy(kind, *span) for kind, span in zip(load, itertools.pairwise(edges), strict=True)]
        own[middle:] = [*inserted, *(Busy(kind, start + added, end + added) for kind, start, end in own[middle:])]
        times[:] = [time + added * (time > cut) for time in times]


class _Player:
    def __init__(self, schedule: LoopSchedule, simulator: Simulator) -> None:
        self.schedule, self.simulator, self.placed = schedule, simulator, schedule.placed
        self.body, ends = schedule.largest.body, schedule.ends
        self.stored = {buffer for node, buffer in ends.sources.items() if node.kind in ("parameter", "buffer")}
        # What each stage is given, and what it returns.
        self.given = [{*prologue.sources.values()} for prologue in schedule.prologues]
        self.results = [{sink.root for sink in each.sinks.values() if sink} for each in schedule.epilogues]
        self.gradients = {sink.root for node, sink in ends.sinks.items() if sink and node.backward}
        self.gradients |= {total for total in schedule.homes if total.value.node.differentiates}
        crossings = [each for link in self.body.crossings.values() for each in link]
        self.activations = {buffer.root for kept in self.body.kept.values() for buffer in kept}
        self.activations |= {each.received for each in crossings}.union(*self.results)

    def _kind(self, buffer: Buffer) -> str:
        if buffer in self.stored or buffer in self.gradients:
            return "parameters" if buffer in self.stored else "gradients"
        return (
            "gathered weights" if buffer.is_weight else "activations" if buffer in self.activations else "temporaries"
        )

    def _nbytes(self, buffers: Collection[Buffer]) -> np.ndarray:
        found = np.zeros(len(KINDS), dtype=np.int64)
        for buffer in buffers:
            found[KINDS.index(self._kind(buffer))] += buffer.nbytes
        return found

    def _play(
        self,
        phase: Phase,
        stays: Callable[[Buffer], bool],
        sent: Collection[Buffer] | None = None,
        given: Set[Buffer] = frozenset(),
    ) -> PlayedPhase:
        """Simulate one phase, freeing each buffer after its last use, whoever made it, unless it `stays`.

        `sent` is None for a prologue or an epilogue, since only turns send or are compiled.
        """
        is_read_later = None if sent is None else lambda each: stays(each) or each in sent
        seconds, flights, lives = self.simulator.play(
            phase.instructions, self.placed, phase.sources.values(), is_read_later
        )
        end = len(phase.instructions)
        changes = changes_of(lives.spans, end + 1)
        own = {buffer for buffer in phase.made() if buffer.base is None} - given - lives.unwritten
        for buffer in lives.dies.keys() | own:
            row = KINDS.index(self._kind(buffer))
            changes[0, row, lives.born.get(buffer, 0)] += buffer.nbytes * (buffer in own)
            if not stays(buffer):
                changes[1, row, end if buffer in (sent or ()) else lives.dies[buffer]] += buffer.nbytes
        held = (changes[0] - changes[1]).cumsum(1)
        during = held + changes[1]
        return PlayedPhase(phase, seconds, flights, during[:, during.sum(0).argmax()], held[:, -1])

    def _turns(self) -> dict[Turn, PlayedPhase]:
        early = {buffer.root for buffer in self.schedule.largest.early}
        later: dict[int, set[Buffer]] = defaultdict(set)  # by chunk
        played = {}
        for turn, phase in reversed(self.body.phases.items()):
            links = (crossings for link, crossings in self.body.crossings.items() if link.source == turn)
            sent, needed = {each.sent.root for crossings in links for each in crossings}, early | later[turn.chunk]
            played[turn] = self._play(phase, needed.__contains__, sent)
            later[turn.chunk].update(buffer.root for buffer in phase.borrowed())
        return played

    def _ends(self, stage: int) -> tuple[PlayedPhase, PlayedPhase]:
        given = self.given[stage]
        lasting, returned = (
            given | {buffer.root for buffer in self.schedule.lasting[stage]},
            given | self.results[stage],
        )
        prologue, epilogue = self.schedule.prologues[stage], self.schedule.epilogues[stage]
        return self._play(prologue, lasting.__contains__, given=given), self._play(epilogue, returned.__contains__)

    def run(self) -> LoopSimulation:
        placed, cluster = self.placed, self.simulator.cluster
        turns, ends = self._turns(), [self._ends(stage) for stage in range(placed.stages)]
        sends = {}
        for link, crossings in self.body.crossings.items():
            pair = self.body.stage_of(link.source.chunk), self.body.stage_of(link.target.chunk)
            latency, per_byte = send_cost(placed.stage_axis or 0, placed.mesh, cluster, pair)
            nbytes, is_local = sum(each.sent.nbytes for each in crossings), self._is_local(link)
            sends[link] = nbytes, 0.0 if is_local else len(crossings) * latency + nbytes * per_byte
        count = self.schedule.microbatching.iterations
        played = counts_to_play(count, placed.stages, self.schedule.microbatching.order.rounds)
        step_times = []
        for each in played:
            table = self.schedule.timetable(count=each)
            busy, moments = self._time(table.sequence, turns, ends, sends)
            step_times.append(max(own[-1].end for own in busy))
        if left_out := count - played[-1]:
            period = (step_times[1] - step_times[0]) / (played[1] - played[0])
            _lengthen(busy, moments, turns, self.body, left_out, period)
        training, stages = self.simulator.training, range(placed.stages)
        updates = [optimizer_update(self._trained(stage), placed, training, cluster) for stage in stages]
        memory = [self._memory(stage, table.by_stage[stage], turns, *ends[stage], updates[stage]) for stage in stages]
        are_serial = training.optimizer.is_in_lockstep and self.schedule.microbatching.homes
        updating = sum(each.seconds for each in updates) if are_serial else max(each.seconds for each in updates)
        return LoopSimulation(self.schedule, turns, ends, busy, memory, moments, sends, updating)

    def _trained(self, stage: int) -> list[Buffer]:
        sources, sinks = self.schedule.prologues[stage].sources, self.schedule.ends.sinks
        return [sources[n.leader] for n in sinks if n.kind == "parameter_gradient" and n.leader in sources]

    def _is_local(self, link: Link) -> bool:
        return self.body.stage_of(link.source.chunk) == self.body.stage_of(link.target.chunk)

    def _time(
        self,
        sequence: list[tuple[int, Action]],
        turns: dict[Turn, PlayedPhase],
        ends: list[tuple[PlayedPhase, PlayedPhase]],
        sends: dict[Link, tuple[int, float]],
    ) -> tuple[list[list[Busy]], list[list[float]]]:
        """Return, for each stage, its busy intervals and its clock after each action.

        A pair of stages has one stream for the sends in both directions.
        """
        overlaps = self.simulator.cluster.overlaps
        pairs = {link: frozenset(self.body.stage_of(turn.chunk) for turn in link) for link in sends}
        lengths = {turn: float(played.seconds.sum()) for turn, played in turns.items()}
        clocks = [float(prologue.seconds.sum()) for prologue, _ in ends]
        busy, moments = [[Busy(PROLOGUE, 0.0, clock)] for clock in clocks], [[0.0] for _ in clocks]
        issued: dict[tuple[Link, int], float] = {}
        arrivals: dict[tuple[Turn | Link, int], float] = defaultdict(float)
        free: dict[frozenset[int], float] = defaultdict(float)
        for stage, (verb, what, at) in sequence:
            if isinstance(what, Turn):
                start = max(clocks[stage], arrivals[what, at])
                clocks[stage] = start + lengths[what]
                busy[stage].append(Busy(what.kind, start, clocks[stage]))
            elif verb == SETTLE:
                clocks[stage] = max(clocks[stage], arrivals[what, at])
            else:
                clocks[stage] += sends[what][1] / 2 * (not overlaps)
                if (what, at) in issued:
                    pair = pairs[what]
                    free[pair] = max(free[pair], issued.pop((what, at)), clocks[stage]) + sends[what][1] * overlaps
                    arrivals[what, at], arrivals[what.target, at] = (
                        free[pair],
                        max(free[pair], arrivals[what.target, at]),
                    )
                elif not self._is_local(what):
                    issued[what, at] = clocks[stage]
            moments[stage].append(clocks[stage])
        alone = [self._until_handover(epilogue) for _, epilogue in ends]
        together = max(map(sum, zip(clocks, alone, strict=True)))
        for stage, (_, epilogue) in enumerate(ends):
            end = together + float(epilogue.seconds.sum()) - alone[stage]
            busy[stage] += [Busy(EPILOGUE, clocks[stage], clocks[stage] + alone[stage]), Busy(EPILOGUE, together, end)]
            moments[stage] += [together, end]
        return busy, moments

    def _until_handover(self, played: PlayedPhase) -> float:
        instructions = played.phase.instructions
        first = next((at for at, instr in enumerate(instructions) if isinstance(instr, HandOver)), len(instructions))
        return float(played.seconds[:first].sum())

    def _memory(
        self,
        stage: int,
        actions: list[Action],
        turns: dict[Turn, PlayedPhase],
        prologue: PlayedPhase,
        epilogue: PlayedPhase,
        update: Update,
    ) -> np.ndarray:
        schedule, loop, ends = self.schedule, self.simulator.training, self.schedule.ends
        trained, states, scratch = self._trained(stage), update.state_nbytes, update.scratch_nbytes
        given = self.given[stage]
        outputs = {sink.root for node, sink in ends.sinks.items() if sink and node.kind == "output"} - given
        start = self._nbytes(given) + self._nbytes(outputs) * loop.keeps_outputs  # the last step's outputs
        start[KINDS.index("optimizer")] = states
        start[KINDS.index("gradients")] += sum(buffer.nbytes for buffer in trained) * loop.keeps_gradients
        totals = [total for total, home in schedule.homes.items() if home == stage]
        none, rows = start * 0, dict[tuple[str, Turn | Link], tuple[np.ndarray, np.ndarray]]()
        rows |= {(RUN, turn): (played.rise, played.change) for turn, played in turns.items()}
        for link, crossings in self.body.crossings.items():
            sent = self._nbytes({each.sent.root for each in crossings})
            received = self._nbytes([each.received for each in crossings])
            queued = sent + received * self._is_local(link)
            rows |= {(POST, link): (received, received), (SEND, link): (queued, queued), (SETTLE, link): (none, -sent)}
        numbers = {key: at for at, key in enumerate(rows)}
        rises, changes = np.array(list(rows.values()))[[numbers[action[:2]] for action in actions]].transpose(1, 0, 2)
        looping = start + prologue.change + self._nbytes(totals)
        read = given | {buffer.root for buffer in epilogue.phase.borrowed()}
        after = looping + changes.sum(0) - self._nbytes({b.root for b in schedule.lasting[stage]} - read)
        stepping = self._nbytes(given | self.results[stage])
        stepping[[KINDS.index("optimizer"), KINDS.index("temporaries")]] += states, scratch
        return np.array(
            [start + prologue.rise, *(looping + changes.cumsum(0) - changes + rises), after + epilogue.rise, stepping]
        )
