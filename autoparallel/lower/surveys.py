"""Let the attention layers of one step share what the host has read of their mask.

The graph is pure, so layers that take the same values in the same layouts have the same mask, also when they are
recomputed. Copies of a block run the same code, which therefore looks up whose steps it is running.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from autoparallel.masks.attend import Surveys
from autoparallel.schedule.phases import Step

# For one forward with its backward, or for one microbatch. The keys name the vectors of each mask.
StepSurveys: TypeAlias = dict[Hashable, Surveys]
_RUNNING: ContextVar[tuple[Sequence[Step], StepSurveys | None]] = ContextVar("running", default=((), None))


@contextlib.contextmanager
def running(steps: Sequence[Step], surveys: StepSurveys | None) -> Iterator[None]:
    """Say which steps the code inside the block runs, and where it may keep its surveys."""
    token = _RUNNING.set((steps, surveys))
    try:
        yield
    finally:
        _RUNNING.reset(token)


def sharing_surveys(attend: Callable[..., Any], at: int) -> Callable[..., Any]:
    """Wrap the attention of a piece's step number `at`, so that it gets the surveys of its own mask."""

    def call(*args: Any, **kwargs: Any) -> Any:
        steps, surveys = _RUNNING.get()
        if surveys is None:
            return attend(*args, **kwargs)
        named = zip(steps[at].node.operand_names, steps[at].inputs, strict=False)
        vectors = tuple((buffer.value, buffer.layout) for name, buffer in named if name == "vectors")
        return attend(*args, **kwargs, surveys=surveys.setdefault(vectors, {}))

    return call
