"""Random feasible plans, for testing that every plan is right."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autoparallel.options import ASYNC_TP
from autoparallel.search.fastest import View
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.recompute import may_run_again, recomputable
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.solver.problem import FORBIDDEN, Problem
from autoparallel.search.solver.search import Search

# Any feasible solution of the scrambled problem will do.
_TOLERANCE = 0.99


def _scrambled(problem: Problem, rng: np.random.Generator) -> Problem:
    """Return the problem with random costs.

    How much neighbours prefer to agree is random too, from not at all to long runs of one layout.
    """
    agreement = rng.choice([0.0, 0.15, 0.4])
    unary = [np.where(costs >= FORBIDDEN, FORBIDDEN, rng.random(costs.shape[1])) for costs in problem.unary]
    pairs = {
        pair: np.where(table >= FORBIDDEN, FORBIDDEN, agreement * (table[:1] > 0))
        for pair, table in problem.pairs.items()
    }
    return replace(problem, unary=unary, pairs=pairs)


def random_of(
    views: Sequence[View], settings: Settings, constraints: Constraints, seed: int
) -> tuple[Planner, PricedPlan]:
    """Return a planner and a random feasible plan. Odd seeds divide the mesh's axis, if the constraints allow."""
    for view in views[1:] if seed % 2 else ():
        with contextlib.suppress(InfeasibleError):
            planner = view.planner(settings, constraints)
            return planner, random_plan(planner, seed)
    planner = views[0].planner(settings, constraints)
    return planner, random_plan(planner, seed)


def random_plan(planner: Planner, seed: int) -> PricedPlan:
    rng = np.random.default_rng(seed)
    search = Search(_scrambled(planner.problem, rng), _TOLERANCE, planner.deadline)
    found = planner.fit(search, planner.everything)
    if found is None:
        return planner.best()
    costs, _ = planner.problem.measure(found.solution.candidates)
    found = replace(found, solution=replace(found.solution, cost=float(costs[found.solution.level]), bound=0.0))
    workload, settings = planner.workload, planner.settings
    optional = list(recomputable(workload)) if settings.recompute == "auto" else []
    if settings.reshard_after_forward:
        optional += [node for node in workload.graph.weights if may_run_again(node)]
    drawn = rng.random(len(optional)) < rng.choice([0.2, 0.6, 0.95])
    recomputed = {*found.placed.recomputed, *(node for node, redo in zip(optional, drawn, strict=True) if redo)}
    placed = planner.place(found.solution.candidates, recomputed, prefetch=bool(rng.random() < 0.7))
    placed = replace(
        placed,
        bucket_nbytes=placed.bucket_nbytes * int(rng.random() < 0.5),
        flattens=bool(rng.random() < 0.6) and settings.can_flatten,
    )
    placed = replace(placed, overlaps_products=seed % 3 != 1 and ASYNC_TP not in settings.without)
    varied = planner.varied(found, placed, rng)
    return varied if planner.fits(varied) else found
