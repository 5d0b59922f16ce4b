"""Let the ops of one step share what the host has worked out from an operand, such as attention's mask.

The graph is pure, so ops that take the same values in the same layouts get the same results, also when they are
recomputed. Copies of a block run the same code, which therefore looks up whose instructions it is running.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

# A cache lasts for one forward with its backward, or for one microbatch.
StepCache: TypeAlias = dict[Hashable, Any]
_RUNNING: ContextVar[tuple[Sequence[Any], StepCache | None]] = ContextVar("running", default=((), None))


@contextlib.contextmanager
def running(instructions: Sequence[Any], cache: StepCache | None) -> Iterator[None]:
    """Declare which instructions the code inside the `with` block runs, and which cache it may use."""
    token = _RUNNING.set((instructions, cache))
    try:
        yield
    finally:
        _RUNNING.reset(token)


def step_cache(position: int, argument: str) -> dict[Any, Any] | None:
    """Return the cache for one argument of the running instruction at `position`, or None outside a step."""
    instructions, cache = _RUNNING.get()
    if cache is None:
        return None
    named = zip(instructions[position].node.operand_names, instructions[position].inputs, strict=False)
    return cache.setdefault(tuple((buffer.value, buffer.layout) for name, buffer in named if name == argument), {})


def step_value(key: Hashable) -> Any:
    """Return what the caller of the running step has put into its cache before the step began."""
    return (_RUNNING.get()[1] or {})[key]
