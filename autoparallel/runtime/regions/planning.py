"""Plan one region for a batch of each rank's own, and apply that plan to the other graphs of the region."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autoparallel.planner.fastest import View, fastest_over_time
from autoparallel.planner.matching import adapted, mismatch, read_plan
from autoparallel.planner.settings import AUTO, Constraints, InfeasibleError, Settings
from autoparallel.planner.workload import Workload
from autoparallel.record.writing import write_plan
from autoparallel.report.plan import Plan
from autoparallel.runtime.ends import Ends
from autoparallel.runtime.looping import LoopProgram
from autoparallel.runtime.program import Program
from autoparallel.schedule.phases import START, Phase
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.layout import MeshShape
from autoparallel.sharding.placements import Codes
from compat.patching import without_collecting


@without_collecting()
def solve(
    workload: Workload,
    mesh: MeshShape,
    axis_names: tuple[str, ...],
    settings: Settings,
    storage: Mapping[str, Codes],
    budget_nbytes: int,
) -> Plan:
    """`storage` has the placements of the parameters that have some already. Microbatches are the last resort."""
    settings = replace(settings, roles=())  # `storage` says all that they would
    inputs = {int(node.key or 0): ("R",) * len(mesh) for node in workload.graph.of_kind("input")}
    constraints = Constraints(inputs=inputs, parameters=dict(storage), budget_nbytes=max(budget_nbytes, 1))
    try:
        found = fastest_over_time([View(workload, mesh)], settings, constraints)
    except InfeasibleError:
        if settings.microbatches != 1:
            raise
        found = fastest_over_time([View(workload, mesh)], replace(settings, microbatches=AUTO), constraints)
    return write_plan(*found, axis_names)


def placed_under(plan: Plan, workload: Workload, settings: Settings) -> Placed:
    """Apply a plan with no solving, so that ranks whose graphs differ are likely to run the same collectives."""
    is_own = not mismatch(plan, workload, plan.mesh_shape, settings)
    return read_plan(plan if is_own else adapted(plan, workload), workload, settings)


def collectives_of(phase: Phase, placed: Placed) -> list[Any]:
    """Return all that the ranks must have in common to run a phase together."""
    weights = placed.graph.weights

    def moved(step: Any) -> Any:
        value = step.inputs[0].value
        name = weights[value.node].key if value.node in weights else value.node.name
        return name, value.shape, str(step.outputs[0].dtype), step.inputs[0].layout, step.outputs[0].layout

    transfers = (step.transfer for step in phase.steps if step.kind == START and step.transfer)
    return [(each.kind, each.axes, [list(map(moved, packet)) for packet in each.packets]) for each in transfers]


def saved_nbytes(program: Ends) -> int:
    """Return what a forward holds until its backward. With microbatches, backward has already run."""
    saved = program.schedule.saved if isinstance(program, Program) else ()
    return sum(root.nbytes for root in {buffer.root for buffer in saved} if root.value.node.kind != "parameter")


def all_collectives(program: Ends) -> list[Any]:
    if isinstance(program, Program):
        return [collectives_of(phase, program.placed) for phase in program.phases]
    assert isinstance(program, LoopProgram)
    schedule = program.conductor.schedule
    phases = [*schedule.prologues, *schedule.largest.body.phases.values(), *schedule.epilogues]
    return [len(schedule.timing.parts.ranges), *(collectives_of(phase, program.placed) for phase in phases)]
