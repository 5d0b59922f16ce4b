"""The stages from a model to a plan, and from a plan back to a graph that is ready to run.

```
model --trace--> JointGraph --passes--> Workload --search--> PricedPlan --write--> Plan
                                        Workload + Plan --read--> Placed --schedule--> instructions
```

The search prices each plan by simulating its instructions, and the runtime executes the same ones.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from autoparallel.limits import MAX_NBYTES, require_within
from autoparallel.microbatches.search import any_plan, fastest_plan
from autoparallel.plans.record.writing import write_plan
from autoparallel.plans.report.plan import Plan
from autoparallel.search.clock import Clock
from autoparallel.search.fastest import View
from autoparallel.search.meshes import default_axis_names
from autoparallel.search.offloading import Found, with_offloading
from autoparallel.search.request import check_sizes, require_outputs
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.skipping import NotRepeated, longest_run, skipping
from autoparallel.search.workload import Workload
from compat import CaptureError, JointGraph
from compat.capture import capture_portable
from compat.capture.sizes import Names
from compat.patching import without_collecting


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    settings: Settings,
    grad: bool,
    varying: frozenset[str],
    dynamic: bool | Names,
) -> JointGraph:
    """Trace forward and backward as one graph, as a plan with these settings runs them."""
    return capture_portable(
        model,
        args,
        kwargs,
        param_dtype=settings.param_dtype,
        cast_inputs=settings.cast_inputs,
        dynamic=dynamic,
        grad=grad,
        autocast=settings.autocast,
        for_gpu=settings.for_gpu,
        replays=True,
        varying=varying,
        outputs=settings.outputs,
    )


def capture(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    settings: Settings,
    grad: bool = True,
    varying: frozenset[str] = frozenset(),
) -> Workload:
    """Trace a model, run the passes of `passes/order.py`, and find each op's rule and the blocks that repeat."""
    check_sizes(model, args, kwargs)
    joint = trace(model, args, kwargs, settings, grad, varying, settings.dynamic)
    require_outputs(settings.outputs or (), joint.output_tree)
    workload = Workload(model, joint, settings)
    for kind, (node, *_) in () if settings.per_rank else workload.analysis.fallbacks().items():
        warnings.warn(
            f"{kind} (in {node.module or 'the model'}, {node.source}) has no sharding rule, so every rank runs it "
            "on whole tensors. autoparallel.register_rule can give it one.",
            stacklevel=2,
        )
    return workload


def capture_to_plan(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings) -> Workload:
    """Return what `capture` does, but trace only a few copies of a repeated block. It can be planned, but not run."""
    check_sizes(model, args, kwargs)
    if run := longest_run(model):
        with contextlib.suppress(NotRepeated, CaptureError):
            with skipping(model, run), warnings.catch_warnings(record=True) as caught:
                workload = capture(model, args, kwargs, settings)
            workload.add_skipped(run)
            for each in caught:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
            return workload
    return capture(model, args, kwargs, settings)


@without_collecting()
def solve(
    views: Sequence[View],
    settings: Settings,
    constraints: Constraints,
    axis_names: Sequence[str] | None = None,
    seed: int | None = None,
) -> Plan:
    """Search the candidate meshes in `views` for the fastest plan that fits, and record it by the names of its ops.

    With a `seed`, it draws a random plan that fits instead.

    `search.matching.read_plan` places it on a workload again, and `passes.scheduling.Schedule` gives its instructions.
    """
    nbytes = sum(value.nbytes for value in views[0].workload.graph.users if not value.node.is_view)
    require_within(nbytes, MAX_NBYTES, "The step", "bytes in its tensors")

    def search(own: Settings) -> Found:
        return fastest_plan(views, own, constraints) if seed is None else any_plan(views, own, constraints, seed)

    devices = math.prod(views[0].mesh)
    planner, best = with_offloading(search, views[0].workload, devices, settings, constraints)
    return write_plan(planner, best, axis_names or default_axis_names(planner.sub_axes.mesh, planner.stage_axis))


def with_or_without_float8(solve: Callable[[Settings], Plan], settings: Settings) -> Plan:
    """Return the plan for these settings, or the one without float8 if that is no slower.

    Layers are chosen for float8 before the search, which may then leave a device too little of each to gain from it.
    """
    clock = Clock(settings.time_limit)
    try:
        found = solve(settings)
    except InfeasibleError:
        if not settings.float8:
            raise
        return solve(replace(settings, float8=False))
    if found.float8 and clock.seconds_left > 0:
        with contextlib.suppress(InfeasibleError, TimeoutError):
            plain = solve(replace(settings, float8=False, time_limit=max(clock.seconds_left, 1)))
            return min(plain, found, key=lambda plan: plan.total_time)
    return found
