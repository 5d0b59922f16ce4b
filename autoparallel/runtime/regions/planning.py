"""Plan one region for a batch of each rank's own, and apply that plan to the other graphs of the region."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autoparallel import driver
from autoparallel.ir.sharding.layout import MeshShape, Shape
from autoparallel.ir.sharding.placements import Codes
from autoparallel.options import AUTO, DEFAULTS, SEARCHED_ON_REQUEST
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.base_program import BaseProgram
from autoparallel.runtime.regions.lean import Form, Forms, positions_in
from autoparallel.schedule.collectives import Start
from autoparallel.schedule.instructions import Phase
from autoparallel.schedule.placed import Placed
from autoparallel.search.fastest import View
from autoparallel.search.matching import adapted, mismatch, read_plan
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload

CLEARLY_FASTER = 0.97  # a plan with some drawback is chosen only if it takes under this fraction of the time


class Task(NamedTuple):
    """What a region is planned for: the leanest form of a graph, which leaves out some outputs.

    `given` counts the positions of the call's batch. With `may_widen`, the options in `SEARCHED_ON_REQUEST` are also
    searched where they might save recomputation. Without `offloads_to_fit`, it has to fit the devices by itself.
    """

    forms: Forms
    form: Form
    left_out: tuple[str, ...] = ()
    given: int = 1
    may_widen: bool = False
    offloads_to_fit: bool = True


def solve(
    task: Task,
    mesh: MeshShape,
    axis_names: tuple[str, ...],
    settings: Settings,
    storage: Mapping[str, Codes],
    budget_nbytes: int,
) -> Plan:
    """Return the fastest plan for a region. If none fits, it tries again with `SEARCHED_ON_REQUEST` at "auto".

    Those options work on the padded batch. Offloading to fit comes last. `storage` has the placements of the parameters
    that are already stored.
    """

    def attempt(form: Form, options: Mapping[str, Any], offloads_to_fit: bool) -> Plan:
        inputs = {int(node.key or 0): ("R",) * len(mesh) for node in form.workload.graph.of_kind("input")}
        constraints = Constraints(inputs=inputs, parameters=dict(storage), budget_nbytes=max(budget_nbytes, 1))
        # `storage` already says all that the roles would.
        own = replace(settings, roles=(), offloads_to_fit=offloads_to_fit, **options)
        plan = driver.solve([View(form.workload, mesh)], own, constraints, axis_names)
        details = plan.details | ({"batch_size": task.given * math.prod(mesh)} if form.unpadding else {})
        return replace(plan, left_out=task.left_out, padding=form.padding(task.given), details=details)

    plain, asked = ({name: source[name] for name in SEARCHED_ON_REQUEST} for source in (DEFAULTS, vars(settings)))
    may_be_plain = asked == plain or (task.form.unpadding and all(asked[x] in (plain[x], AUTO) for x in asked))
    best = None
    if may_be_plain:
        with contextlib.suppress(InfeasibleError):
            best = attempt(task.form, plain, False)
    if best and asked == plain and not (task.may_widen and recomputes(best)):
        return best
    padded = task.forms.padded(task.left_out) if task.form.unpadding else task.form
    with contextlib.suppress(*[InfeasibleError] * bool(best)):
        options = {name: AUTO if asked[name] == plain[name] else asked[name] for name in asked}
        wide = attempt(padded, options, task.offloads_to_fit and not best)
        if wide.offload and task.form.unpadding and may_be_plain and not best:
            with contextlib.suppress(InfeasibleError):
                best = attempt(task.form, plain, task.offloads_to_fit)
        share = 1 if best and best.offload else CLEARLY_FASTER
        best = wide if not best or wide.total_time < share * best.total_time else best
    assert best is not None
    return best


def recomputes(plan: Plan) -> bool:
    """Return whether a plan would be clearly faster if it recomputed nothing, or offloads in place of that."""
    if plan.offload:
        return True
    return plan.details.get("seconds", {}).get("recomputation", 0) > (1 - CLEARLY_FASTER) * plan.step_time


def growth_of(plan: Plan, shapes: Iterable[Shape], counts: Sequence[int]) -> float:
    """Return how many times as large a call is as the planned one. `counts` are the lengths of its lists of tokens."""
    growth = max(sum(map(math.prod, shapes)), 1) / max(sum(math.prod(each.shape) for each in plan.inputs.values()), 1)
    if not plan.padding:
        return growth
    if len(counts) != len(plan.padding.counts):
        return growth * max(positions_in(each.shape for each in plan.inputs.values()) / max(plan.padding.counts), 1)
    return max(*map(operator.truediv, counts, plan.padding.counts), 0 if plan.padding.is_free else growth)


def state_nbytes_of(plan: Plan) -> int:
    """Return the part of a plan's peak that does not grow with the batch."""
    return sum(plan.details.get("peak_nbytes", {}).get(kind, 0) for kind in ("parameters", "optimizer"))


def placed_under(plan: Plan, workload: Workload, settings: Settings) -> Placed:
    """Apply a plan with no solving, so that ranks whose graphs differ are likely to run the same collectives."""
    is_own = not mismatch(plan, workload, plan.mesh_shape, settings)
    return read_plan(plan if is_own else adapted(plan, workload), workload, settings)


def collectives_of(phase: Phase, placed: Placed, moves_rows: bool) -> list[Any]:
    """Return all that the ranks must have in common to run a phase together, with or without moving their rows."""
    weights = placed.graph.weights

    def moved(instr: Any) -> Any:
        value = instr.inputs[0].value
        name = weights[value.node].key if value.node in weights else value.node.name
        return name, value.shape, str(instr.outputs[0].dtype), instr.inputs[0].layout, instr.outputs[0].layout

    found: list[Any] = []
    for instr in phase.instructions:
        if isinstance(instr, Start):
            transfer = instr.transfer
            found.append((transfer.kind, transfer.axes, [list(map(moved, packet)) for packet in transfer.packets]))
        elif moves_rows and instr.sends(placed):
            found.append((instr.node.kind, instr.node.module, instr.node.backward))
    return found


def all_collectives(program: BaseProgram, moves_rows: bool) -> list[Any]:
    placed = program.placed
    return [placed.execution.iterations, *(collectives_of(phase, placed, moves_rows) for phase in program.phases)]
