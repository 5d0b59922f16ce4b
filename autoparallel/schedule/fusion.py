"""Model a compiler's fusion: a fused run of instructions reads its inputs once, and writes only what outlives it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import stream_seconds
from autoparallel.cost.moves import Cost
from autoparallel.ops.cost import CostCache
from autoparallel.ops.fusible import REDUCING
from autoparallel.schedule.instructions import Buffer, Instruction
from autoparallel.schedule.placed import Placed

_CACHED_ROW_NUMEL = 1 << 15  # a longer row is read again after it is reduced


class Group(NamedTuple):
    instructions: range
    read: dict[Buffer, int]  # by allocation, the bytes that are touched
    written: set[Buffer]
    unwritten: set[Buffer]
    reducing: list[Instruction]

    @property
    def launches(self) -> int:
        return max(1, len(self.reducing))

    def seconds(self, cluster: Cluster) -> float:
        again = sum(instr.node.operands[0].shape[-1:] > (_CACHED_ROW_NUMEL,) for instr in self.reducing)
        nbytes = sum(self.read.values()) + sum(buffer.nbytes for buffer in self.written)
        nbytes += min(again, 2) * max(self.read.values(), default=0)
        return self.launches * cluster.launch_seconds + stream_seconds(nbytes, cluster)


def fusion_groups(
    instructions: Sequence[Instruction], is_read_later: Callable[[Buffer], bool], placed: Placed, turn: int = 0
) -> list[Group]:
    """Return the runs of instructions that a compiler fuses, or none if the plan is not compiled.

    Segments are compiled separately, and so are the instructions before and after the position `turn`.
    """

    def run_of(at: int) -> Hashable:
        return instructions[at].fuses(placed) and (placed.segments.index[instructions[at].node], at < turn)

    if not placed.compiles:
        return []
    groups = []
    last_reads = {buffer.root: at for at, instr in enumerate(instructions) for buffer in instr.inputs}
    for fuses, run in itertools.groupby(range(len(instructions)), run_of):
        places = list(run)
        works = [instructions[at] for at in places if not instructions[at].is_view]
        if fuses and works:
            made, read = {buffer for instr in works for buffer in instr.outputs}, dict[Buffer, int]()
            for buffer in (buffer for instr in works for buffer in instr.inputs if buffer.root not in made):
                read[buffer.root] = min(read.get(buffer.root, 0) + buffer.nbytes, buffer.root.nbytes)
            written = {buffer for buffer in made if last_reads.get(buffer, 0) > places[-1] or is_read_later(buffer)}
            reducing = [instr for instr in works if instr.does_arithmetic and instr.node.kind in REDUCING]
            groups.append(Group(range(places[0], places[-1] + 1), read, written, made - written, reducing))
    return groups


def fused_costs(
    instructions: Sequence[Instruction], groups: Sequence[Group], placed: Placed, costs: CostCache
) -> list[Cost]:
    """Return the cost of each instruction. Those of a group share its time in proportion to their own."""
    found = [instr.cost(placed, costs) for instr in instructions]
    for group in groups:
        share = min(1.0, group.seconds(costs.cluster) / sum(found[at].seconds for at in group.instructions))
        found[group.instructions.start : group.instructions.stop] = [
            Cost(share * found[at].seconds) for at in group.instructions
        ]
    return found
