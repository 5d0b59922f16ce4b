"""Eliminate, exactly, every variable that has one candidate or at most two neighbours."""

from __future__ import annotations

import heapq
from collections.abc import Container

import numpy as np

from autoparallel.search.solver.problem import Field

_SCRATCH_SIZE = 1 << 16


def _min_plus(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the minimum over k of `left[k, i] + right[k, j]`, computed in pieces that stay in the cache."""
    step = max(1, _SCRATCH_SIZE // (left.shape[1] * right.shape[1]))
    best = (left[:step, :, None] + right[:step, None, :]).min(0)
    for start in range(step, len(left), step):
        piece = left[start : start + step, :, None] + right[start : start + step, None, :]
        np.minimum(best, piece.min(0), out=best)
    return best


class Elimination:
    """A field with its easy variables eliminated.

    `core` has the same minimum as `field`, and `expand` completes an assignment of `core` to one of `field`.
    """

    def __init__(self, field: Field, keep: Container[int] = ()) -> None:
        unary, constant = dict(field.unary), field.constant
        # Each table is indexed by the outer variable's candidate first.
        edges: dict[int, dict[int, np.ndarray]] = {variable: {} for variable in unary}
        for (u, v), table in field.pairs.items():
            edges[u][v], edges[v][u] = table, table.T
        self.removed: list[tuple[int, np.ndarray, dict[int, np.ndarray]]] = []

        def degree(variable: int) -> int:
            return 0 if len(unary[variable]) == 1 else len(edges[variable])

        waiting = sorted((degree(variable), variable) for variable in unary)
        while waiting:
            _, variable = heapq.heappop(waiting)
            if variable not in unary or variable in keep or degree(variable) > 2:
                continue
            costs, tables = unary.pop(variable), edges.pop(variable)
            self.removed.append((variable, costs, tables))
            for other in tables:
                del edges[other][variable]
            if len(costs) == 1 or not tables:
                constant += costs.min()
                unary |= {other: unary[other] + table[0] for other, table in tables.items()}
            elif len(tables) == 1:
                ((other, table),) = tables.items()
                unary[other] = unary[other] + (table + costs[:, None]).min(0)
            else:
                (u, left), (v, right) = tables.items()
                joined = _min_plus(left + costs[:, None], np.ascontiguousarray(right)) + edges[u].get(v, 0.0)
                edges[u][v], edges[v][u] = joined, joined.T
            for other in tables:
                heapq.heappush(waiting, (degree(other), other))
        pairs = {(u, v): table for u, tables in edges.items() for v, table in tables.items() if u < v}
        self.core = Field(unary, pairs, float(constant))

    def expand(self, candidates: dict[int, int]) -> dict[int, int]:
        candidates = dict(candidates)
        for variable, costs, tables in reversed(self.removed):
            candidates[variable] = int(
                np.argmin(costs + sum(table[:, candidates[other]] for other, table in tables.items()))
            )
        return candidates
