"""The runs of steps that a compiler fuses. Each reads its inputs once, and writes only what is read after it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.fusible import REDUCING, is_fusible
from autoparallel.cost.kernels import stream_seconds
from autoparallel.schedule.phases import ADD, COMPUTE, COPY, MOVE, ZEROS, Buffer, Step
from autoparallel.schedule.placed import Placed

_CACHED_ROW_NUMEL = 1 << 15  # a longer row is read again after it is reduced


class Group(NamedTuple):
    steps: range
    read: dict[Buffer, int]  # by allocation, the bytes that are touched
    written: set[Buffer]
    unwritten: set[Buffer]
    reducing: list[Step]

    @property
    def launches(self) -> int:
        return max(1, len(self.reducing))

    def seconds(self, cluster: Cluster) -> float:
        again = sum(step.node.operands[0].shape[-1:] > (_CACHED_ROW_NUMEL,) for step in self.reducing)
        nbytes = sum(self.read.values()) + sum(buffer.nbytes for buffer in self.written)
        nbytes += min(again, 2) * max(self.read.values(), default=0)
        return self.launches * cluster.launch_seconds + stream_seconds(nbytes, cluster)


def _fuses(step: Step, placed: Placed) -> bool:
    if step.kind != COMPUTE:
        return step.kind in (ADD, COPY, MOVE, ZEROS)
    node, menu = step.node, placed.menus[step.node]
    return node.is_view or (is_fusible(node, menu.rule) and not menu.exchanges[placed.choices[node]])


def fusion_groups(
    steps: Sequence[Step], is_read_later: Callable[[Buffer], bool], placed: Placed, turn: int = 0
) -> list[Group]:
    """Segments are compiled apart, and so are the steps before and after `turn`."""

    def run_of(at: int) -> Hashable:
        return _fuses(steps[at], placed) and (placed.segments.index[steps[at].node], at < turn)

    if not placed.compiles:
        return []
    groups = []
    last_reads = {buffer.root: at for at, step in enumerate(steps) for buffer in step.inputs}
    for fuses, run in itertools.groupby(range(len(steps)), run_of):
        places = list(run)
        works = [steps[at] for at in places if not steps[at].is_view]
        if fuses and works:
            made, read = {buffer for step in works for buffer in step.outputs}, dict[Buffer, int]()
            for buffer in (buffer for step in works for buffer in step.inputs if buffer.root not in made):
                read[buffer.root] = min(read.get(buffer.root, 0) + buffer.nbytes, buffer.root.nbytes)
            written = {buffer for buffer in made if last_reads.get(buffer, 0) > places[-1] or is_read_later(buffer)}
            reducing = [step for step in works if step.kind == COMPUTE and step.node.kind in REDUCING]
            groups.append(Group(range(places[0], places[-1] + 1), read, written, made - written, reducing))
    return groups
