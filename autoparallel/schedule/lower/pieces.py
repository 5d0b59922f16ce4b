"""Cut a phase into pieces, so that the copies of a block are emitted, and compiled, once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.placed import Placed

_LEAST_COPIES = 3


class Piece(NamedTuple):
    instructions: list[Instruction]
    inputs: list[Buffer]
    outputs: list[Buffer]
    first_draw: int = 0  # the position of its first random node. The caller adds it to the seed.
    sends: bool = False  # a compiler could drop or move such an op on one rank alone, and the others would wait

    @property
    def computes(self) -> bool:
        """Whether compiling the piece is safe and could make it faster."""
        return not self.sends and any(instr.gains_from_compiling for instr in self.instructions)


def cut(phase: Phase, wanted: Sequence[Buffer], placed: Placed) -> list[Piece]:
    """Cut a phase into the pieces that are each emitted as one FX graph.

    The phase is one piece, unless a block has several copies, the step loops over it, or an op communicates or runs
    in chunks. Then each run of one segment's instructions is a piece. So is each start and each wait, since a
    collective may span many pieces.
    """
    runs = [phase.instructions] if phase.instructions else []
    is_any_alone = any(instr.is_loop or instr.sends(placed) for instr in phase.instructions)
    if placed.segments.most_copies >= _LEAST_COPIES or placed.execution.iterations or is_any_alone:
        runs = [list(run) for _, run in itertools.groupby(phase.instructions, lambda instr: instr.piece_key(placed))]
    pieces, read_later = [], set(wanted)
    for instructions in reversed(runs):
        made = dict.fromkeys(buffer for instr in instructions for buffer in instr.outputs)
        inputs = list(dict.fromkeys(buffer for instr in instructions for buffer in instr.inputs if buffer not in made))
        first_draw = next((placed.graph.position[instr.node] for instr in instructions if _draws(instr, placed)), 0)
        outputs = [buffer for buffer in made if buffer in read_later]
        if instructions[0].is_loop:  # the loop takes and returns buffers in the instruction's own order
            inputs, outputs = instructions[0].inputs, instructions[0].outputs
        pieces.append(Piece(instructions, inputs, outputs, first_draw, instructions[0].sends(placed)))
        read_later.update(inputs)
    return pieces[::-1]


def _draws(instr: Instruction, placed: Placed) -> bool:
    return isinstance(instr, Compute) and instr.draws(placed)


def has_replicas_to_keep_equal(piece: Piece, placed: Placed) -> bool:
    """Return whether a compiler must give the piece kernels that round alike on every rank."""
    return any(isinstance(instr, Compute) and placed.must_round_alike(instr.node) for instr in piece.instructions)


def likeness(piece: Piece, placed: Placed) -> Hashable:
    """Return a key of everything that `emit` reads, so that pieces with equal keys can run the same code."""
    numbers = {buffer: at for at, buffer in enumerate(piece.inputs)}
    rows: list[Hashable] = [buffer.form for buffer in piece.inputs]
    for instr in piece.instructions:
        read, written = map(numbers.__getitem__, instr.inputs), (buffer.form for buffer in instr.outputs)
        rows.append((type(instr).__name__, instr.code_key(placed, piece.first_draw), *read, *written))
        numbers.update(zip(instr.outputs, itertools.count(len(numbers))))
    return (*rows, *map(numbers.__getitem__, piece.outputs))
