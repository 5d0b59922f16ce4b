"""Find the cheapest assignment and recomputation level within the limits, with a proof of how close it is."""

from __future__ import annotations

import math
import time
from collections import defaultdict

import numpy as np

from autoparallel.search.solver.ilp import best_prices
from autoparallel.search.solver.messages import Beliefs
from autoparallel.search.solver.minimise import minimise, minimise_within
from autoparallel.search.solver.problem import FORBIDDEN, Problem, Solution, at_level

# Prices are relative: a price of 1 values a row's whole limit at the cost of the cheapest solution.
_LOW_PRICE, _MAX_PRICE = 0.1, 200.0
_WIDE_GAP = 0.03
_MAX_EVALUATIONS = 60
_MAX_ILPS = 3
_FINER = 4  # each priced field is solved to this fraction of the tolerance
_SMALL_ILP_PAIRS = 20_000
_ROW_ILP_PAIRS = 3_000  # rows make the relaxation fractional, and the ILP far harder
_LARGE_ILP_PAIRS = 200_000


class Search:
    """A search that prices the rows (Lagrangian relaxation), and uses the ILP for the levels that this leaves open.

    At any prices the minimum is concave between two tiers, so solving at the tiers bounds every level between them.
    What was learnt does not depend on the limits, so solving again with other limits is cheap.
    """

    def __init__(self, problem: Problem, tolerance: float, deadline: float) -> None:
        self.problem, self.tolerance, self.deadline = problem, tolerance, deadline
        self.levels, self.ran_ilp = np.array(problem.levels), False
        self.beliefs: Beliefs = {}
        self.found: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self.minima: dict[tuple[float, ...], dict[float, float]] = defaultdict(dict)
        least = np.sum([rows.min(2) for rows in problem.usage], axis=0)
        self.least_usage = np.array([at_level(least, level) for level in self.levels])
        self.free = np.zeros(least.shape[1])
        cheapest = self._evaluate(float(self.levels[0]), self.free)
        self.unconstrained_cost = float(self.found[cheapest][0][0])
        self.scale = max(self.unconstrained_cost, 1e-9)
        if self.unconstrained_cost > (1 + _WIDE_GAP) * self.minima[tuple(self.free)][float(self.levels[0])] > 0:
            self._break_ties(self.found[cheapest][1][0, 0])

    def _break_ties(self, usage: float) -> None:
        """Solve again at a low price for the first row, of which the cheapest solution so far has this `usage`.

        Where several layouts are equally cheap, decoding may mix them into one that is dear. A price tells them apart.
        """
        prices = self.free.copy()
        prices[0] = _LOW_PRICE * self.scale / max(usage, 1.0)
        other = self._evaluate(float(self.levels[0]), prices)
        self.unconstrained_cost = min(self.unconstrained_cost, float(self.found[other][0][0]))

    def _evaluate(self, level: float, prices: np.ndarray) -> tuple[int, ...]:
        # Exactness is worth an ILP of any size; otherwise the bound that messages give will do.
        max_pairs = _SMALL_ILP_PAIRS if self.tolerance else math.inf
        field, tolerance = self.problem.field(level, prices), self.tolerance / _FINER
        candidates, bound, by_ilp = minimise(field, tolerance, self.deadline, max_pairs, self.beliefs)
        assert candidates is not None
        self.ran_ilp |= by_ilp
        self.minima[tuple(prices)][level] = bound
        return self._record(candidates)

    def _record(self, by_variable: dict[int, int]) -> tuple[int, ...]:
        candidates = tuple(by_variable[variable] for variable in range(len(by_variable)))
        if candidates not in self.found:
            self.found[candidates] = self.problem.measure(candidates)
        return candidates

    def _bounds(self, limits: np.ndarray) -> np.ndarray:
        bounds = np.zeros(len(self.levels))
        for prices, minima in self.minima.items():
            charge = np.array(prices) @ np.where(np.isfinite(limits), limits, 0)
            if any(price and not math.isfinite(limit) for price, limit in zip(prices, limits, strict=True)):
                continue
            known = sorted(minima)
            for low, high in zip(known, [*known[1:], known[-1]], strict=True):
                high = high if high <= math.floor(low) + 1 else low
                between = (self.levels >= low) & (self.levels <= high)
                line = np.interp(self.levels[between], [low, high], [minima[low], minima[high]])
                bounds[between] = np.maximum(bounds[between], line - charge)
                if not any(prices):
                    bounds[self.levels >= low] = np.maximum(bounds[self.levels >= low], minima[low])
        bounds[(self.least_usage > limits).any(1)] = math.inf
        return bounds

    def _incumbent(self, limits: np.ndarray) -> tuple[float, tuple[int, ...], int]:
        best: tuple[float, tuple[int, ...], int] = (math.inf, (), 0)
        for candidates, (costs, usage) in self.found.items():
            costs = np.where(_within(costs, usage, limits), costs, math.inf)
            if costs.min() < best[0]:
                best = (float(costs.min()), candidates, int(costs.argmin()))
        return best

    def _promising_prices(self, levels: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the prices at which the known solutions promise the highest bound over `levels`, and that bound."""
        tiers = np.floor(self.levels[levels])
        ends = sorted({int(pick(levels[tiers == tier])) for tier in set(tiers) for pick in (min, max)})
        rows = np.flatnonzero(np.isfinite(limits))
        sizes = np.maximum(np.abs(limits[rows]), 1.0)
        costs = np.concatenate([cost[ends] for cost, _ in self.found.values()]) / self.scale
        excess = np.concatenate([(usage[ends][:, rows] - limits[rows]) / sizes for _, usage in self.found.values()])
        relative, promised = best_prices(costs, excess, _MAX_PRICE) if len(rows) else (np.zeros(0), costs.min())
        prices = self.free.copy()
        prices[rows] = np.round(relative, 7) * self.scale / sizes
        return prices, promised * self.scale

    def _raise_bound(self, weakest: int, rivals: np.ndarray, bound: float, limits: np.ndarray) -> bool:
        level = float(self.levels[weakest])
        for group in (rivals, np.array([weakest])):
            prices, promised = self._promising_prices(group, limits)
            if promised <= bound + max(self.tolerance / 4, 1e-7) * abs(promised):
                continue
            known = self.minima.get(tuple(prices), {})
            tiers = sorted({float(math.floor(level)), float(math.ceil(level))} - set(known))
            unsolved = tiers or sorted({level} - set(known))
            for tier in unsolved:
                self._evaluate(tier, prices)
            if unsolved:
                return True
        return False

    def _close(self, weakest: int, ceiling: float, limits: np.ndarray) -> float:
        level, rows = float(self.levels[weakest]), np.isfinite(limits)
        prices, _ = self._promising_prices(np.array([weakest]), limits)
        usage = {u: at_level(amounts, level)[rows] for u, amounts in enumerate(self.problem.usage)}
        # Prices lead to a feasible assignment under upper limits. Between an upper and a lower one, only the ILP does.
        max_pairs = _LARGE_ILP_PAIRS if math.isinf(ceiling) and (limits < 0).any() else _ROW_ILP_PAIRS
        field = self.problem.field(level, self.free)
        settings = (self.tolerance / 2, self.deadline, max_pairs if self.tolerance else math.inf)
        outcome = minimise_within(field, usage, limits[rows], prices[rows], ceiling, *settings)
        self.ran_ilp |= outcome.by_ilp
        if outcome.candidates is not None:
            self._record(outcome.candidates)
        return outcome.bound

    def solve(self, limits: np.ndarray) -> Solution | None:
        """Return the best solution within `limits`, or None if none exists or none was found in time."""
        closed: dict[int, float] = {}
        evaluations = 0
        while True:
            bounds = self._bounds(limits)
            for level, bound in closed.items():
                bounds[level] = max(bounds[level], bound)
            cost, candidates, level = self._incumbent(limits)
            if candidates:
                goal = cost * (1 - self.tolerance - 1e-7)
            elif closed:  # not even the ILP has found anything
                break
            else:  # a bound near the highest price means that even the leanest assignment is over the limits
                goal = _MAX_PRICE * self.scale
            rivals = np.array([at for at in np.flatnonzero(bounds < goal) if at not in closed], dtype=int)
            late = time.monotonic() > self.deadline
            tired = self.tolerance and len(closed) >= _MAX_ILPS
            if not len(rivals) or tired or (late and (candidates or evaluations > 2)):
                break
            weakest = int(rivals[bounds[rivals].argmin()])
            evaluations += 1
            if evaluations > _MAX_EVALUATIONS or not self._raise_bound(weakest, rivals, bounds[weakest], limits):
                closed[weakest] = self._close(weakest, cost, limits)
        if not candidates:
            return None
        return Solution(candidates, level, cost, self.found[candidates][1][level], min(float(bounds.min()), cost))

    def lean(self, weights: np.ndarray, limits: np.ndarray) -> list[Solution]:
        """Return solutions within `limits` at the level that uses least, with usage priced from zero to the highest.

        `weights` says how much each row of usage counts.
        """
        level = int((self.least_usage @ weights).argmin())
        size = max(float(self.least_usage[level] @ weights), 1.0)
        prices = [weights * price * self.scale / size for price in (0.0, 0.3, _MAX_PRICE)]
        assignments = [self._evaluate(float(self.levels[level]), each) for each in prices]
        bound = float(self._bounds(limits).min())
        return [
            Solution(candidates, level, float(costs[level]), usage[level], min(bound, float(costs[level])))
            for candidates in dict.fromkeys([*assignments, self._incumbent(limits)[1]])
            if candidates
            for costs, usage in [self.found[candidates]]
            if _within(costs, usage, limits)[level]
        ]


def _within(costs: np.ndarray, usage: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return (usage <= limits + 1e-9 * np.abs(limits)).all(1) & (costs < FORBIDDEN)
