"""Write the planner's priced result down as a `Plan`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from autoparallel.passes.float8.choose import chosen_shapes
from autoparallel.plans.data import OffloadPlan, TensorPlan
from autoparallel.plans.record.facts import write_details
from autoparallel.plans.report.plan import Plan
from autoparallel.schedule.placed import stored_options
from autoparallel.search.clock import Clock
from autoparallel.search.fastest import Fastest
from autoparallel.search.infeasible import advice_on_outputs
from autoparallel.search.matching import (
    boundary,
    delivered,
    kept_choices,
    planned_views,
    reduction_name,
    settings_under,
    shape_and_dtype,
)
from autoparallel.search.offloading import Found, with_offloading
from autoparallel.search.on_host import host_nbytes
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.roles import roles_of
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload


def write_plan(planner: Planner, priced: PricedPlan, axis_names: Sequence[str]) -> Plan:
    workload, placed = planner.workload, priced.placed
    graph = workload.graph

    def tensors(kind: str) -> dict[str, TensorPlan]:
        return {
            name: TensorPlan(*shape_and_dtype(node), placed.codes(node))
            for name, node in boundary(workload, kind).items()
        }

    by_name = tensors("parameter")
    offloaded = tuple(sorted(graph.position[node] for node in placed.offloaded))
    offload = OffloadPlan(offloaded, host_nbytes(placed, planner.settings, planner.cadence.flying))
    return Plan(
        model=type(workload.model).__name__,
        mesh_shape=placed.sub_axes.mesh,
        axis_names=tuple(axis_names),
        cluster=planner.settings.cluster.name,
        step_time=float(priced.simulation.step_time),
        optimizer_time=float(priced.simulation.optimizer_time),
        peak_memory=priced.simulation.peak_memory,
        memory_budget=planner.budget,
        gap=priced.solution.gap,
        parameters={name: by_name[name] for name, _ in workload.model.named_parameters()},
        inputs=tensors("input"),
        outputs=tensors("output"),
        graph_digest=graph.digest,
        choices=tuple(placed.strategy_sets[node].texts[placed.choices[node]] for node in graph.nodes),
        recomputed=tuple(sorted(graph.position[node] for node in placed.recomputed)),
        offload=offload if offloaded else None,
        details=dict(write_details(planner, priced, placed.sub_axes.names(axis_names))),
        delivered=delivered(workload, placed.sub_axes.mesh, planner.constraints),
        ops=tuple(workload.names.values()),
        ops_as_traced=False,
        solver="ilp" if planner.ran_ilp else "reductions",
        sub_axes=placed.sub_axes.sizes if placed.sub_axes.divides else (),
        **stored_options(placed),
        reduce_dtype=reduction_name(placed.reduce_dtype),
        rewrites=not planner.settings.without,
        float8=chosen_shapes(graph),
        roles=roles_of(placed, planner.settings.roles),
        advice=advice_on_outputs(workload, planner.settings, planner.budget, placed),
        **placed.execution.stored(),
    )


def solve_again(plan: Plan, workload: Workload, settings: Settings, constraints: Constraints) -> Plan:
    """Return a plan for another graph of the same model.

    It keeps each choice of `plan` whose op still exists, if a plan with those choices can be found.
    """
    settings = settings_under(plan, settings)
    views, kept = planned_views(plan, workload, settings), kept_choices(plan, workload)

    def search(own: Settings) -> Found:
        clock = Clock(own.time_limit)
        if kept and (len(views) > 1 or not plan.sub_axes):
            with contextlib.suppress(InfeasibleError, TimeoutError):
                planner = replace(views[0], sub_axes=plan.sub_axes).planner(own, replace(constraints, kept=kept))
                return planner, planner.best()
        # This starts a new clock, so that the attempt above cannot leave a job with no plan.
        fastest = Fastest(own, constraints, Clock(clock.seconds_left))
        fastest.solve_each(views)
        return fastest.result()

    found = with_offloading(search, workload, math.prod(plan.mesh_shape), settings, constraints)
    return write_plan(*found, plan.axis_names)
