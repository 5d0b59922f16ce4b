"""The time in which a GPU waits for its host, where a block's kernels are shorter than the calls that issue them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from autoparallel.schedule.fusion import Group
from autoparallel.schedule.phases import START, WAIT, Step
from autoparallel.schedule.placed import Placed

_CALLS_TO_START = 5  # a collective also passes through its group, events and a stream of its own


def _calls(step: Step) -> float:
    if step.chunks:
        return step.chunks.count * sum(map(_calls, step.chunks.all_steps))
    if step.strips:
        return step.strips.count * (_CALLS_TO_START + 2)
    return _CALLS_TO_START if step.kind == START else not step.is_view


def calls_by_stretch(steps: Sequence[Step], placed: Placed, groups: Sequence[Group]) -> dict[int, float]:
    """For each stretch of one segment's work, by its last step. The host gains no lead from earlier stretches."""
    calls = list(map(_calls, steps))
    for group in groups:
        calls[group.steps.start : group.steps.stop] = [group.launches] + [0] * (len(group.steps) - 1)
    working = [at for at, step in enumerate(steps) if calls[at] and step.kind not in (START, WAIT)]
    stretches = itertools.groupby(working, lambda at: placed.segments.index[steps[at].node])
    ends = [max(places) for _, places in stretches]
    return {end: sum(calls[start + 1 : end + 1]) for start, end in itertools.pairwise([-1, *ends])}
