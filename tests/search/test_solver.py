"""Every reduction is checked against brute force, and against the ILP with no reductions."""

import itertools
import math

import numpy as np
import pytest

from autoparallel.search.solver.eliminate import Elimination
from autoparallel.search.solver.ilp import solve_ilp
from autoparallel.search.solver.messages import Messages
from autoparallel.search.solver.minimise import minimise
from autoparallel.search.solver.problem import FORBIDDEN, Problem, at_level
from autoparallel.search.solver.search import Search

NO_PRICES = np.zeros(2)


def random_problem(seed, variables=7, density=0.6):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, variables)

    def rising(*shape):
        return (rng.random((3, *shape)) * np.reshape([1, 0.2, 0.2], (3, *[1] * len(shape)))).cumsum(0)

    pairs = {
        (u, v): rising(sizes[u], sizes[v])
        for u, v in itertools.combinations(range(variables), 2)
        if rng.random() < density
    }
    for table in list(pairs.values())[:2]:
        table[:, 1:, 1:2] = FORBIDDEN
    usage = [rng.random((1, 2, size)) * np.reshape([1, 0.7, 0.5], (3, 1, 1)) for size in sizes]
    return Problem([rising(size) for size in sizes], pairs, usage, (0.0, 0.3, 0.5, 1.0, 1.6, 2.0))


def assignments(field):
    variables = sorted(field.unary)
    for candidates in itertools.product(*(range(len(field.unary[variable])) for variable in variables)):
        yield dict(zip(variables, candidates, strict=True))


def least(field):
    return min(map(field.value, assignments(field)))


@pytest.mark.parametrize("seed", range(10))
def test_elimination_keeps_the_minimum_and_restores_a_labelling(seed):
    field = random_problem(seed, density=0.4).field(0, NO_PRICES)
    elimination = Elimination(field)
    best = min(assignments(elimination.core), key=elimination.core.value)
    assert all(sum(u in pair for pair in elimination.core.pairs) > 2 for u in elimination.core.unary)
    assert elimination.core.value(best) == pytest.approx(least(field))
    assert field.value(elimination.expand(best)) == pytest.approx(least(field))


@pytest.mark.parametrize("seed", range(10))
def test_messages_bound_every_labelling_by_its_reduced_costs(seed):
    field = random_problem(seed, density=0.9).field(0, NO_PRICES)
    messages = Messages(field)
    for sweep in range(3):
        messages.sweep(forward=sweep % 2 == 0)
    bound, reduced = messages.bound(), messages.reduced_costs()
    assert bound > sum(costs.min() for costs in (*field.unary.values(), *field.pairs.values()))
    for candidates in assignments(field):
        assert (
            field.value(candidates) >= bound + max(reduced[u][candidate] for u, candidate in candidates.items()) - 1e-7
        )


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 12)])
def test_reduced_and_unreduced_solves_find_the_true_minimum(seed):
    field = random_problem(seed, density=0.9).field(0, NO_PRICES)
    candidates, bound, _ = minimise(field, 0.0, math.inf, math.inf)
    assert (field.value(candidates), bound) == pytest.approx((least(field),) * 2)
    plain = solve_ilp(field, 60)
    assert (field.value(plain.candidates), plain.bound) == pytest.approx((least(field),) * 2)


def least_within(problem, limits):
    costs = [math.inf]
    for candidates in assignments(problem.field(0, NO_PRICES)):
        cost, usage = problem.measure(list(candidates.values()))
        costs += list(cost[(usage <= limits).all(1) & (cost < FORBIDDEN)])
    return min(costs)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 10)])
def test_search_finds_the_cheapest_labelling_and_rung_within_limits(seed):
    problem = random_problem(seed)
    search = Search(problem, 0.0, math.inf)
    typical = sum(rows[0].mean(1) for rows in problem.usage)
    for share in (2.0, 0.8, 0.6, 0.45, 0.1):
        expected, solution = least_within(problem, typical * share), search.solve(typical * share)
        assert (solution.cost if solution else math.inf) == pytest.approx(expected)
        assert solution is None or solution.gap < 1e-5


def test_the_unreduced_ilp_enforces_rows():
    problem = random_problem(3)
    limits = sum(rows[0].mean(1) for rows in problem.usage) * 0.6
    optima = []
    for level in problem.levels:
        field, usage = problem.field(level, NO_PRICES), {u: at_level(r, level) for u, r in enumerate(problem.usage)}
        candidates = solve_ilp(field, 60, usage, limits).candidates
        optima.append(field.value(candidates) if candidates else math.inf)
    assert min(optima) == pytest.approx(least_within(problem, limits))


def test_out_of_time_the_best_so_far_comes_with_a_true_gap():
    problem = random_problem(1, variables=30, density=0.5)
    late = Search(problem, 0.0, -math.inf).solve(np.full(2, np.inf))
    exact = Search(problem, 0.0, math.inf).solve(np.full(2, np.inf))
    assert late.gap > 1e-4
    assert late.bound <= exact.cost <= late.cost + 1e-9
