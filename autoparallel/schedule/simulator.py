"""The simulator: it predicts the time and the memory of a list of instructions from each one's own cost.

One stream computes, each mesh axis has one for its collectives, and the host's link has one for each direction.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import collective_cost
from autoparallel.ops.cost import CostCache
from autoparallel.schedule.collectives import Collective, Staging, Start, Transfer, staging_of
from autoparallel.schedule.fusion import Group, fused_costs, fusion_groups
from autoparallel.schedule.instructions import Buffer, Instruction
from autoparallel.schedule.liveness import Lifetimes, Training
from autoparallel.schedule.offload.copies import HostTransfer, StartCopies
from autoparallel.schedule.placed import Placed


class Flight(NamedTuple):
    """One collective on the wire."""

    kind: str
    axes: tuple[int, ...]
    nbytes: int
    start: float
    end: float


class Played(NamedTuple):
    seconds: np.ndarray  # of each instruction on the compute stream; a wait lasts as long as it blocks
    flights: dict[int, list[Flight]]  # by the instruction that starts them, timed from its start
    lifetimes: Lifetimes


class Simulator:
    """A simulator of instruction lists. It caches the ops' costs, so further schedules of a graph are cheap."""

    def __init__(self, cluster: Cluster, training: Training) -> None:
        self.cluster, self.training, self.costs = cluster, training, CostCache(cluster)

    def play(
        self,
        instructions: list[Instruction],
        placed: Placed,
        given: Iterable[Buffer],
        is_read_later: Callable[[Buffer], bool] | None,
        turn: int = 0,
    ) -> Played:
        """Simulate instructions that start from the `given` buffers.

        A compiler must write the buffers that are read later, and fuses nothing across the position `turn`. If
        `is_read_later` is None, these instructions are never compiled.
        """
        started = [instr.transfer for instr in instructions if isinstance(instr, Start)]
        staging = {transfer: staging_of(transfer, placed.mesh, self.cluster) for transfer in started}
        groups = fusion_groups(instructions, is_read_later, placed, turn) if is_read_later else []
        lifetimes = Lifetimes(instructions, given, staging, placed, self.cluster, groups)
        return Played(*self._time(instructions, placed, staging, groups), lifetimes)

    def _time(
        self, instructions: list[Instruction], placed: Placed, staging: dict[Transfer, Staging], groups: Sequence[Group]
    ) -> tuple[np.ndarray, dict[int, list[Flight]]]:
        cluster = self.cluster
        now, free, arrival = 0.0, [0.0] * len(placed.mesh), {}
        link_free, copied = [0.0, 0.0], dict[Buffer, float]()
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

        calls, stretch_began = _calls_by_stretch(instructions, placed, groups) if cluster.is_gpu else {}, 0.0
        for instr, (own, interludes) in zip(
            instructions, fused_costs(instructions, groups, placed, self.costs), strict=True
        ):
            began = now
            if isinstance(instr, StartCopies):
                now, way = now + cluster.launch_seconds, instr.is_outward
                copied[instr.outputs[0]] = link_free[way] = max(now, link_free[way]) + instr.link_seconds(cluster)
            elif isinstance(instr, HostTransfer):
                now = max(now, copied[instr.inputs[0]])
            elif not isinstance(instr, Collective):
                now += cluster.together(own - sum(each.beside for each in interludes), max(now, *free) - now)
                for kind, axes, nbytes, beside in interludes:
                    end = send(kind, axes, nbytes)
                    now = max(now + cluster.together(beside, end - now), end)
            elif isinstance(instr, Start):
                transfer = instr.transfer
                now += cluster.launch_seconds + staging[transfer].packing_seconds
                arrival[transfer] = send(transfer.kind, transfer.axes, staging[transfer].wire)
                now = now if cluster.overlaps else arrival[transfer]
            else:
                now = max(now, arrival[instr.transfer]) + staging[instr.transfer].unpacking_seconds
            if len(seconds) in calls:
                now = stretch_began = max(now, stretch_began + calls[len(seconds)] * cluster.host_seconds)
            seconds.append(now - began)
        return np.array(seconds), flights


def _calls_by_stretch(instructions: Sequence[Instruction], placed: Placed, groups: Sequence[Group]) -> dict[int, float]:
    """Return the host's calls for each stretch of one segment's work, by its last instruction.

    A GPU waits for its host where a block's kernels are shorter than the calls that issue them. The host gains no lead
    from earlier stretches.
    """
    calls = [instr.host_calls for instr in instructions]
    for group in groups:
        calls[group.instructions.start : group.instructions.stop] = [group.launches] + [0] * (
            len(group.instructions) - 1
        )
    working = [at for at, x in enumerate(instructions) if calls[at] and not isinstance(x, Collective | HostTransfer)]
    stretches = itertools.groupby(working, lambda at: placed.segments.index[instructions[at].node])
    ends = [max(places) for _, places in stretches]
    return {end: sum(calls[start + 1 : end + 1]) for start, end in itertools.pairwise([-1, *ends])}
