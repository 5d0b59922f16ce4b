"""The `autoparallel show` command."""

from autoparallel.cli.options import Html, PlanFile, check_outputs
from autoparallel.cli.terminal import answer, tell
from autoparallel.files import write_atomically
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
