"""The integer program, in PuLP and HiGHS."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pulp

from autoparallel.search.solver.problem import FORBIDDEN, Field

# HiGHS works to absolute tolerances, so the objective is scaled to about this size.
_OBJECTIVE_SCALE = 1e4


class Outcome(NamedTuple):
    candidates: dict[int, int] | None  # None if nothing feasible was found
    bound: float
    by_ilp: bool = False  # whether HiGHS ran


def _dot(variables: Sequence[Any], weights: Sequence[float] | np.ndarray) -> Any:
    return pulp.lpSum(float(weight) * variable for variable, weight in zip(variables, weights, strict=True) if weight)


def solve_ilp(
    field: Field,
    seconds: float,
    usage: Mapping[int, np.ndarray] | None = None,
    limits: np.ndarray | None = None,
    tolerance: float = 0.0,
) -> Outcome:
    """Minimise `field` with an integer program, keeping the summed `usage` within `limits`.

    `usage` has an array of shape (rows, candidates) for each variable.
    """
    if not field.unary:
        return Outcome({}, field.constant)
    floor = field.constant + sum(costs.min() for costs in (*field.unary.values(), *field.pairs.values()))
    scale = _OBJECTIVE_SCALE / max(abs(floor), 1e-6)
    model = pulp.LpProblem("placement", pulp.LpMinimize)
    chosen, objective = {}, []
    for u, costs in field.unary.items():
        allowed = costs - costs.min() < FORBIDDEN / 2
        chosen[u] = [model.add_variable(f"x{u}_{a}", 0, int(allowed[a]), cat="Integer") for a in range(len(costs))]
        model += pulp.lpSum(chosen[u]) == 1
        objective.append(_dot(chosen[u], (costs - costs.min()) * allowed * scale))
    for (u, v), table in field.pairs.items():
        extra = table - table.min()
        rows: list[list[Any]] = [[] for _ in chosen[u]]
        columns: list[list[Any]] = [[] for _ in chosen[v]]
        cells = np.argwhere(extra < FORBIDDEN / 2).tolist()
        both = [model.add_variable(f"y{u}_{v}_{a}_{b}", 0) for a, b in cells]
        for (a, b), variable in zip(cells, both, strict=True):
            rows[a].append(variable)
            columns[b].append(variable)
        objective.append(_dot(both, extra[extra < FORBIDDEN / 2] * scale))
        for single, joint in zip(chosen[u] + chosen[v], rows + columns, strict=True):
            model += pulp.lpSum(joint) - single == 0
    for row, limit in enumerate([] if limits is None else limits):
        size = max(abs(float(limit)), 1e-9) / _OBJECTIVE_SCALE
        terms = [_dot(chosen[u], amounts[row] / size) for u, amounts in (usage or {}).items() if amounts[row].any()]
        if terms and math.isfinite(limit):
            model += pulp.lpSum(terms) <= float(limit) / size
    model += pulp.lpSum(objective) + 0 * next(iter(chosen.values()))[0]
    gap = max(tolerance, 1e-7) * _OBJECTIVE_SCALE
    model.solve(pulp.HiGHS(msg=False, timeLimit=max(seconds, 0.01), gapRel=0.0, gapAbs=gap, threads=1))
    return _read(model.solverModel, chosen, floor, scale)


def _read(highs: Any, chosen: Mapping[int, Sequence[Any]], floor: float, scale: float) -> Outcome:
    """Read the outcome from HiGHS itself, since PuLP calls a run that hit its time limit optimal."""
    info = highs.getInfo()
    if "infeasible" in highs.modelStatusToString(highs.getModelStatus()).lower():
        return Outcome(None, math.inf, True)
    bound = floor + max(0.0, info.mip_dual_bound) / scale
    if highs.solutionStatusToString(info.primal_solution_status) != "Feasible":
        return Outcome(None, bound, True)
    return Outcome(
        {u: int(np.argmax([x.varValue or 0 for x in candidates])) for u, candidates in chosen.items()}, bound, True
    )


def best_prices(costs: np.ndarray, excess: np.ndarray, ceiling: float) -> tuple[np.ndarray, float]:
    """Return the prices in [0, ceiling] that maximise the least `costs[i] + prices @ excess[i]`, and that value."""
    model = pulp.LpProblem("prices", pulp.LpMaximize)
    prices = [model.add_variable(f"p{row}", 0, ceiling) for row in range(excess.shape[1])]
    least = model.add_variable("least")
    model += least - 1e-7 * pulp.lpSum(prices)
    for cost, rows in zip(costs, excess, strict=True):
        model += least - _dot(prices, rows) <= float(cost)
    model.solve(pulp.HiGHS(msg=False, threads=1))
    found = np.array([price.varValue or 0.0 for price in prices])
    return found, float((costs + excess @ found).min())
