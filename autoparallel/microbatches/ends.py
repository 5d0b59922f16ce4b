"""Divide the prologue and the epilogue among the stages, each of which runs only the part that it needs.

A parameter is on the stage that reads it first. It travels only to another that reads it too, as when it is tied, or if
the user has placed it otherwise. Its gradient's terms travel back.
"""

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
    homes = {buffer: home for node, buffer in whole.sources.items() if (home := placed.home(node)) is not None}
    lent = _copies(homes, takers | {buffer: set(range(placed.stages)) for buffer in shared})
    phases = []
    for stage, own in enumerate(rest):
        sources = {node: buffer for node, buffer in whole.sources.items() if homes.get(buffer, stage) == stage}
        instructions = _handovers(lent, stage, placed) + _joined(first[::-1], parcels[::-1], own[::-1], stage, placed)
        phases.append(replace(whole, sources=sources, instructions=instructions))
    return phases


def epilogues(whole: Phase, homes: Mapping[Buffer, int], placed: Placed) -> list[Phase]:
    """Return each stage's epilogue, given the stage that holds each total.

    Each stage first does what it can alone. After the handover it does the rest of what its sinks need.
    """
    homes, everyone = dict(homes), frozenset(range(placed.stages))
    first, parcels, later = [list[Instruction]() for _ in everyone], list[Parcel](), list[Instruction]()
    shared: set[Buffer] = set()
    for instr in whole.instructions:
        held = {homes[buffer] for buffer in instr.inputs if buffer in homes}
        if len(held) == 1 and shared.isdisjoint(instr.inputs) and not _crosses(instr, placed):
            first[min(held)].append(instr)
            homes.update(dict.fromkeys(instr.outputs, min(held)))
            continue
        if held and isinstance(instr, Redistribute) and instr.move.kind == SLICE and _crosses(instr, placed):
            parcels.append(Parcel(instr, min(held), everyone))
        else:
            later.append(instr)
        shared.update(instr.outputs)
    takers: dict[Buffer, set[int]] = defaultdict(set)
    sinks: list[dict[Node, Buffer | None]] = [dict.fromkeys(whole.sinks) for _ in everyone]
    rest = [list[Instruction]() for _ in everyone]
    for node, sink in whole.sinks.items():
        for stage in everyone if (home := placed.home(node)) is None else [home]:
            if sink:
                sinks[stage][node] = sink
                takers[sink].add(stage)
    for instr in reversed(later):
        stages = everyone if _crosses(instr, placed) else frozenset().union(*(takers[x] for x in instr.outputs))
        for stage in stages:
            rest[stage].append(instr)
        for buffer in instr.inputs:
            takers[buffer] |= stages
    parcels += _copies(homes, takers)
    return [
        replace(whole, instructions=_joined(own, parcels, rest[stage][::-1], stage, placed), sinks=sinks[stage])
        for stage, own in enumerate(first)
    ]


def _copies(homes: Mapping[Buffer, int], takers: Mapping[Buffer, set[int]]) -> list[Parcel]:
    """Return a parcel for each buffer that one stage holds and others need."""
    parcels = []
    for buffer, home in homes.items():
        if others := takers.get(buffer, set()) - {home}:
            require_sendable(buffer.value)
            parcels.append(Parcel(Copy(buffer.value.node, [buffer], [buffer]), home, frozenset(others)))
    return parcels


def _handovers(parcels: list[Parcel], stage: int, placed: Placed) -> list[Instruction]:
    nbytes = sum(parcel.instr.moved_nbytes for parcel in parcels) // placed.stages
    rounds = min(1 + nbytes // _ROUND_NBYTES, _MOST_ROUNDS, len(parcels))
    return [HandOver.of(stage, parcels[at::rounds]) for at in range(rounds)]


def _joined(
    first: list[Instruction], parcels: list[Parcel], rest: list[Instruction], stage: int, placed: Placed
) -> list[Instruction]:
    before, after = (arrange(Phase(instructions=instructions), placed).instructions for instructions in (first, rest))
    return [*before, *_handovers(parcels, stage, placed), *after]
