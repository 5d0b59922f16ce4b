"""Parse and format sizes, times and counts as people write them."""

from __future__ import annotations

import math
import re

_AMOUNT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?\s*", re.IGNORECASE)


def parse_nbytes(amount: int | float | str) -> int:
    """Return an amount of memory in bytes.

    `70GiB` and `70g` count in powers of 1024, and `70 GB` in powers of 1000. A plain number is bytes.
    """
    nbytes = 0.0
    if isinstance(amount, str):
        if match := _AMOUNT.fullmatch(amount):
            number, prefix, suffix = match.groups("")
            base = 1000 if suffix.lower() == "b" else 1024
            nbytes = float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    elif isinstance(amount, int | float) and not isinstance(amount, bool):
        nbytes = amount
    if not 1 <= nbytes < math.inf:
        raise ValueError(
            f"{amount!r} is not an amount of memory; give a positive number of bytes, or text like '70GiB'."
        )
    return int(nbytes)


def format_nbytes(nbytes: float, round_up: bool = False) -> str:
    power = min(4, int(math.log(max(abs(nbytes), 1), 1024)))
    amount = nbytes / 1024**power
    amount = math.ceil(amount * 10) / 10 if round_up else amount
    return f"{amount:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes:.0f} B"


def format_seconds(seconds: float) -> str:
    if not seconds or abs(seconds) >= 999.5:
        return f"{seconds:.0f} s"
    unit, scale = ("s", 1) if abs(seconds) >= 0.9995 else ("ms", 1e3) if abs(seconds) >= 0.9995e-3 else ("us", 1e6)
    return f"{round(seconds * scale, 3):.3g} {unit}"


def format_count(count: float) -> str:
    """Format a count with three significant digits, as in 8.03B."""
    power = min(4, int(math.log(max(float(f"{count:.3g}"), 1), 1000) + 1e-9))
    return f"{count / 1000**power:.3g}{['', 'k', 'M', 'B', 'T'][power]}"


def format_dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
