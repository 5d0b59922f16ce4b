"""Bucket the collectives of a phase, start each early and wait for it late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from autoparallel.ir.kinds import MATRIX_PRODUCTS
from autoparallel.ir.nodes import AFTER
from autoparallel.ir.sharding.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, REDUCTIONS
from autoparallel.ops.registry import is_heavy
from autoparallel.schedule.collectives import Start, Transfer, Wait
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase, Redistribute, move_of
from autoparallel.schedule.offload.copies import HostCopy
from autoparallel.schedule.offload.overlap import overlap_copies
from autoparallel.schedule.placed import Placed

# Smaller tensors are copied into one flat packet. Larger ones travel in the same call, but from where they lie.
_PACKED_NBYTES = 4 << 20
_SHORT_WAIT = 0.25
_ORDER = {REDUCE_SCATTER: 0, ALL_TO_ALL: 1, ALL_REDUCE: 2, ALL_GATHER: 3}


def arrange(phase: Phase, placed: Placed) -> Phase:
    """Return the phase with its collectives bucketed, and ordered so that they overlap with compute.

    A window holds the instructions of one segment, or of a few light ones. With prefetching, while one window computes,
    the next one's weights are gathered and the previous one's gradients are reduced. A window waits for every
    collective that it starts. The copies to and from the host then go between the windows.
    """
    copies = [instr for instr in phase.instructions if isinstance(instr, HostCopy)]
    phase = replace(phase, instructions=[instr for instr in phase.instructions if not isinstance(instr, HostCopy)])
    hoisted = _on_weights(phase.instructions)
    deferred = _on_gradients(phase, hoisted)
    windows = _windows(phase.instructions, placed, hoisted)
    gathers = [_stages([instr for instr in window if instr in hoisted]) for window in windows.values()]
    reductions = [_stages([instr for instr in window if instr in deferred]) for window in windows.values()]
    leisurely = _for_gradients_alone(phase) if placed.overlaps_products else set()
    ordered, spans = _joined(gathers[0]) if placed.prefetch else [], {}
    for at, (segment, window) in enumerate(windows.items()):
        began = len(ordered)
        body = _with_early_starts([instr for instr in window if instr not in hoisted and instr not in deferred])
        body = _filling_waits(_recomputing_first(body), leisurely) if leisurely else body
        if placed.prefetch:
            ordered += _interleaved(body, [*reductions[max(at - 1, 0) : at], *gathers[at + 1 : at + 2]], placed)
        else:
            ordered += [*_joined(gathers[at]), *body, *_joined(reductions[at])]
        spans[segment] = range(began, len(ordered))
    ordered += _joined(reductions[-1]) if placed.prefetch else []
    return overlap_copies(replace(phase, instructions=ordered, windows=spans), copies, placed)


def _on_weights(instructions: Sequence[Instruction]) -> set[Instruction]:
    """Return the collectives on weights, and the casts and views that they start from."""
    hoisted: set[Instruction] = set()
    wanted: set[Buffer] = set()
    for instr in reversed(instructions):
        if (instr.is_collective and instr.inputs[0].is_weight) or any(buffer in wanted for buffer in instr.outputs):
            hoisted.add(instr)
            wanted.update(instr.inputs)
    return hoisted


def _on_gradients(phase: Phase, hoisted: set[Instruction]) -> set[Instruction]:
    """Return the instructions that finish the parameters' gradients.

    Those include a reduction that must come before the cast of a gradient, as for a weight that forward widens.
    """
    ends = {buffer for node, buffer in phase.sinks.items() if node.kind == "parameter_gradient"}
    urgent, idle = {buffer for buffer in phase.sinks.values() if buffer not in ends}, set[Instruction]()
    for instr in reversed(phase.instructions):
        is_light = (
            instr.is_view
            or isinstance(instr, Redistribute)
            or (isinstance(instr, Compute) and instr.node.kind == "aten::_to_copy")
        )
        is_idle = (
            is_light
            and instr not in hoisted
            and urgent.isdisjoint(instr.outputs)
            and not ends.isdisjoint(instr.outputs)
        )
        idle.update([instr] * is_idle)
        (ends if is_idle or instr.for_gradient else urgent).update(instr.inputs)
    found, made = set[Instruction](), set[Buffer]()
    for instr in phase.instructions:
        if instr.for_gradient or (instr in idle and (instr.is_collective or not made.isdisjoint(instr.inputs))):
            found.add(instr)
            made.update(instr.outputs)
    return found


def _windows(
    instructions: Sequence[Instruction], placed: Placed, hoisted: set[Instruction]
) -> dict[int, list[Instruction]]:
    """Group the instructions into windows, keyed by the segment that opens each.

    A window opens with the first work on a new segment. Neighbours are joined while their collectives fit one bucket,
    unless the plan offloads.
    """
    windows: dict[int, list[Instruction]] = {-1: []}
    current = windows[-1]
    for instr in instructions:
        segment = placed.segments.index[instr.node]
        works = instr in hoisted or (instr.does_arithmetic and not instr.node.is_view) or instr.node.time == AFTER
        is_fetched = placed.offloaded and instr.is_view and instr.node in placed.graph.weights  # so it is not early
        if segment not in windows and (works or is_fetched):
            current = windows[segment] = []
        current.append(instr)
    joined: dict[int, list[Instruction]] = {-1: []}
    current, held = joined[-1], 0
    for segment, window in windows.items():
        nbytes = sum(
            instr.moved_nbytes for instr in window if instr.is_collective and (instr in hoisted or instr.for_gradient)
        )
        if (held + nbytes > placed.bucket_nbytes or placed.offloaded) and current:
            current, held = joined.setdefault(segment, []), 0
        current += window
        held += nbytes
    return joined


def _transfer(moves: list[Redistribute]) -> tuple[Start, Wait]:
    first = moves[0]
    small = [instr for instr in moves if instr.moved_nbytes < _PACKED_NBYTES or first.move.kind == ALL_TO_ALL]
    packets = [[instr] for instr in moves if instr not in small] + ([small] if small else [])
    transfer = Transfer(first.move.kind, first.move.axes, packets)
    handle = Buffer(first.inputs[0].value, first.move.target, None, 0)
    inputs, outputs = ([getattr(instr, side)[0] for instr in transfer.moves] for side in ("inputs", "outputs"))
    start = Start(first.node, inputs, [handle], transfer, for_gradient=first.for_gradient)
    return start, Wait(first.node, [handle], outputs, transfer, for_gradient=first.for_gradient)


def _bucket(instr: Redistribute) -> tuple[int, tuple[int, ...], str]:
    """Return a key that is equal for collectives that can share a call. Lower keys go first, as in a route."""
    kind, axes = instr.move.kind, instr.move.axes
    return (
        _ORDER[kind],
        tuple(-axis for axis in reversed(axes)) if kind in REDUCTIONS else axes,
        str(instr.outputs[0].dtype),
    )


def _stages(instructions: list[Instruction]) -> list[list[Instruction]]:
    """Bucket the collectives, and split the instructions into runs between each bucket's start and its wait."""
    stages: list[list[Instruction]] = [[]]
    unmade = {buffer for instr in instructions for buffer in instr.outputs}
    while instructions:
        ready, blocked = [], []
        for instr in instructions:
            if any(buffer in unmade for buffer in instr.inputs):
                blocked.append(instr)
            elif isinstance(instr, Redistribute) and instr.is_collective:
                ready.append(instr)
            else:
                stages[-1].append(instr)
                unmade.difference_update(instr.outputs)
        if not ready:
            break
        key = min(map(_bucket, ready))
        start, wait = _transfer([instr for instr in ready if _bucket(instr) == key])
        stages[-1].append(start)
        stages.append([wait])
        unmade.difference_update(wait.outputs)
        instructions = [*(instr for instr in ready if _bucket(instr) != key), *blocked]
    return stages


def _joined(stages: list[list[Instruction]]) -> list[Instruction]:
    return [instr for stage in stages for instr in stage]


def _progress(sizes: Sequence[float]) -> np.ndarray:
    """Return the share of the time that has passed before each of some tasks, and 1 for their end.

    Half of the time is taken to go with their sizes, and half with their number.
    """
    shares = np.array([0, *sizes]) * len(sizes) / (sum(sizes) or 1) + 1
    passed = shares.cumsum() - 1
    return passed / (passed[-1] or 1)


def _interleaved(
    body: list[Instruction], backgrounds: list[list[list[Instruction]]], placed: Placed
) -> list[Instruction]:
    """Interleave each background's stages with `body`: the first before, the last after, and the rest in between.

    A larger collective gets more of the body's arithmetic to hide behind.
    """
    inserts: dict[int, list[Instruction]] = defaultdict(list)
    ops = (placed.op(instr.node) if instr.does_arithmetic else None for instr in body)
    done = _progress([op.strategies.rule.flops * op.work if op else 0 for op in ops])
    for stages in backgrounds:
        nbytes = [
            sum(each.nbytes for each in (*start[-1].inputs, *wait[0].outputs)) for start, wait in pairwise(stages)
        ]
        for share, stage in zip(_progress(nbytes), stages, strict=True):
            inserts[len(body) if share == 1 else min(int(done.searchsorted(share)), len(body))] += stage
    ordered: list[Instruction] = []
    for at, instr in enumerate(body):
        ordered += inserts.get(at, ())
        ordered.append(instr)
    return ordered + inserts[len(body)]


def _with_early_starts(instructions: list[Instruction]) -> list[Instruction]:
    """Split each collective into a start and a wait, and wait only when its result is read.

    A reduction of an activation starts as soon as its input exists.
    """
    followers: dict[Buffer, list[Instruction]] = defaultdict(list)
    made = {buffer for instr in instructions if not instr.is_collective for buffer in instr.outputs}
    early = [
        instr
        for instr in instructions
        if (move := move_of(instr)) and move.kind in REDUCTIONS and instr.inputs[0] in made
    ]
    for instr in early:
        followers[instr.inputs[0]].append(instr)
    moved = set(early)
    ordered: list[Instruction] = []
    waits: dict[Buffer, Instruction] = {}

    def add(instr: Instruction) -> None:
        ordered.extend(waits.pop(buffer) for buffer in instr.inputs if buffer in waits)
        if isinstance(instr, Redistribute) and instr.is_collective:
            start, waits[instr.outputs[0]] = _transfer([instr])
            ordered.append(start)
        else:
            ordered.append(instr)
            for buffer in instr.outputs:
                for follower in followers.get(buffer, ()):
                    add(follower)

    for instr in instructions:
        if instr not in moved:
            add(instr)
    return ordered + list(waits.values())


def _for_gradients_alone(phase: Phase) -> set[Instruction]:
    """Return the products that only a parameter's gradient waits for, and the ops between them and that gradient."""
    ends = {buffer for node, buffer in phase.sinks.items() if node.kind == "parameter_gradient"}
    ends |= {buffer for instr in phase.instructions if instr.for_gradient for buffer in instr.inputs}
    urgent, idle = set[Buffer](), set[Instruction]()
    for instr in (instr for instr in reversed(phase.instructions) if not instr.for_gradient):
        if isinstance(instr, Compute) and urgent.isdisjoint(instr.outputs) and not ends.isdisjoint(instr.outputs):
            idle.add(instr)
            ends.update(instr.inputs)
        else:
            urgent.update(instr.inputs)
    found, made = set[Instruction](), set[Buffer]()
    for instr in phase.instructions:
        if instr in idle and (instr.node.kind in MATRIX_PRODUCTS or not made.isdisjoint(instr.inputs)):
            found.add(instr)
            made.update(instr.outputs)
    return found


def _recomputing_first(body: list[Instruction]) -> list[Instruction]:
    """Run one heavy recomputation during a window's first wait, at which no weight's gradient is ready to run yet."""
    first = next((at for at, instr in enumerate(body) if isinstance(instr, Wait)), len(body))
    later, awaited = body[first:], set[Buffer]()
    for heavy in later:
        if not isinstance(heavy, Compute) or heavy.node.backward or not awaited.isdisjoint(heavy.inputs):
            awaited.update(heavy.outputs)
        elif is_heavy(heavy.node):
            needed, moved = set(heavy.outputs), set[Instruction]()
            for instr in (instr for instr in reversed(later) if not needed.isdisjoint(instr.outputs)):
                needed.update(instr.inputs)
                moved.add(instr)
            return body[:first] + sorted(later, key=lambda instr: instr not in moved)
    return body


def _filling_waits(body: list[Instruction], leisurely: set[Instruction]) -> list[Instruction]:
    """Hold back the weights' gradients, and spread them over the later waits for activations.

    A wait that is much shorter than a later one gets none.
    """
    ordered, held, long, most = list[Instruction](), list[list[Instruction]](), set[Instruction](), 0
    for wait in (instr for instr in reversed(body) if isinstance(instr, Wait)):
        nbytes = sum(move.moved_nbytes for move in wait.transfer.moves)
        long |= {wait} if nbytes >= _SHORT_WAIT * most else set()
        most = max(most, nbytes)
    waits = len(long)
    for instr in body:
        if instr in leisurely and waits and (held or instr.node.kind in MATRIX_PRODUCTS):
            held += [[]] * (instr.node.kind in MATRIX_PRODUCTS)
            held[-1].append(instr)
            continue
        if instr in long:
            count = -(-len(held) // waits)
            ordered, held, waits = ordered + _joined(held[:count]), held[count:], waits - 1
        ordered.append(instr)
    return ordered
