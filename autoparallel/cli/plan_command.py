"""The `autoparallel plan` command."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from autoparallel.cli.options import (
    Batch,
    Html,
    Pins,
    Seq,
    TargetName,
    check_outputs,
    check_target,
    parse_gpus,
    parse_mesh,
    parse_pins,
    with_flags,
)
from autoparallel.cli.terminal import NO, answer, tell, working
from autoparallel.files import write_atomically
from autoparallel.options import AUTO, OPTIONS, SEARCHED_ON_REQUEST
from autoparallel.plans.plan_file import plan_json
from autoparallel.plans.report.diff import beside
from autoparallel.plans.report.sizes import Size, fastest, sizes_json, sizes_table
from autoparallel.preflight import require_environment
from autoparallel.units import parse_nbytes


class Dtype(StrEnum):
    bfloat16 = "bf16"
    float16 = "fp16"
    float32 = "fp32"


class Quantize(StrEnum):
    nf4 = "nf4"
    int8 = "int8"


@with_flags(*OPTIONS)
def plan(
    target: TargetName,
    mesh: Annotated[str | None, typer.Option(metavar="SHAPE", help="The mesh's shape, as in 8,8 or 8x8.")] = None,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="N", help="Search the mesh shapes of N devices. A list, as in 8,16,64, compares sizes."),
    ] = None,
    cluster: Annotated[str, typer.Option(metavar="NAME", help="A preset or a TOML file.")] = "h100",
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Budget per device, as in 70GiB.  [default: all that is safe]")
    ] = None,
    batch: Batch = None,
    seq: Seq = None,
    pin: Pins = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            help="Compute in this dtype and reduce in fp32.  [default: bf16 for Hugging Face, else the model's]"
        ),
    ] = None,
    lora: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 16, metavar="RANK", help="Freeze the model in bf16, and train LoRA adapters."),
    ] = None,
    quantize: Annotated[Quantize | None, typer.Option(help="With --lora, quantise the frozen linear layers.")] = None,
    *,
    options: dict[str, Any],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan as JSON.")] = None,
    html: Html = None,
    json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON, and nothing else.")] = False,
) -> None:
    """Find the fastest layout that fits. Needs no GPU."""
    if (mesh is None) == (gpus is None):
        raise ValueError("Give either --mesh, as in --mesh 8,8, or --gpus, as in --gpus 64.")
    if quantize and not lora:
        raise ValueError("Quantised weights are frozen, so --quantize needs adapters to train, as in --lora 16.")
    counts = () if gpus is None else parse_gpus(gpus)
    if len(counts) > 1 and out:
        raise ValueError("--out writes one plan, so give --gpus one size. With several, --json prints all their plans.")
    shape, pins = counts[-1:] or parse_mesh(str(mesh)), parse_pins(pin)
    budget = None if memory is None else parse_nbytes(memory)
    check_target(target, batch, seq)
    check_outputs([out, html], [target, Path(target, "config.json"), cluster])
    with working(f"Loading {target}"):
        require_environment()
        import torch
        from torch.distributed.fsdp import MixedPrecisionPolicy

        from autoparallel import api
        from autoparallel.cli.target import Target
        from autoparallel.cost.cluster import resolve_cluster
        from autoparallel.plans.report.html import render
        from autoparallel.search.request import check_mesh_shape, settings_for
        from autoparallel.search.settings import InfeasibleError

        devices = math.prod(check_mesh_shape(shape))
        asked = settings_for(options, None, None if gpus else shape, cluster=resolve_cluster(cluster))
        source = Target(target, batch, seq)
        model, inputs = source.load("meta")
        if lora:
            from autoparallel.cli.adapters import with_lora

            model = with_lora(model, lora, quantize)
    dtype = dtype or (Dtype.bfloat16 if source.is_hugging_face or lora else None)
    policy = MixedPrecisionPolicy(getattr(torch, dtype.name), torch.float32) if dtype else None
    solve = functools.partial(
        api.plan,
        model,
        inputs,
        cluster=asked.cluster,
        mp_policy=policy,
        memory_budget=budget,
        pins=pins,
        **options,
    )
    if len(counts) > 1:
        return _compare(solve, counts, target, asked.cluster.name, html, json)
    job, began = f"{target} on {devices} x {asked.cluster.name}", time.monotonic()
    tell(f"Planning {job} ...")
    try:
        with working("Capturing, solving and simulating"):
            found = solve(mesh_shape=devices if counts else shape)
    except InfeasibleError as error:
        tell(f"Does not fit: {job}. {error}" if error.smallest_nbytes < math.inf else f"error: {error}")
        raise typer.Exit(NO) from None
    tell(f"Planned in {time.monotonic() - began:.1f} s.")
    files = {path: write(found) for path, write in ((out, plan_json), (html, render)) if path}
    answer(plan_json(found).rstrip() if json else str(found))
    for path, text in files.items():
        write_atomically(path, text)
        tell(f"Wrote {path}.")
    if any(options["roles"] or ()) and not json:
        with contextlib.suppress(InfeasibleError, TimeoutError):
            with working("Planning without those roles"):
                free: dict[str, Any] = dict.fromkeys([*SEARCHED_ON_REQUEST, "recompute"], AUTO)
                ours = solve(mesh_shape=shape if pins else devices, roles=None, **free)
            answer(f"\n{beside(found, ours)}")


def _compare(
    solve: Callable[..., Any], counts: Sequence[int], target: str, cluster: str, html: Path | None, json: bool
) -> None:
    """Plan the job on each number of devices, and show the results side by side."""
    from autoparallel.plans.report.html import render
    from autoparallel.search.settings import InfeasibleError

    sizes = []
    for count in counts:
        tell(f"Planning {target} on {count} x {cluster} ...")
        try:
            with working("Capturing, solving and simulating"):
                sizes.append(Size(count, solve(mesh_shape=count)))
        except InfeasibleError as error:
            sizes.append(Size(count, None, str(error), error.smallest_nbytes))
        except TimeoutError as error:
            sizes.append(Size(count, None, str(error)))
    answer(sizes_json(sizes) if json else sizes_table(sizes))
    if (best := fastest(sizes)) is None:
        tell("No size has a plan." + f" {html} is not written." * bool(html))
        raise typer.Exit(NO)
    if html:
        write_atomically(html, render(best, sizes))
        tell(f"Wrote {html}.")
