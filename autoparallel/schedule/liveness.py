"""Track the bytes that are alive on one rank at each instruction of a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.optimizer import Optimizer, Shard, Update, update_of
from autoparallel.ir.sharding.layout import within_stage
from autoparallel.schedule.collectives import Staging, Start, Transfer, Wait
from autoparallel.schedule.fusion import Group
from autoparallel.schedule.instructions import Buffer, Instruction
from autoparallel.schedule.offload.copies import StartCopies
from autoparallel.schedule.offload.update import offloaded_update
from autoparallel.schedule.placed import Placed

KINDS = ("parameters", "optimizer", "gradients", "activations", "gathered weights", "temporaries")
Span = tuple[str, int, int, int]  # one of the kinds, its bytes, and the first and last instruction that hold them


class Training(NamedTuple):
    """The memory that the training loop holds around forward and backward."""

    optimizer: Optimizer
    keeps_outputs: bool
    keeps_gradients: bool  # backward's own are added to those, and freed before the optimizer's step


class Lifetimes:
    """The first and the last instruction at which each allocation is in use.

    `spans` has the memory that belongs to no buffer, such as workspaces and the scratch of collectives.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        given: Iterable[Buffer],
        staging: Mapping[Transfer, Staging],
        placed: Placed,
        cluster: Cluster,
        groups: Sequence[Group] = (),
    ) -> None:
        born, dies = self.born, self.dies = dict.fromkeys(given, 0), defaultdict[Buffer, int](int)
        self.spans: list[Span] = []
        started: dict[Transfer, int] = {}
        for at, instr in enumerate(instructions):
            for buffer in instr.outputs:
                born.setdefault(buffer.root, at)
            for buffer in instr.inputs + instr.outputs:
                dies[buffer.root] = at
            if nbytes := instr.workspace_nbytes(placed, cluster):
                self.spans.append(("temporaries", nbytes, at, at))
            if isinstance(instr, Start):
                started[instr.transfer] = at
            elif isinstance(instr, StartCopies):
                born |= {each.outputs[0]: at for each in instr.copies}
            elif isinstance(instr, Wait):
                staged, began = staging[instr.transfer], started[instr.transfer]
                self.spans.append(("temporaries", staged.scratch, began, at))
                born |= dict.fromkeys(staged.filled, began)
                dies |= dict.fromkeys(staged.sent_in_place, at)
        self.unwritten = {buffer for group in groups for buffer in group.unwritten}
        for group in groups:
            born |= dict.fromkeys(group.written, group.instructions[0])
            dies |= {buffer: max(dies[buffer], group.instructions[-1]) for buffer in group.read}
        for buffer in self.unwritten:
            del born[buffer], dies[buffer]


def optimizer_update(trained: Sequence[Buffer], placed: Placed, loop: Training, cluster: Cluster) -> Update:
    """Return what the optimizer costs a rank that holds these shards of parameters."""
    shards = [Shard.of(buffer.value, buffer.layout, placed.mesh) for buffer in trained]
    is_alone = all(placed.home(buffer.value.node) is not None for buffer in trained)
    mesh = within_stage(placed.mesh, placed.stage_axis if is_alone else None)
    if any(offloaded := [buffer.value.node in placed.offloaded for buffer in trained]):
        return offloaded_update(loop.optimizer, shards, offloaded, mesh, cluster)
    return update_of(loop.optimizer, shards, mesh, cluster)


def changes_of(spans: Sequence[Span], length: int) -> np.ndarray:
    """Return the bytes that are taken before each instruction, and those freed after it: (2, kinds, length)."""
    changes = np.zeros((2, len(KINDS), length), dtype=np.int64)
    if spans:
        rows, nbytes, births, deaths = zip(*((KINDS.index(kind), *rest) for kind, *rest in spans), strict=True)
        np.add.at(changes[0], (rows, births), nbytes)
        np.add.at(changes[1], (rows, deaths), nbytes)
    return changes
