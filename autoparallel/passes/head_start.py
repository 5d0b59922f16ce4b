"""Start an op's first sends early, and run the products that do not depend on the op while those travel."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from torch import fx

from autoparallel.cost.moves import Cost
from autoparallel.ops.cost import CostCache
from autoparallel.ops.registry import HeadStart, is_heavy, spec_of
from autoparallel.schedule.collectives import CALLS_TO_START
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.lower.emit import Code
from autoparallel.schedule.placed import Placed


@dataclass(eq=False, slots=True)
class EarlySend(Instruction):
    """Run the `HeadStart` of a node's op. Its output is the handle, which holds the buffers that are in flight."""

    start: HeadStart

    waits = False

    def group_axes(self, placed: Placed) -> tuple[int, ...]:
        return placed.group_axes(self.node)

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        return self.start.cost(placed.op(self.node), costs.cluster)

    @property
    def host_calls(self) -> float:
        return CALLS_TO_START

    def sends(self, placed: Placed) -> bool:
        return True

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return placed.graph.signatures[self.node]

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return [code.call(self.start.kernel(self.node), "early_send", inputs)]


def start_early(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> None:
    """Give a head start to each op that has one, if a product nearby can run beside it.

    Nothing moves into or out of a block, or past a loop, or past an op other than its leader that communicates.
    """
    instructions = phase.instructions
    for op in [each for each in instructions if isinstance(each, Compute)] if placed.overlaps_products else ():
        if not ((start := spec_of(op.node).head_start) and placed.group_axes(op.node)):
            continue
        at = instructions.index(op)
        first = at - _reach(op, instructions[:at][::-1], placed)
        stop = at + 1 + _reach(op, instructions[at + 1 :], placed)
        read = op.inputs[: start.operands(op.node)]
        needed, earlier = _feeding(instructions[first:at], read)
        later, waiting = _independent(instructions[at + 1 : stop], op.outputs)
        if any(map(_is_product, (*earlier, *later))):
            handle = replace(op.inputs[0], nbytes=start.nbytes(placed.op(op.node)), base=None)
            send, op.inputs, op.is_started = EarlySend(op.node, read, [handle], start), [handle, *op.inputs[1:]], True
            instructions[first:stop] = [*needed, send, *earlier, *later, op, *waiting]


def _is_product(instr: Instruction) -> bool:
    return instr.does_arithmetic and is_heavy(instr.node)


def _reach(op: Compute, neighbours: Sequence[Instruction], placed: Placed) -> int:
    """Return how many of the `neighbours` on one side of the op may move."""
    names, index = placed.segments.names, placed.segments.index

    def may_move(instr: Instruction) -> bool:
        is_near = instr.for_gradient or names[index[instr.node]] == names[index[op.node]]
        return is_near and not instr.is_loop and (instr.node is op.node.leader or not instr.sends(placed))

    return len(list(itertools.takewhile(may_move, neighbours)))


def _feeding(instructions: Sequence[Instruction], read: Sequence[Buffer]) -> tuple[list[Instruction], ...]:
    """Return the instructions that must come before a reader of these buffers, and then the others."""
    wanted, needed, others = set(read), list[Instruction](), list[Instruction]()
    for instr in reversed(instructions):
        is_needed = not wanted.isdisjoint(instr.outputs)
        (needed if is_needed else others).append(instr)
        wanted.update(instr.inputs if is_needed else ())
    return needed[::-1], others[::-1]


def _independent(instructions: Sequence[Instruction], made: Sequence[Buffer]) -> tuple[list[Instruction], ...]:
    """Return the instructions that need none of these buffers, and then the others.

    The first list ends with a product, and before the first product that does need them.
    """
    unready, free = set(made), list[Instruction]()
    for instr in instructions:
        if unready.isdisjoint(instr.inputs):
            free.append(instr)
        elif _is_product(instr):
            break
        else:
            unready.update(instr.outputs)
    while free and not _is_product(free[-1]):
        free.pop()
    moved = set(free)
    return free, [instr for instr in instructions if instr not in moved]
