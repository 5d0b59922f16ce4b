"""Plan one region for a batch of each rank's own, and apply that plan to the other graphs of the region."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autoparallel import driver
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import Codes
from autoparallel.options import AUTO, DEFAULTS, SEARCHED_ON_REQUEST
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.base_program import BaseProgram
from autoparallel.schedule.collectives import Start
from autoparallel.schedule.instructions import Phase
from autoparallel.schedule.placed import Placed
from autoparallel.search.fastest import View
from autoparallel.search.matching import adapted, mismatch, read_plan
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload


def solve(
    workload: Workload,
    mesh: MeshShape,
    axis_names: tuple[str, ...],
    settings: Settings,
    storage: Mapping[str, Codes],
    budget_nbytes: int,
) -> Plan:
    """Return the fastest plan for a region. If none fits, it tries again with `SEARCHED_ON_REQUEST` at "auto".

    `storage` has the placements of the parameters that are already stored.
    """
    settings = replace(settings, roles=())  # `storage` already says all that the roles would
    inputs = {int(node.key or 0): ("R",) * len(mesh) for node in workload.graph.of_kind("input")}
    constraints = Constraints(inputs=inputs, parameters=dict(storage), budget_nbytes=max(budget_nbytes, 1))
    try:
        return driver.solve([View(workload, mesh)], settings, constraints, axis_names)
    except InfeasibleError:
        wider: dict[str, Any] = {
            name: AUTO for name in SEARCHED_ON_REQUEST if getattr(settings, name) == DEFAULTS[name]
        }
        if not wider:
            raise
        return driver.solve([View(workload, mesh)], replace(settings, **wider), constraints, axis_names)


def placed_under(plan: Plan, workload: Workload, settings: Settings) -> Placed:
    """Apply a plan with no solving, so that ranks whose graphs differ are likely to run the same collectives."""
    is_own = not mismatch(plan, workload, plan.mesh_shape, settings)
    return read_plan(plan if is_own else adapted(plan, workload), workload, settings)


def collectives_of(phase: Phase, placed: Placed) -> list[Any]:
    """Return all that the ranks must have in common to run a phase together."""
    weights = placed.graph.weights

    def moved(instr: Any) -> Any:
        value = instr.inputs[0].value
        name = weights[value.node].key if value.node in weights else value.node.name
        return name, value.shape, str(instr.outputs[0].dtype), instr.inputs[0].layout, instr.outputs[0].layout

    transfers = (instr.transfer for instr in phase.instructions if isinstance(instr, Start))
    return [(each.kind, each.axes, [list(map(moved, packet)) for packet in each.packets]) for each in transfers]


def all_collectives(program: BaseProgram) -> list[Any]:
    return [program.placed.execution.iterations, *(collectives_of(phase, program.placed) for phase in program.phases)]
