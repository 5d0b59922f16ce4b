"""The `autoparallel diff` command."""

from pathlib import Path
from typing import Annotated

import typer

from autoparallel.cli.terminal import answer
from autoparallel.plans.report.diff import compare
from autoparallel.plans.report.plan import Plan


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A plan file.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
) -> None:
    """Compare two saved plans."""
    answer(compare(Plan.load(first), Plan.load(second), (str(first), str(second))))
