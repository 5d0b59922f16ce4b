"""Write a candidate down as a Plan."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from autoparallel.microbatches.loop import Loop
from autoparallel.planner.clock import Clock
from autoparallel.planner.fastest import View, fastest, views_of
from autoparallel.planner.matching import (
    boundary,
    delivered,
    kept_choices,
    reduction_name,
    settings_under,
    shape_and_dtype,
    way_of,
)
from autoparallel.planner.planner import Candidate, Planner
from autoparallel.planner.roles import roles_of
from autoparallel.planner.settings import Constraints, InfeasibleError, Settings
from autoparallel.planner.workload import Workload
from autoparallel.plans.data import LoopPlan, TensorPlan
from autoparallel.record.facts import write_details
from autoparallel.report.plan import Plan
from autoparallel.schedule.placed import Timing, stored_options


def write_plan(planner: Planner, candidate: Candidate, axis_names: Sequence[str]) -> Plan:
    workload, placed = planner.workload, candidate.placed
    graph = workload.graph

    def tensors(kind: str) -> dict[str, TensorPlan]:
        return {
            name: TensorPlan(*shape_and_dtype(node), placed.codes(node))
            for name, node in boundary(workload, kind).items()
        }

    by_name = tensors("parameter")
    return Plan(
        model=type(workload.model).__name__,
        mesh_shape=placed.sub_axes.mesh,
        axis_names=tuple(axis_names),
        cluster=planner.settings.cluster.name,
        step_time=float(candidate.simulation.step_time),
        peak_memory=candidate.simulation.peak_memory,
        memory_budget=planner.budget,
        gap=candidate.solution.gap,
        parameters={name: by_name[name] for name, _ in workload.model.named_parameters()},
        inputs=tensors("input"),
        outputs=tensors("output"),
        graph_digest=graph.digest,
        choices=tuple(placed.menus[node].texts[placed.choices[node]] for node in graph.nodes),
        recomputed=tuple(sorted(graph.position[node] for node in placed.recomputed)),
        details=dict(write_details(planner, candidate, placed.sub_axes.names(axis_names))),
        delivered=delivered(workload, placed.sub_axes.mesh, planner.constraints),
        ops=tuple(workload.names.values()),
        ops_as_traced=False,
        solver="ilp" if planner.ran_ilp else "reductions",
        sub_axes=placed.sub_axes.sizes if placed.sub_axes.divides else (),
        **stored_options(placed),
        reduce_dtype=reduction_name(placed.reduce_dtype),
        microbatches=workload.loop.count if workload.loop else 1,
        roles=roles_of(placed, planner.settings.roles),
        loop=_loop_plan(workload.loop, placed.timing) if workload.loop and placed.timing else None,
    )


def _loop_plan(loop: Loop, timing: Timing) -> LoopPlan:
    return LoopPlan(
        loop.row_ranks, loop.estimates, loop.stage_axis, timing.cuts, timing.order.lead, timing.order.defers
    )


def solve_again(plan: Plan, workload: Workload, settings: Settings, constraints: Constraints) -> Plan:
    """A plan for another graph of the same model. It keeps each choice that still has its op, if those can be kept."""
    clock, way, settings = Clock(settings.time_limit), way_of(plan), settings_under(plan, settings)
    views = [View(workload, plan.mesh_shape, (), way)] if way else views_of(workload, plan.mesh_shape, settings)
    if (kept := kept_choices(plan, workload)) and (len(views) > 1 or not plan.sub_axes):
        with contextlib.suppress(InfeasibleError, TimeoutError):
            planner = views[0]._replace(sub_axes=plan.sub_axes).planner(settings, replace(constraints, kept=kept))
            return write_plan(planner, planner.best(), plan.axis_names)
    clock = Clock(clock.seconds_left)  # what the kept choices have used up must not leave a running job with no plan
    return write_plan(*fastest(views, settings, constraints, clock), plan.axis_names)
