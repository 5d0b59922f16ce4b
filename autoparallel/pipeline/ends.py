"""Deal the prologue and the epilogue out to the stages. Weights travel to their stage, and gradients back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from autoparallel.pipeline.body import require_sendable
from autoparallel.schedule.overlap import arrange
from autoparallel.schedule.phases import HAND_OVER, MOVE, Buffer, Handover, Parcel, Phase, Step
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.route import ALL_GATHER, SLICE

_ROUND_NBYTES, _MOST_ROUNDS = 16 << 20, 4  # a round holds a copy of what it sends, and one of what it receives


def _crosses(step: Step, placed: Placed) -> bool:
    return step.move is not None and placed.stage_axis in step.move.axes


def prologues(whole: Phase, needs: Sequence[Collection[Buffer]], placed: Placed) -> list[Phase]:
    """By stage, given what each needs. All run what leads to a move between stages, and then each its own."""
    takers: dict[Buffer, set[int]] = defaultdict(set)
    for stage, buffers in enumerate(needs):
        for buffer in buffers:
            takers[buffer].add(stage)
    shared: set[Buffer] = set()
    first, parcels, rest = list[Step](), list[Parcel](), [list[Step]() for _ in needs]
    for step in reversed(whole.steps):
        stages = frozenset().union(*(takers[buffer] for buffer in step.outputs))
        is_gather = step.move is not None and step.move.kind == ALL_GATHER
        if not shared.isdisjoint(step.outputs) or (stages and _crosses(step, placed) and not is_gather):
            first.append(step)
            shared.update(step.inputs)
        elif stages and _crosses(step, placed):
            parcels.append(Parcel(step, None, stages))
            shared.update(step.inputs)
        else:
            for stage in stages:
                rest[stage].append(step)
            for buffer in step.inputs:
                takers[buffer] |= stages
    return [_joined(whole, first[::-1], parcels[::-1], own[::-1], stage, placed) for stage, own in enumerate(rest)]


def epilogues(whole: Phase, homes: Mapping[Buffer, int], placed: Placed) -> list[Phase]:
    """By stage, given where each total is. Each does what it can alone, and all do what follows the handover."""
    homes, everyone = dict(homes), frozenset(range(placed.stages))
    first, parcels, rest = [list[Step]() for _ in everyone], list[Parcel](), list[Step]()
    shared: set[Buffer] = set()
    sent: set[Buffer] = set()

    def broadcast(buffer: Buffer, step: Step) -> None:
        if buffer in homes and buffer not in sent and placed.stages > 1:
            require_sendable(buffer.value)
            parcels.append(Parcel(Step(MOVE, step.node, [buffer], [buffer]), homes[buffer], everyone))
            sent.add(buffer)

    for step in whole.steps:
        held = {homes[buffer] for buffer in step.inputs if buffer in homes}
        if len(held) == 1 and shared.isdisjoint(step.inputs) and not _crosses(step, placed):
            first[min(held)].append(step)
            homes.update(dict.fromkeys(step.outputs, min(held)))
            continue
        if held and step.move and step.move.kind == SLICE and _crosses(step, placed):
            parcels.append(Parcel(step, min(held), everyone))
        else:
            for buffer in step.inputs:
                broadcast(buffer, step)
            rest.append(step)
        shared.update(step.outputs)
    for node, sink in whole.sinks.items():
        if sink:
            broadcast(sink, Step(MOVE, node, [], []))
    return [_joined(whole, own, parcels, rest, stage, placed) for stage, own in enumerate(first)]


def _joined(
    whole: Phase, first: list[Step], parcels: list[Parcel], rest: list[Step], stage: int, placed: Placed
) -> Phase:
    nbytes = sum(parcel.step.moved_nbytes for parcel in parcels) // placed.stages
    rounds, handovers = min(1 + nbytes // _ROUND_NBYTES, _MOST_ROUNDS, len(parcels)), []
    for own in (parcels[at::rounds] for at in range(rounds)):
        handover = Handover(stage, own)
        inputs = [parcel.step.inputs[0] for parcel in handover.sent]
        outputs = [parcel.step.outputs[0] for parcel in handover.received]
        handovers.append(Step(HAND_OVER, own[0].step.node, inputs, outputs, handover=handover))
    before, after = (arrange(Phase(steps=steps), placed).steps for steps in (first, rest))
    return replace(whole, steps=[*before, *handovers, *after])
