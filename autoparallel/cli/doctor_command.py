"""The `autoparallel doctor` command."""

import os
from collections.abc import Iterator
from typing import Annotated

import typer

from autoparallel.cli.checks.doctor import advice, examine
from autoparallel.cli.checks.findings import Finding
from autoparallel.cli.options import parse_mesh
from autoparallel.cli.terminal import NO, answer
from autoparallel.preflight import require_environment


def doctor(
    mesh: Annotated[
        str | None, typer.Option(metavar="SHAPE", help="Under torchrun.  [default: nodes by ranks in each]")
    ] = None,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile", help="Under torchrun: try compiling.")] = True,
) -> None:
    """Try this installation on a tiny model.

    Under torchrun, try the job's kernels, collectives and a training step.
    """
    in_job = "TORCHELASTIC_RUN_ID" in os.environ
    if mesh and not in_job:
        raise ValueError("--mesh describes a job. Run `torchrun --nproc-per-node N -m autoparallel doctor`.")
    say = answer if not in_job or os.environ["RANK"] == "0" else str
    failed = False
    for finding in _job(mesh, compiled) if in_job else examine():
        say(str(finding))
        failed |= finding.failed
    if failed:
        say("\nDo not train on this cluster until that is mended." if in_job else f"\n{advice()}")
        raise typer.Exit(NO)
    say(f"\nThis {'cluster' if in_job else 'installation'} works.")


def _job(mesh: str | None, compiled: bool) -> Iterator[Finding]:
    shape = parse_mesh(mesh) if mesh else None
    require_environment()
    from autoparallel.cli.checks.mesh import examine_job

    return examine_job(shape, int(os.environ["LOCAL_WORLD_SIZE"]), compiled)
