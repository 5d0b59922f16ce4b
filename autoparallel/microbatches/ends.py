"""Divide the prologue and the epilogue among the stages. Weights travel to their stage, and gradients back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.route import ALL_GATHER, SLICE
from autoparallel.microbatches.body import require_sendable
from autoparallel.microbatches.handover import HandOver, Parcel
from autoparallel.passes.overlap import arrange
from autoparallel.schedule.instructions import Buffer, Copy, Instruction, Phase, Redistribute
from autoparallel.schedule.placed import Placed

_ROUND_NBYTES, _MOST_ROUNDS = 16 << 20, 4  # a round holds a copy of what it sends, and one of what it receives


def _crosses(instr: Instruction, placed: Placed) -> bool:
    return isinstance(instr, Redistribute) and placed.stage_axis in instr.move.axes


def prologues(whole: Phase, needs: Sequence[Collection[Buffer]], placed: Placed) -> list[Phase]:
    """Return each stage's prologue, given the buffers that each stage `needs`.

    All stages run what leads to a move between stages, and then each runs its own instructions.
    """
    takers: dict[Buffer, set[int]] = defaultdict(set)
    for stage, buffers in enumerate(needs):
        for buffer in buffers:
            takers[buffer].add(stage)
    shared: set[Buffer] = set()
    first, parcels, rest = list[Instruction](), list[Parcel](), [list[Instruction]() for _ in needs]
    for instr in reversed(whole.instructions):
        stages = frozenset().union(*(takers[buffer] for buffer in instr.outputs))
        is_gather = isinstance(instr, Redistribute) and instr.move.kind == ALL_GATHER
        if not shared.isdisjoint(instr.outputs) or (stages and _crosses(instr, placed) and not is_gather):
            first.append(instr)
            shared.update(instr.inputs)
        elif stages and _crosses(instr, placed):
            parcels.append(Parcel(instr, None, stages))
            shared.update(instr.inputs)
        else:
            for stage in stages:
                rest[stage].append(instr)
            for buffer in instr.inputs:
                takers[buffer] |= stages
    return [_joined(whole, first[::-1], parcels[::-1], own[::-1], stage, placed) for stage, own in enumerate(rest)]


def epilogues(whole: Phase, homes: Mapping[Buffer, int], placed: Placed) -> list[Phase]:
    """Return each stage's epilogue, given the stage that holds each total.

    Each stage first does what it can alone, and all stages do what follows the handover.
    """
    homes, everyone = dict(homes), frozenset(range(placed.stages))
    first, parcels, rest = [list[Instruction]() for _ in everyone], list[Parcel](), list[Instruction]()
    shared: set[Buffer] = set()
    sent: set[Buffer] = set()

    def broadcast(buffer: Buffer, node: Node) -> None:
        if buffer in homes and buffer not in sent and placed.stages > 1:
            require_sendable(buffer.value)
            parcels.append(Parcel(Copy(node, [buffer], [buffer]), homes[buffer], everyone))
            sent.add(buffer)

    for instr in whole.instructions:
        held = {homes[buffer] for buffer in instr.inputs if buffer in homes}
        if len(held) == 1 and shared.isdisjoint(instr.inputs) and not _crosses(instr, placed):
            first[min(held)].append(instr)
            homes.update(dict.fromkeys(instr.outputs, min(held)))
            continue
        if held and isinstance(instr, Redistribute) and instr.move.kind == SLICE and _crosses(instr, placed):
            parcels.append(Parcel(instr, min(held), everyone))
        else:
            for buffer in instr.inputs:
                broadcast(buffer, instr.node)
            rest.append(instr)
        shared.update(instr.outputs)
    for node, sink in whole.sinks.items():
        if sink:
            broadcast(sink, node)
    return [_joined(whole, own, parcels, rest, stage, placed) for stage, own in enumerate(first)]


def _joined(
    whole: Phase, first: list[Instruction], parcels: list[Parcel], rest: list[Instruction], stage: int, placed: Placed
) -> Phase:
    nbytes = sum(parcel.instr.moved_nbytes for parcel in parcels) // placed.stages
    rounds = min(1 + nbytes // _ROUND_NBYTES, _MOST_ROUNDS, len(parcels))
    handovers = [HandOver.of(stage, parcels[at::rounds]) for at in range(rounds)]
    before, after = (arrange(Phase(instructions=instructions), placed).instructions for instructions in (first, rest))
    return replace(whole, instructions=[*before, *handovers, *after])
