"""Bucket the collectives of a phase, start each early and wait for it late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from autoparallel.graph.kinds import MATRIX_PRODUCTS
from autoparallel.graph.nodes import AFTER
from autoparallel.schedule.phases import CHUNKS, COMPUTE, START, STRIPS, WAIT, Buffer, Phase, Step, Transfer
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, REDUCTIONS

# Smaller tensors are copied into one flat packet. Larger ones travel in the same call, but from where they lie.
_PACKED_NBYTES = 4 << 20
_ORDER = {REDUCE_SCATTER: 0, ALL_TO_ALL: 1, ALL_REDUCE: 2, ALL_GATHER: 3}


def arrange(phase: Phase, placed: Placed) -> Phase:
    """While one window computes, the next one's weights are gathered and the last one's gradients reduced.

    A window waits for every collective that it starts.
    """
    hoisted = _weight_steps(phase.steps)
    windows = _windows(phase.steps, placed, hoisted)
    gathers = [_stages([step for step in window if step in hoisted]) for window in windows.values()]
    reductions = [_stages([step for step in window if step.for_gradient]) for window in windows.values()]
    leisurely = _for_gradients_alone(phase) if placed.overlaps_products else set()
    ordered, spans = _joined(gathers[0]) if placed.prefetch else [], {}
    for at, (segment, window) in enumerate(windows.items()):
        began = len(ordered)
        body = _with_early_starts([step for step in window if step not in hoisted and not step.for_gradient])
        body = _filling_waits(body, leisurely) if leisurely else body
        if placed.prefetch:
            ordered += _interleaved(body, [*reductions[max(at - 1, 0) : at], *gathers[at + 1 : at + 2]])
        else:
            ordered += [*_joined(gathers[at]), *body, *_joined(reductions[at])]
        spans[segment] = range(began, len(ordered))
    return replace(phase, steps=ordered + (_joined(reductions[-1]) if placed.prefetch else []), windows=spans)


def _weight_steps(steps: Sequence[Step]) -> set[Step]:
    """The collectives on weights, and the casts and views that they start from."""
    hoisted: set[Step] = set()
    wanted: set[Buffer] = set()
    for step in reversed(steps):
        if (step.is_collective and step.inputs[0].is_weight) or any(buffer in wanted for buffer in step.outputs):
            hoisted.add(step)
            wanted.update(step.inputs)
    return hoisted


def _windows(steps: Sequence[Step], placed: Placed, hoisted: set[Step]) -> dict[int, list[Step]]:
    """A window opens with the first work on a segment not met before. Light ones are joined."""
    windows: dict[int, list[Step]] = {-1: []}
    current = windows[-1]
    for step in steps:
        segment = placed.segments.index[step.node]
        works = (
            step in hoisted
            or (step.kind in (COMPUTE, CHUNKS, STRIPS) and not step.node.is_view)
            or step.node.time == AFTER
        )
        if segment not in windows and works:
            current = windows[segment] = []
        current.append(step)
    joined: dict[int, list[Step]] = {-1: []}
    current, held = joined[-1], 0
    for segment, window in windows.items():
        nbytes = sum(
            step.moved_nbytes for step in window if step.is_collective and (step in hoisted or step.for_gradient)
        )
        if held + nbytes > placed.bucket_nbytes and current:
            current, held = joined.setdefault(segment, []), 0
        current += window
        held += nbytes
    return joined


def _transfer(moves: list[Step]) -> tuple[Step, Step]:
    first = moves[0]
    assert first.move is not None
    small = [step for step in moves if step.moved_nbytes < _PACKED_NBYTES or first.move.kind == ALL_TO_ALL]
    packets = [[step] for step in moves if step not in small] + ([small] if small else [])
    transfer = Transfer(first.move.kind, first.move.axes, packets)
    handle = Buffer(first.inputs[0].value, first.move.target, None, 0)
    inputs, outputs = ([getattr(step, side)[0] for step in transfer.moves] for side in ("inputs", "outputs"))
    start = Step(START, first.node, inputs, [handle], transfer=transfer, for_gradient=first.for_gradient)
    return start, Step(WAIT, first.node, [handle], outputs, transfer=transfer, for_gradient=first.for_gradient)


def _bucket(step: Step) -> tuple[int, tuple[int, ...], str]:
    """Collectives with equal keys share a call. Lower keys go first, in the order that routes take."""
    assert step.move is not None
    kind, axes = step.move.kind, step.move.axes
    return (
        _ORDER[kind],
        tuple(-axis for axis in reversed(axes)) if kind in REDUCTIONS else axes,
        str(step.outputs[0].dtype),
    )


def _stages(steps: list[Step]) -> list[list[Step]]:
    """Runs of steps, each but the last ending with the start of a bucket that the next begins by waiting for."""
    stages: list[list[Step]] = [[]]
    unmade = {buffer for step in steps for buffer in step.outputs}
    while steps:
        ready, blocked = [], []
        for step in steps:
            if any(buffer in unmade for buffer in step.inputs):
                blocked.append(step)
            elif step.is_collective:
                ready.append(step)
            else:
                stages[-1].append(step)
                unmade.difference_update(step.outputs)
        if not ready:
            break
        key = min(map(_bucket, ready))
        start, wait = _transfer([step for step in ready if _bucket(step) == key])
        stages[-1].append(start)
        stages.append([wait])
        unmade.difference_update(wait.outputs)
        steps = [step for step in ready if _bucket(step) != key] + blocked
    return stages


def _joined(stages: list[list[Step]]) -> list[Step]:
    return [step for stage in stages for step in stage]


def _interleaved(body: list[Step], backgrounds: list[list[list[Step]]]) -> list[Step]:
    """Each background's first stage goes before the body, its last after, and the others evenly between."""
    inserts: dict[int, list[Step]] = defaultdict(list)
    for stages in backgrounds:
        for at, stage in enumerate(stages):
            inserts[at * len(body) // max(1, len(stages) - 1)] += stage
    ordered: list[Step] = []
    for at, step in enumerate(body):
        ordered += inserts.get(at, ())
        ordered.append(step)
    return ordered + inserts[len(body)]


def _with_early_starts(steps: list[Step]) -> list[Step]:
    """A reduction of an activation starts as soon as its input exists; any collective is waited for when it is read."""
    followers: dict[Buffer, list[Step]] = defaultdict(list)
    made = {buffer for step in steps if not step.is_collective for buffer in step.outputs}
    early = [step for step in steps if step.move and step.move.kind in REDUCTIONS and step.inputs[0] in made]
    for step in early:
        followers[step.inputs[0]].append(step)
    moved = set(early)
    ordered: list[Step] = []
    waits: dict[Buffer, Step] = {}

    def add(step: Step) -> None:
        ordered.extend(waits.pop(buffer) for buffer in step.inputs if buffer in waits)
        if step.is_collective:
            start, waits[step.outputs[0]] = _transfer([step])
            ordered.append(start)
        else:
            ordered.append(step)
            for buffer in step.outputs:
                for follower in followers.get(buffer, ()):
                    add(follower)

    for step in steps:
        if step not in moved:
            add(step)
    return ordered + list(waits.values())


def _for_gradients_alone(phase: Phase) -> set[Step]:
    """The products that only a parameter's gradient waits for, and what follows them on the way."""
    ends = {buffer for node, buffer in phase.sinks.items() if node.kind == "parameter_gradient"}
    ends |= {buffer for step in phase.steps if step.for_gradient for buffer in step.inputs}
    urgent, idle = set[Buffer](), set[Step]()
    for step in (step for step in reversed(phase.steps) if not step.for_gradient):
        if step.kind == COMPUTE and urgent.isdisjoint(step.outputs) and not ends.isdisjoint(step.outputs):
            idle.add(step)
            ends.update(step.inputs)
        else:
            urgent.update(step.inputs)
    found, made = set[Step](), set[Buffer]()
    for step in phase.steps:
        if step in idle and (step.node.kind in MATRIX_PRODUCTS or not made.isdisjoint(step.inputs)):
            found.add(step)
            made.update(step.outputs)
    return found


def _filling_waits(body: list[Step], leisurely: set[Step]) -> list[Step]:
    """Weights' gradients are held back, and shared out among the waits for activations that are still to come."""
    ordered, held, waits = list[Step](), list[list[Step]](), sum(step.kind == WAIT for step in body)
    for step in body:
        if step in leisurely and waits and (held or step.node.kind in MATRIX_PRODUCTS):
            held += [[]] * (step.node.kind in MATRIX_PRODUCTS)
            held[-1].append(step)
            continue
        if step.kind == WAIT:
            count = -(-len(held) // waits)
            ordered, held, waits = ordered + _joined(held[:count]), held[count:], waits - 1
        ordered.append(step)
    return ordered
