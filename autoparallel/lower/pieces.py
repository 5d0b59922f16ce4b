"""Cut a phase into pieces, so that the copies of a block are emitted, and compiled, once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autoparallel.graph.convert import embeds_function
from autoparallel.lower.seeding import is_random
from autoparallel.schedule.phases import ACCUMULATE, COMPUTE, Buffer, Phase, Step
from autoparallel.schedule.placed import Placed

_LEAST_COPIES = 3


class Piece(NamedTuple):
    steps: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]
    first_draw: int = 0  # the position of its first random node. The caller adds it to the seed.
    sends: bool = False  # a compiler could drop or move such an op on one rank alone, and the others would wait

    @property
    def computes(self) -> bool:
        """Whether a compiler could gain anything on it."""
        works = (step for step in self.steps if not (step.transfer or step.kind == ACCUMULATE))
        return not self.sends and any(not step.is_view for step in works)


def cut(phase: Phase, wanted: Sequence[Buffer], placed: Placed) -> list[Piece]:
    """One piece, unless a block has several copies, the step has microbatches, or an op sends or runs in chunks.

    Then each run of one segment's steps is a piece. So is each start and each wait, since a collective may span many.
    """
    runs = [phase.steps] if phase.steps else []
    sending = {step for step in phase.steps if step.strips or (step.kind == COMPUTE and placed.circle(step.node))}
    alone = sending | {step for step in phase.steps if step.chunks}
    if placed.segments.most_copies >= _LEAST_COPIES or placed.timing or alone:

        def run_of(step: Step) -> Hashable:
            is_alone = step.transfer or step.handover or step in alone
            return step if is_alone else ACCUMULATE if step.kind == ACCUMULATE else placed.segments.index[step.node]

        runs = [list(run) for _, run in itertools.groupby(phase.steps, run_of)]
    pieces, read_later = [], set(wanted)
    for steps in reversed(runs):
        made = dict.fromkeys(buffer for step in steps for buffer in step.outputs)
        inputs = list(dict.fromkeys(buffer for step in steps for buffer in step.inputs if buffer not in made))
        first_draw = next((placed.graph.position[step.node] for step in steps if _draws(step, placed)), 0)
        outputs = [buffer for buffer in made if buffer in read_later]
        if steps[0].chunks:  # its loop takes and gives them in the step's own order
            inputs, outputs = steps[0].inputs, steps[0].outputs
        pieces.append(Piece(steps, inputs, outputs, first_draw, steps[0] in sending))
        read_later.update(inputs)
    return pieces[::-1]


def _draws(step: Step, placed: Placed) -> bool:
    return step.kind == COMPUTE and is_random(step.node, placed.menus[step.node].rule)


def has_replicas_to_keep_equal(piece: Piece, placed: Placed) -> bool:
    """Return whether a compiler must give the piece kernels that round alike on every rank."""
    return any(step.kind == COMPUTE and placed.must_round_alike(step.node) for step in piece.steps)


def likeness(piece: Piece, placed: Placed) -> Hashable:
    """All that `emit` reads. Pieces for which it is equal run the same code."""
    numbers = {buffer: at for at, buffer in enumerate(piece.inputs)}
    rows: list[Hashable] = [*map(_form, piece.inputs)]
    for step in piece.steps:
        rows.append((step.kind, step.move, *map(numbers.__getitem__, step.inputs), *map(_form, step.outputs)))
        numbers.update(zip(step.outputs, itertools.count(len(numbers))))
        node = step.node
        if step.handover:
            rows.append(step)
        elif transfer := step.exchange:
            rows += [tuple((s.move, *map(_form, s.inputs + s.outputs)) for s in p) for p in transfer.packets]
        elif step.kind == COMPUTE:
            rows += (
                placed.graph.signatures[node],
                placed.menus[node],
                placed.choices[node],
                node.backward,
                step.is_for_state,
            )
            rows.append(tuple(value.stride for value in node.operands))
            rows.append(placed.graph.position[node] - piece.first_draw if _draws(step, placed) else None)
            if embeds_function(node):
                rows.append(node)
    return (*rows, *map(numbers.__getitem__, piece.outputs))


def _form(buffer: Buffer) -> Hashable:
    return buffer.value.shape, buffer.dtype, buffer.layout
