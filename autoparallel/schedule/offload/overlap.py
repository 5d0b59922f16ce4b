"""The schedule pass that bundles the copies to and from the host, and runs them beside compute."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.offload.copies import AwaitCopies, HostCopy, StartCopies
from autoparallel.schedule.placed import Placed


def overlap_copies(phase: Phase, copies: Sequence[HostCopy], placed: Placed) -> Phase:
    """Return a phase that was arranged without its `copies`, with their starts and waits between its windows.

    With prefetching, while one window computes, what the previous one has made goes to the host, and what the next one
    reads comes back. Without it, the copies run between the windows, which takes the least memory.
    """
    if not copies:
        return phase
    starts = [window.start for window in phase.windows.values()]
    edges = [0, *starts, max(window.stop for window in phase.windows.values()), len(phase.instructions)]
    runs = [phase.instructions[start:stop] for start, stop in itertools.pairwise(edges)]
    made = {buffer: at for at, run in enumerate(runs) for instr in run for buffer in instr.outputs}
    first_read = {buffer: at for at in reversed(range(len(runs))) for instr in runs[at] for buffer in instr.inputs}
    leaving, arriving = defaultdict[int, list[HostCopy]](list), defaultdict[int, list[HostCopy]](list)
    for each in copies:
        if each.is_outward:
            leaving[made.get(each.inputs[0], 0) + 1].append(each)
        else:
            arriving[first_read.get(each.outputs[0], len(runs))].append(each)
    # These go before the run of the same number. Waits come first, since they free memory.
    waits, begun = defaultdict[int, list[Instruction]](list), defaultdict[int, list[Instruction]](list)
    spans = [(at, min(at + placed.prefetch, len(runs)), bundle) for at, bundle in leaving.items()]
    spans += [(max(at - placed.prefetch, 0), at, bundle) for at, bundle in arriving.items()]
    for first, last, bundle in spans:
        start, wait = _transfer(bundle)
        begun[first].append(start)
        (begun if first == last else waits)[last].append(wait)
    ordered, places = list[Instruction](), list[int]()
    for at, run in enumerate([*runs, []]):
        places.append(len(ordered))
        ordered += [*waits[at], *begun[at], *run]
    windows = {segment: range(places[at], places[at + 1]) for at, segment in enumerate(phase.windows, 1)}
    return replace(phase, instructions=ordered, windows=windows)


def _transfer(copies: list[HostCopy]) -> tuple[StartCopies, AwaitCopies]:
    node, sources, targets = copies[0].node, [x.inputs[0] for x in copies], [x.outputs[0] for x in copies]
    handle = Buffer(sources[0].value, sources[0].layout, None, 0)
    return StartCopies(node, sources, [handle], copies), AwaitCopies(node, [handle, *sources], targets, copies)
