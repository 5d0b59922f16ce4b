"""Check a model's parallel step against one process, under the best plan and random ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_tensor

from autoparallel.api import AutoParallel
from autoparallel.cli.checks.locate import first_difference, first_wrong_rule
from autoparallel.cli.checks.reference import Reference
from autoparallel.cli.checks.step import Item, Verdict, map_inputs, run_step
from autoparallel.cli.checks.trace import Activations
from autoparallel.cost.cluster import PRESETS
from autoparallel.ir.sharding.placements import Codes, by_batch, decode
from autoparallel.options import AUTO
from autoparallel.plans.report import phrases
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.search.request import ForwardInputs
from autoparallel.search.roles import PIPELINE

# On real links a small model is hardly worth splitting. On these it is split throughout, as a large one is.
FREE_LINKS = replace(
    PRESETS["cpu"],
    node_bandwidth=1e15,
    launch_seconds=1e-12,
    collective_seconds=1e-12,
    node_hop_seconds=1e-12,
)


def by_rows(mesh: DeviceMesh, tensor: torch.Tensor) -> torch.Tensor:
    """Distribute a tensor by batch, as a plan expects an input that has no constraint."""
    return distribute_tensor(tensor, mesh, decode(by_batch(tensor.ndim, mesh.ndim)))


def check_plans(
    mesh: DeviceMesh,
    load: Callable[[], tuple[Any, ForwardInputs]],
    pins: Mapping[str, Codes],
    random_plans: int,
    tolerance: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> Verdict:
    """Compare a step under the best plan and under random ones with one process. Every rank calls this.

    The first rank's weights, inputs and verdict count. Plans without microbatches come first, since a difference under
    one of them can be traced to its op.
    """
    peers, options = Peers(mesh), {"microbatches": 1, "roles": None, "outputs": None, **(options or {})}
    with peers.together():
        torch.manual_seed(0)
        reference = Reference(*load(), tolerance, options["outputs"])
    model, inputs = reference.model, reference.inputs
    lines, distribute = reference.notes(), functools.partial(by_rows, mesh)

    def last_plan(keywords: Mapping[str, Any], is_looped: bool) -> tuple[Plan, list[Item]]:
        wrong: list[Item] = []
        with AutoParallel(model, lambda: inputs, mesh, cluster=FREE_LINKS, **keywords) as autop:
            for pattern, codes in pins.items():
                autop.pin(pattern, codes)
            for seed in (None, *range(random_plans)):
                plan = autop.optimize_placement() if seed is None else autop.random_placement(seed)
                if is_looped == bool(plan.loop):
                    errors = reference.errors(run_step(autop.apply_placement(plan), map_inputs(inputs, distribute))[0])
                    name = "Best plan" if seed is None else f"Random plan {seed}"
                    lines.append(f"{', '.join([name, *phrases.execution(plan).values()])}: {reference.tally(errors)}.")
                    if wrong := peers.gather(reference.wrong(errors))[0]:
                        break
        return plan, wrong

    roles = options["roles"] and [None if role == PIPELINE else role for role in options["roles"]]
    plan, wrong = last_plan({**options, "microbatches": 1, "roles": roles}, is_looped=False)
    trace = Activations(reference, plan, mesh, peers)
    if culprit := first_difference(trace, wrong) if wrong else first_wrong_rule(trace):
        return Verdict(False, [*lines, f"FAILED. The first module that differs is {culprit}"])
    has_loss = [tangent.ndim for tangent in reference.tangents.values()] == [0]
    is_asked = options["microbatches"] not in (1, AUTO) or roles != (options["roles"] and list(options["roles"]))
    if (is_asked or (options["microbatches"] == AUTO and has_loss)) and (
        wrong := last_plan(options, is_looped=True)[1]
    ):
        return Verdict(False, [*lines, f"FAILED. With microbatches or a pipeline, {wrong[0]} is wrong."])
    return Verdict(True, [*lines, f"Verified: the mesh and one process agree within {reference.tolerance:g}."])
