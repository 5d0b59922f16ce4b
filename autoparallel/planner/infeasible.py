"""Say why no plan exists, and what would make one."""

from __future__ import annotations

from autoparallel.cost.memory import local_nbytes
from autoparallel.graph.nodes import Node, Value
from autoparallel.planner.restrictions import pinned
from autoparallel.planner.settings import Constraints, InfeasibleError
from autoparallel.planner.usage import MOST_STORED
from autoparallel.planner.workload import Workload
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.simulate import Simulation
from autoparallel.sharding.layout import layout_of
from autoparallel.sharding.placements import spell
from autoparallel.solve.problem import Problem
from autoparallel.units import format_nbytes


def out_of_time() -> TimeoutError:
    return TimeoutError("No plan that fits was found within the time limit, though there may be one. Raise time_limit.")


def share_out_of_reach(workload: Workload, problem: Problem, constraints: Constraints) -> InfeasibleError:
    low, high = constraints.parameter_share or (None, None)
    total = workload.graph.parameter_nbytes or 1
    least, most = (sum(pick(rows[0, MOST_STORED]) for rows in problem.usage) / total for pick in (min, max))
    limiter = f"The shapes and the pins on {', '.join(constraints.pins)}" if constraints.pins else "The shapes"
    return InfeasibleError(
        f"No plan meets the parameter memory constraint (low={low}, high={high}). {limiter} let a rank hold from "
        f"{least:.4g} to {most:.4g} of the parameter bytes, in steps of whole tensors."
    )


def no_fit(
    workload: Workload, constraints: Constraints, budget: int, leanest: Placed, simulation: Simulation
) -> InfeasibleError:
    kind, nbytes = max(simulation.peak_by_kind.items(), key=lambda item: item[1])
    message = (
        f"No plan fits in {format_nbytes(budget)} per device; the smallest budget that fits is "
        f"{format_nbytes(simulation.peak_memory, round_up=True)} ({simulation.peak_memory} bytes). "
        f"The largest share is {kind} ({format_nbytes(nbytes)})."
    )
    held = []
    for item, codes in pinned(workload, constraints).items():
        if isinstance(item, Value) or item.kind == "parameter":
            value = item.result if isinstance(item, Node) else item
            layout = layout_of(leanest.sub_axes.spread(codes), value.shape, leanest.mesh)
            name = str(item.key) if isinstance(item, Node) else f"the output of {value.node.module}"
            held.append((local_nbytes(value, layout, leanest.mesh), name, codes))
    if held:
        nbytes, name, codes = max(held)
        message += f" The largest pinned item is {name} ({format_nbytes(nbytes)}), pinned to {spell(codes)}. Unpin it,"
    return InfeasibleError(
        f"{message} {'add' if held else 'Add'} devices, or shrink the batch.", simulation.peak_memory
    )
