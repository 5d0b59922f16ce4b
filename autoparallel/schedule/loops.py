"""The steps that take the place of several and loop: over a head's tokens, or over a product's columns."""

from __future__ import annotations

from collections.abc import Collection

from autoparallel.schedule.chunks import run_in_chunks
from autoparallel.schedule.phases import Buffer, Phase
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.strips import reduce_in_strips


def with_loops(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> Phase:
    """Changes the phase. `wanted` is what later phases read."""
    run_in_chunks(phase, wanted, placed)
    reduce_in_strips(phase, wanted, placed)
    return phase
