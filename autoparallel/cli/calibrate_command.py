"""The `autoparallel calibrate` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from autoparallel.cli.options import check_outputs
from autoparallel.cli.terminal import answer, tell, working
from autoparallel.preflight import require_environment


def calibrate(out: Annotated[Path, typer.Option(metavar="FILE", help="The TOML file to write.")]) -> None:
    """Measure this hardware and write a cluster file.

    Under torchrun, the links between devices are measured too.
    """
    is_first = os.environ.get("RANK", "0") == "0"
    check_outputs([out if is_first else None])
    with working("Measuring"):
        require_environment()
        from autoparallel.cost.calibrate import calibrate as measure

        measure(out)
    if is_first:
        answer(out.read_text(encoding="utf-8").rstrip())
        tell(f"Wrote {out}. Plan for it with --cluster {out}.")
