"""The data types of the solver's problem and of its solution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# The cost of what must not be chosen. It is finite, so that costs can be subtracted.
FORBIDDEN = 1e5


@dataclass
class Field:
    """A cost to minimise by choosing one candidate per variable.

    It is a sum of terms in one or two variables. In each key of `pairs`, the lower variable comes first.
    """

    unary: dict[int, np.ndarray]
    pairs: dict[tuple[int, int], np.ndarray]
    constant: float = 0.0

    def value(self, candidates: Mapping[int, int]) -> float:
        singles = sum(costs[candidates[variable]] for variable, costs in self.unary.items())
        return float(self.constant + singles + sum(t[candidates[u], candidates[v]] for (u, v), t in self.pairs.items()))

    def restricted(self, kept: Mapping[int, np.ndarray]) -> Field:
        """Return the field with only the candidates whose indices are `kept`."""
        unary = {variable: costs[kept[variable]] for variable, costs in self.unary.items()}
        pairs = {(u, v): table[kept[u]][:, kept[v]] for (u, v), table in self.pairs.items()}
        return Field(unary, pairs, self.constant)

    @property
    def pair_count(self) -> int:
        return sum(table.size for table in self.pairs.values())


@dataclass(frozen=True)
class Problem:
    """A field at each recomputation tier, and rows of usage that must stay within limits.

    A solution also picks one of `levels`. Level 2.25 stands for a quarter of the way from tier 2 to tier 3, where costs
    and usage are interpolated. Time never falls from one tier to the next.
    """

    unary: Sequence[np.ndarray]  # per variable: (tiers, candidates)
    pairs: Mapping[tuple[int, int], np.ndarray]  # (tiers, candidates, candidates)
    usage: Sequence[np.ndarray]  # per variable: (tiers, rows, candidates)
    levels: Sequence[float] = (0.0,)

    def field(self, level: float, prices: np.ndarray) -> Field:
        """Return the field at a recomputation level, with each row's usage charged at its price."""
        unary = {
            variable: at_level(costs, level) + prices @ at_level(self.usage[variable], level)
            for variable, costs in enumerate(self.unary)
        }
        return Field(unary, {pair: at_level(table, level) for pair, table in self.pairs.items()})

    def measure(self, candidates: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return an assignment's cost, of shape (levels,), and its usage, of shape (levels, rows)."""
        cost = np.sum([costs[:, candidate] for costs, candidate in zip(self.unary, candidates, strict=True)], axis=0)
        cost = cost + sum(table[:, candidates[u], candidates[v]] for (u, v), table in self.pairs.items())
        usage = np.sum([rows[:, :, candidate] for rows, candidate in zip(self.usage, candidates, strict=True)], axis=0)
        return np.array([at_level(cost, r) for r in self.levels]), np.array([at_level(usage, r) for r in self.levels])

    def at(self, level: float) -> Problem:
        """Return the problem with `level` as its only recomputation level."""
        pairs = {pair: at_level(table, level)[None] for pair, table in self.pairs.items()}
        unary, usage = ([at_level(array, level)[None] for array in arrays] for arrays in (self.unary, self.usage))
        return Problem(unary, pairs, usage)

    def restricted(self, kept: Sequence[np.ndarray]) -> Problem:
        return Problem(
            [costs[:, candidates] for costs, candidates in zip(self.unary, kept, strict=True)],
            {(u, v): table[:, kept[u]][:, :, kept[v]] for (u, v), table in self.pairs.items()},
            [rows[:, :, candidates] for rows, candidates in zip(self.usage, kept, strict=True)],
            self.levels,
        )


def at_level(by_tier: np.ndarray, level: float) -> np.ndarray:
    tier, fraction = int(level), level % 1
    return by_tier[tier] + fraction * (by_tier[tier + 1] - by_tier[tier]) if fraction else by_tier[tier]


@dataclass(frozen=True)
class Solution:
    candidates: tuple[int, ...]
    level: int  # an index into the problem's levels
    cost: float
    usage: np.ndarray
    bound: float  # no solution within the limits costs less

    @property
    def gap(self) -> float:
        return max(0.0, 1 - self.bound / self.cost) if self.cost > 0 else 0.0
