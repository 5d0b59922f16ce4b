"""The commands that read saved plans: `show`, `explain` and `diff`."""

from pathlib import Path
from typing import Annotated

import typer

from autoparallel.cli.options import Html, PlanFile, check_outputs
from autoparallel.cli.terminal import answer, tell
from autoparallel.files import write_atomically
from autoparallel.plans.report.diff import compare
from autoparallel.plans.report.plan import Plan


def show(path: PlanFile, html: Html = None) -> None:
    """Print a saved plan's summary, or write its report."""
    check_outputs([html], [path])
    plan = Plan.load(path)
    if html:
        from autoparallel.plans.report.html import render

        write_atomically(html, render(plan))
        tell(f"Wrote {html}.")
    answer(str(plan))


def explain(
    path: PlanFile,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A module, a parameter, or a glob of them.")],
) -> None:
    """Say why a module has its layout, and what others cost."""
    answer(Plan.load(path).explain(name))


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A plan file.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
) -> None:
    """Compare two saved plans."""
    answer(compare(Plan.load(first), Plan.load(second), (str(first), str(second))))
