"""Notice a call that repeats the random numbers of an earlier one, as the second pass of a gradient cache does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from autoparallel.schedule.lower.seeding import default_generators

_REMEMBERED = 1 << 14


class Draws:
    """Remembers the generators' states at calls without gradients, to notice a later call that repeats one.

    A graph draws other numbers than Python does from the same state, so both calls have to run as Python.
    """

    def __init__(self, device: torch.device) -> None:
        self._generators = default_generators(device)
        self._starts: dict[int, None] = {}  # the generators' states before the latest calls that drew without gradients

    def _state(self) -> int:
        return hash(tuple(each.get_state().numpy().tobytes() for each in self._generators))

    def repeats(self) -> bool:
        return bool(self._starts) and self._state() in self._starts

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        before = None if torch.is_grad_enabled() else self._state()
        yield
        if before is not None and before != self._state():
            self._starts[before] = None
            if len(self._starts) > _REMEMBERED:
                del self._starts[next(iter(self._starts))]
