"""Min-sum message passing, which gives a lower bound, a good assignment, and each candidate's reduced cost."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from autoparallel.search.solver.problem import Field

# By variable: its own costs, and then what it has taken out of its table with each neighbour.
Beliefs = dict[int, np.ndarray]


class _Link(NamedTuple):
    """One end of a pair. `taken` and `given` are rows of this end's and the other end's beliefs."""

    other: int
    table: np.ndarray  # indexed by this end's candidate first
    taken: np.ndarray
    given: np.ndarray


class Messages:
    """Message passing, which raises the sum of the terms' minima by moving cost without changing any total.

    The schedule is that of sequential tree-reweighted message passing. It goes on from `beliefs`, and updates them, so
    a field with the same variables and pairs starts where the last one stopped.
    """

    def __init__(self, field: Field, beliefs: Beliefs | None = None) -> None:
        self.field, self.order = field, sorted(field.unary)
        self.beliefs = {} if beliefs is None else beliefs
        degrees = Counter(variable for pair in field.pairs for variable in pair)
        rows = {}
        for u, costs in field.unary.items():
            self.beliefs.setdefault(u, np.zeros((1 + degrees[u], len(costs))))[0] = costs
            rows[u] = iter(self.beliefs[u][1:])
        self.links: dict[int, list[_Link]] = {variable: [] for variable in self.order}
        for (u, v), table in field.pairs.items():
            ours, theirs = next(rows[u]), next(rows[v])
            self.links[u].append(_Link(v, np.ascontiguousarray(table), ours, theirs))
            self.links[v].append(_Link(u, np.ascontiguousarray(table.T), theirs, ours))
        self._passes = {forward: self._pass(forward) for forward in (True, False)}

    def _pass(self, forward: bool) -> list[tuple[np.ndarray, float, list[_Link]]]:
        found = []
        for u in self.order if forward else reversed(self.order):
            if ahead := [link for link in self.links[u] if (link.other > u) == forward]:
                found.append((self.beliefs[u], 1 / max(len(ahead), len(self.links[u]) - len(ahead)), ahead))
        return found

    def sweep(self, forward: bool) -> None:
        total, least = np.add.reduce, np.minimum.reduce
        for rows, share, ahead in self._passes[forward]:
            portion = total(rows)
            portion -= least(portion)
            portion *= share
            for _, table, taken, given in ahead:
                taken -= portion
                least(table - taken[:, None], out=given)

    def bound(self) -> float:
        """Return a lower bound on the field's minimum. It is valid after a sweep, which zeroes each table's minimum."""
        return float(self.field.constant + sum(self.beliefs[variable].sum(0).min() for variable in self.order))

    def decode(self, forward: bool) -> dict[int, int]:
        """Return an assignment: choose for each variable in turn, then improve each until none changes."""
        candidates: dict[int, int] = {}

        def costs_of(u: int) -> np.ndarray:
            costs = self.field.unary[u].copy()
            for other, table, taken, _ in self.links[u]:
                costs += table[:, candidates[other]] if other in candidates else taken
            return costs

        for u in self.order if forward else reversed(self.order):
            candidates[u] = int(costs_of(u).argmin())
        waiting = dict.fromkeys(self.order)
        while waiting:
            u, _ = waiting.popitem()
            costs = costs_of(u)
            best, present = int(costs.argmin()), costs[candidates[u]]
            if costs[best] < present - 1e-12 * abs(present):
                candidates[u] = best
                waiting |= dict.fromkeys(link.other for link in self.links[u])
        return candidates

    def reduced_costs(self) -> dict[int, np.ndarray]:
        """Return, for each candidate, how far above `bound` any assignment that uses it must be."""
        reduced = {}
        for u in self.order:
            belief = self.beliefs[u].sum(0)
            slack = ((table - given).min(1) - taken for _, table, taken, given in self.links[u])
            reduced[u] = belief - belief.min() + sum(slack)
        return reduced
