"""Plain text for a terminal."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Sequence


def printable(lines: Iterable[str]) -> str:
    """Join the lines into one text. Control characters are escaped, so that no name can control the terminal."""
    return "\n".join(spell_out(line).rstrip() for line in lines)


def spell_out(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """Return the rows as lines with aligned columns. A row's last cell may run over the columns after it."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*(row[:-1] for row in rows), fillvalue="")]
    return [indent + "  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows]


def abridge(names: Sequence[str], width: int, max_lines: int = 1) -> list[str]:
    """Return lines that list as many of `names` as fit, and then a count of the rest."""
    lines: list[str] = []
    for at, name in enumerate(names):
        if lines and len(lines[-1]) + 1 + len(name) < width:
            lines[-1] += f" {name},"
        elif len(lines) < max_lines:
            lines.append(f"{name},")
        else:
            return [*lines[:-1], f"{lines[-1][:-1]} and {len(names) - at} more"]
    return [*lines[:-1], lines[-1][:-1] if lines else ""]


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence to end an error with, or "" if no known name is close."""
    return "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, list(known), 1))
