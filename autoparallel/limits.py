"""Limits on the size of a job. This imports no torch, so the command line refuses a larger job at once."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

MAX_ROWS = 1 << 30
MAX_LENGTH = 1 << 24
MAX_TOKENS = 1 << 36  # rows times length
MAX_LAYERS = 1 << 10
MAX_MICROBATCHES = 1 << 16
MAX_STAGES = 1 << 7
MAX_NBYTES = 1 << 60  # for all the tensors of a step together, so that no sum of bytes overflows

_COUNTS_LAYERS = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(\w+_)?layers|depth")


def require_within(count: int, limit: int, what: str, unit: str) -> None:
    if count > limit:
        shown = f"{count:,}" if count < 10**30 else "more than 10^30"
        raise ValueError(f"{what} has {shown} {unit}, which is past the limit of {limit:,}. See docs/limits.md.")


def check_input_shape(shape: Sequence[int], what: str) -> None:
    """Raise if an input is too large. Its rows are its first dimension, and its length is the largest other one."""
    rows, length = shape[0] if shape else 1, max(shape[1:], default=1)
    require_within(rows, MAX_ROWS, what, "rows")
    require_within(length, MAX_LENGTH, what, "positions in a row")
    require_within(rows * length, MAX_TOKENS, what, "positions in all its rows")


def check_config(fields: Mapping[str, Any], what: str) -> None:
    """Raise if a Hugging Face config, or one nested in it, has too many layers. Even loading it would take long."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            check_config(value, what)
        elif isinstance(value, int) and _COUNTS_LAYERS.fullmatch(name):
            require_within(value, MAX_LAYERS, f"{name} in {what}", "layers")
