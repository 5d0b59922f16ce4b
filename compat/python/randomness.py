"""Detect sources of randomness that a graph cannot follow."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compat.errors import UnsupportedError
from compat.patching import setting
from compat.python.code import is_trusted, is_user_file, package_of_frame

_FIRST_MARK = 0x5EED_0000_0000
_ATTENTION = "autoparallel::attention"  # whose fifth argument is its dropout
_active: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


class Draws:
    """Detects a model that seeds torch's generators, restores their state, or takes entropy from the system.

    The generators get a new, known seed after each random op, so any other change to them shows.
    """

    def __init__(self) -> None:
        self.took_entropy = False
        self._generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            self._generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._mark = _FIRST_MARK

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator in self._generators:
                stack.callback(generator.set_state, generator.get_state())
            self.advance()
            stack.callback(_active.set, _active.get())
            _active.set(self)
            stack.enter_context(setting(os, "urandom", self._noting(os.urandom)))
            stack.enter_context(setting(random, "_urandom", os.urandom))
            stack.enter_context(setting(random.Random, "seed", self._noting(random.Random.seed, seeded_at=2)))
            yield

    def advance(self) -> None:
        self._mark += 1
        for generator in self._generators:
            generator.manual_seed(self._mark)

    def check(self, drawing: bool) -> None:
        """Raise if the model has seeded a generator or restored its state.

        Restoring an earlier state matters only to a later draw, so it is refused only with `drawing`.
        """
        oldest = self._mark if drawing else _FIRST_MARK
        if not all(oldest <= generator.initial_seed() <= self._mark for generator in self._generators):
            raise UnsupportedError(
                "the model seeds torch's generator or restores its state, as manual_seed and set_rng_state do, and a "
                "graph's random numbers cannot follow that",
                "Seed it before the call, or pass the random tensor as an input. To recompute, use "
                "torch.utils.checkpoint.",
                final=True,
            )

    def _noting(self, function: Callable[..., Any], seeded_at: int = 0) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            frame: Any = sys._getframe(1)
            while frame and is_trusted(package := package_of_frame(frame)):
                if package in ("torch", "compat", "importlib", "sympy", "tempfile"):
                    break
                frame = frame.f_back
            else:
                seed = [*args[seeded_at - 1 : seeded_at], *kwargs.values(), None][0] if seeded_at else None
                self.took_entropy |= seed is None and frame is not None and is_user_file(frame.f_code.co_filename)
            return function(*args, **kwargs)

        return call


@functools.cache
def _may_draw(op: Any) -> bool:
    is_op = isinstance(op, torch._ops.OpOverload)
    return is_op and (torch.Tag.nondeterministic_seeded in op.tags or op.name() == _ATTENTION)


def note_op(op: Any, args: Any) -> None:
    """Check and advance the generators' seeds if `op` draws random numbers. Each tracer calls this for its ops."""
    draws = _active.get()
    if draws is not None and _may_draw(op) and (op.name() != _ATTENTION or args[4]):
        draws.check(drawing=True)
        draws.advance()


def refuse_generator(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"forward draws from {name}, a torch.Generator of its own, which a graph cannot follow",
        "Leave out `generator=`, or draw outside the model and pass the tensor as an input.",
        final=True,
    )
