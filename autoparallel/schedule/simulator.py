"""The simulator: it predicts the time and the memory of a list of instructions from each one's own cost.

One stream computes, each mesh axis has one for its collectives, and the host's link has one for each direction.
Collectives that leave their node share its network cards.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import BETWEEN_NODES, INSIDE_NODES, collective_cost, leaves_nodes
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.route import ALL_TO_ALL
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


@dataclass(eq=False, slots=True)
class _Message:
    """A collective whose end may still move, as later ones take a share of the network cards."""

    kind: str
    axes: tuple[int, ...]
    nbytes: int
    start: float
    end: float
    load: float  # the share of its time in which it would keep the cards busy by itself


class _Links:
    """The streams of the mesh's axes, and the network cards that they share."""

    def __init__(self, mesh: MeshShape, cluster: Cluster) -> None:
        self._mesh, self._cluster, self._flying = mesh, cluster, list[_Message]()
        self.busy_until = 0.0

    def send(self, kind: str, axes: tuple[int, ...], nbytes: int, now: float) -> _Message:
        """Queue a collective. While two need more than the cards can carry, both wait for the excess."""
        latency, per_byte = collective_cost(kind, axes, self._mesh, self._cluster, nbytes)
        self._flying = flying = [other for other in self._flying if other.end > now]
        start = max([now, *(other.end for other in flying if not set(axes).isdisjoint(other.axes))])
        seconds = latency + nbytes * per_byte
        load = (
            nbytes
            * per_byte
            / (seconds or 1)
            * (kind != INSIDE_NODES and leaves_nodes(kind, axes, self._mesh, self._cluster))
        )
        kind = ALL_TO_ALL if kind in (BETWEEN_NODES, INSIDE_NODES) else kind
        own = _Message(kind, axes, nbytes, start, start + seconds, load)
        for at, other in enumerate(flying if load else ()):
            shared = min(own.end, other.end) - max(own.start, other.start)
            if shared > 0 and (excess := shared * (load + other.load - 1)) > 0:
                own.end, other.end = own.end + excess, other.end + excess
                for queued in (each for each in flying[at + 1 :] if not set(other.axes).isdisjoint(each.axes)):
                    queued.start, queued.end = queued.start + excess, queued.end + excess
        flying.append(own)
        self.busy_until = max(each.end for each in flying)
        return own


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
        now, links, arrival = 0.0, _Links(placed.mesh, cluster), dict[Transfer, _Message]()
        link_free, copied = [0.0, 0.0], dict[Buffer, float]()
        seconds: list[float] = []
        unawaited: dict[Buffer, _Message] = {}
        sent: dict[int, list[tuple[float, _Message]]] = {}

        def send(kind: str, axes: tuple[int, ...], nbytes: int) -> _Message:
            message = links.send(kind, axes, nbytes, now)
            sent.setdefault(len(seconds), []).append((began, message))
            return message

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
                if unawaited and instr.inputs and instr.inputs[0] in unawaited:
                    now = max(now, unawaited.pop(instr.inputs[0]).end)
                now += cluster.together(own - sum(each.beside for each in interludes), max(links.busy_until - now, 0.0))
                for kind, axes, nbytes, beside in interludes:
                    message = send(kind, axes, nbytes)
                    if instr.waits:
                        now = max(now + cluster.together(beside, message.end - now), message.end)
                    else:
                        unawaited[instr.outputs[0]] = message
            elif isinstance(instr, Start):
                transfer = instr.transfer
                now += cluster.launch_seconds + staging[transfer].packing_seconds
                arrival[transfer] = send(transfer.kind, transfer.axes, staging[transfer].wire)
                now = now if cluster.overlaps else arrival[transfer].end
            else:
                now = max(now, arrival[instr.transfer].end) + staging[instr.transfer].unpacking_seconds
            if len(seconds) in calls:
                now = stretch_began = max(now, stretch_began + calls[len(seconds)] * cluster.host_seconds)
            seconds.append(now - began)
        flights = {
            at: [Flight(each.kind, each.axes, each.nbytes, each.start - began, each.end - began) for began, each in own]
            for at, own in sent.items()
        }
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
