"""The `autoparallel verify` command."""

import math
from enum import StrEnum
from typing import Annotated, Any

import typer

from autoparallel.cli.options import (
    Batch,
    Pins,
    Seq,
    TargetName,
    check_target,
    parse_mesh,
    parse_pins,
    with_flags,
)
from autoparallel.cli.terminal import NO, answer, tell, working
from autoparallel.options import VERIFIED
from autoparallel.preflight import require_environment

_MAX_RANKS = 16


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


@with_flags(*VERIFIED)
def verify(
    target: TargetName,
    mesh: Annotated[str, typer.Option(metavar="SHAPE", help=f"At most {_MAX_RANKS} ranks in all.")] = "2,2",
    batch: Batch = None,
    seq: Seq = None,
    pin: Pins = None,
    random: Annotated[int, typer.Option(min=0, metavar="N", help="Random plans to try after the best.")] = 4,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="ERROR", help="Relative.  [default: 0.001; 0.05 for a model in half precision]"),
    ] = None,
    device: Annotated[Device, typer.Option(help="With cuda, NCCL ranks, which share GPUs if they must.")] = Device.cpu,
    *,
    options: dict[str, Any],
) -> None:
    """Train a step on local ranks, against one process."""
    shape, pins = parse_mesh(mesh), parse_pins(pin)
    ranks = math.prod(shape)
    if ranks > _MAX_RANKS:
        raise ValueError(f"The mesh {shape} is past verify's limit of {_MAX_RANKS} ranks: each is a local process.")
    check_target(target, batch, seq)
    with working(f"Loading {target}"):
        require_environment()
        import torch

        from autoparallel.cli.checks.launch import on_local_ranks
        from autoparallel.cli.checks.one_process import obstacle
        from autoparallel.cli.checks.parallel import check_plans
        from autoparallel.cli.target import Target

        if device == Device.cuda and not torch.cuda.is_available():
            raise ValueError("--device cuda needs a GPU, and torch finds none.")
        source = Target(target, batch, seq)
        if reason := obstacle(source.load("meta")[0], 4 * ranks + 2, source.is_hugging_face, device.value):
            raise ValueError(f"Cannot verify {target}: {reason}")
    tell(f"Verifying {target} on {ranks} local ranks ...")
    with working("Training one step under each plan"):
        verdict = on_local_ranks(check_plans, shape, (source.load, pins, random, tolerance, options), device.value)
    answer(str(verdict))
    if not verdict.passed:
        raise typer.Exit(NO)
