"""Create sample inputs without allocating memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def call_without_allocating(function: Callable[[], T]) -> T:
    """Call `function` with `meta` as the default device, or plainly if it needs values. The RNG stays as it was."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return function()
        except (RuntimeError, NotImplementedError):
            return function()
