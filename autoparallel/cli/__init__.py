"""The `autoparallel` command. A command imports what it needs when it runs, so `--help` imports no torch."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from autoparallel.cli.calibrate_command import calibrate
from autoparallel.cli.capture_command import capture
from autoparallel.cli.doctor_command import doctor
from autoparallel.cli.plan_command import plan
from autoparallel.cli.reading_commands import diff, explain, show
from autoparallel.cli.terminal import BAD_INPUT, tell
from autoparallel.cli.verify_command import verify
from autoparallel.plans.report.failures import describe_error

_app = typer.Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)
for _command in (plan, show, explain, diff, verify, capture, doctor, calibrate):
    _app.command()(_command)


@_app.callback()
def _options(
    context: typer.Context,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show tracebacks and logs.")] = False,
) -> None:
    """Plan how a single-device PyTorch model trains on a mesh of devices, and check the plan."""
    context.obj["traceback"] = traceback
    if not traceback:  # torch logs a traceback for errors that it then raises, or recovers from
        logging.disable(logging.ERROR)
        context.call_on_close(lambda: logging.disable(logging.NOTSET))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, or 1 if the answer is no (nothing fits, a check fails), or 2 for bad input."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    options: dict[str, bool] = {}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return typer.main.get_command(_app).main(arguments, "autoparallel", standalone_mode=False, obj=options) or 0
    except Exception as error:  # a user's model may raise anything
        if options.get("traceback"):
            raise
        tell(f"error: {describe_error(error)}")
        return BAD_INPUT
