"""Print results to stdout, and all else to stderr. No text is read as markup."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from autoparallel.plans.report.text import printable

NO, BAD_INPUT = 1, 2


def answer(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text.split("\n")).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def tell(text: str) -> None:
    print(printable(text.split("\n")), file=sys.stderr, flush=True)


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """Show a spinner on a terminal while the block runs. What a user's model prints meanwhile goes to stderr."""
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable([text]))), contextlib.redirect_stdout(sys.stderr):
        yield
