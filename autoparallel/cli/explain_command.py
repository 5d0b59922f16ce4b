"""The `autoparallel explain` command."""

from typing import Annotated

import typer

from autoparallel.cli.options import PlanFile
from autoparallel.cli.terminal import answer
from autoparallel.plans.report.plan import Plan


def explain(
    path: PlanFile,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A module, a parameter, or a glob of them.")],
) -> None:
    """Say why a module has its layout, and what others cost."""
    answer(Plan.load(path).explain(name))
