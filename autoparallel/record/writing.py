"""Write a candidate down as a Plan."""

from __future__ import annotations

from collections.abc import Sequence

from autoparallel.planner.matching import boundary, delivered, shape_and_dtype, stored_layouts
from autoparallel.planner.planner import Candidate, Planner
from autoparallel.planner.settings import Constraints, Settings
from autoparallel.planner.workload import Workload
from autoparallel.plans.data import TensorPlan
from autoparallel.record.facts import write_details
from autoparallel.report.plan import Plan
from autoparallel.rules.choices import choice_text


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
        mesh_shape=placed.mesh,
        axis_names=tuple(axis_names),
        cluster=planner.settings.cluster.name,
        step_time=float(candidate.simulation.step_time),
        peak_memory=candidate.simulation.peak_memory,
        memory_budget=planner.budget,
        gap=candidate.solution.gap,
        parameters={name: by_name[name] for name, _ in workload.model.named_parameters()},
        inputs=tensors("input"),
        outputs=tensors("output"),
        graph_digest=graph.digest(),
        choices=tuple(choice_text(placed.menus[node].choices[placed.choices[node]]) for node in graph.nodes),
        recomputed=tuple(sorted(graph.position[node] for node in placed.recomputed)),
        prefetch=placed.prefetch,
        bucket_nbytes=placed.bucket_nbytes,
        details=dict(write_details(planner, candidate, axis_names)),
        delivered=delivered(workload, placed.mesh, planner.constraints),
    )


def solve_again(plan: Plan, workload: Workload, settings: Settings, constraints: Constraints | None = None) -> Plan:
    """The best plan for another graph of the same model, by default with the same stored layouts."""
    planner = Planner(workload, plan.mesh_shape, settings, constraints or stored_layouts(plan, workload))
    return write_plan(planner, planner.best(), plan.axis_names)
