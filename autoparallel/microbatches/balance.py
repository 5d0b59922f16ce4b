"""Divide a row of costs into the chunks of a pipeline, so that no stage holds the others up."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autoparallel.limits import MAX_MICROBATCHES
from autoparallel.microbatches.loop import Order
from autoparallel.microbatches.timetable import duration

_WORTH_MOVING = 0.01  # a cut must gain this share of a stage's cost: cutting inside a block costs compile time
_EARLY_WEIGHT = 1 + 1e-6  # breaks ties towards light first chunks, whose activations wait longest
_CHUNK_WEIGHT = 0.1  # an uneven chunk delays a few turns, and an uneven stage every microbatch
_EXCESS_WEIGHT = 4.0  # all stages wait for one that has too much, and none for one that has too little
_REACH, _MOST_PASSES = 16, 4  # a pass moves a cut by at most this many units


def balanced(
    costs: Sequence[float],
    stages: int,
    order: Order,
    count: int = MAX_MICROBATCHES,
    usual: Sequence[int] | None = None,
    tolls: Sequence[float] | None = None,
) -> list[int]:
    """Return how many units lie before each cut, for units with these `costs`.

    The chunks are made even among the `usual` cuts, and then the stages, if that shortens `count` microbatches. A
    cut before a unit adds that unit's toll to the chunks on both sides.
    """
    sums = np.cumsum([0.0, *costs])
    allowed = sorted({0, *(range(len(costs)) if usual is None else usual), len(costs)})
    even = np.array(allowed)[_even(sums[allowed], stages * order.rounds)]
    if not sums[-1]:
        return list(map(int, even[1:-1]))
    paid = np.zeros(len(sums)) if tolls is None else np.array([0.0, *tolls[1:], 0.0])
    leveller = _Leveller(sums, paid, allowed, stages, order)
    levelled = leveller.levelled(even)
    if (levelled != even).any():
        before, after = (duration(leveller.chunks(each).tolist(), stages, order, count) for each in (even, levelled))
        even = levelled if after < (1 - _WORTH_MOVING) * before else even
    return list(map(int, even[1:-1]))


def _even(sums: np.ndarray, count: int) -> list[int]:
    """Return the edges of `count` chunks whose squared costs have the least sum, as indices into the running `sums`."""
    squares = np.where(np.tri(len(sums), dtype=bool), (sums[:, None] - sums) ** 2, np.inf)  # by end, then start
    best, starts = squares[:, 0], []
    for _ in range(count - 1):
        options = squares + best * _EARLY_WEIGHT
        starts.append(options.argmin(1))
        best = options.min(1)
    edges = [len(sums) - 1]
    for start in reversed(starts):
        edges.append(int(start[edges[-1]]))
    return [0, *reversed(edges)]


class _Leveller:
    """Evens out the stages. It moves one chunk of each at a time, so that work can pass along the whole pipeline.

    Costs are shares of a stage's mean.
    """

    def __init__(self, sums: np.ndarray, tolls: np.ndarray, usual: Sequence[int], stages: int, order: Order) -> None:
        self._sums, self._tolls = sums * stages / sums[-1], tolls * stages / sums[-1]
        self._fees = np.full(len(sums), _WORTH_MOVING**2)
        self._fees[usual] = 0
        self._stages, self._rounds = stages, order.rounds
        self._owners = np.array([order.stage_of(chunk, stages) for chunk in range(stages * order.rounds)])

    def _between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self._sums[ends] - self._sums[starts] + self._tolls[starts] + self._tolls[ends]

    def chunks(self, edges: np.ndarray) -> np.ndarray:
        return self._between(edges[:-1], edges[1:])

    def _of_stages(self, loads: np.ndarray) -> np.ndarray:
        return (loads - 1) ** 2 * np.where(loads > 1, _EXCESS_WEIGHT, 1)

    def _of_chunks(self, chunks: np.ndarray) -> np.ndarray:
        return _CHUNK_WEIGHT * (chunks - 1 / self._rounds) ** 2

    def _penalty(self, edges: np.ndarray) -> float:
        chunks = self.chunks(edges)
        of_stages = self._of_stages(np.bincount(self._owners, chunks))
        return float(of_stages.sum() + self._of_chunks(chunks).sum() + self._fees[edges].sum())

    def levelled(self, edges: np.ndarray) -> np.ndarray:
        least = self._penalty(edges)
        for _ in range(_MOST_PASSES):
            before = least
            for first in range(0, len(self._owners) - self._stages + 1, max(self._stages // 2, 1)):
                moved = self._moved(edges, first)
                if (penalty := self._penalty(moved)) < least - _WORTH_MOVING**2:
                    edges, least = moved, penalty
            if least == before:
                break
        return edges

    def _moved(self, edges: np.ndarray, first: int) -> np.ndarray:
        """Return the edges with the best ones for a run of as many chunks as there are stages, from `first` on."""
        chunks, last = self.chunks(edges), first + self._stages
        others = np.bincount(self._owners, chunks)[self._owners] - chunks
        options, best, choices = [edges[first : first + 1]], np.zeros(1), []
        for chunk in range(first, last):
            reach = _REACH * (chunk + 1 < last)
            ends = np.arange(max(edges[chunk + 1] - reach, 0), min(edges[chunk + 1] + reach + 1, len(self._sums)))
            costs = self._between(options[-1], ends[:, None])
            penalties = best + self._of_stages(others[chunk] + costs) + self._of_chunks(costs)
            penalties[ends[:, None] < options[-1]] = np.inf
            options.append(ends)
            choices.append(penalties.argmin(1))
            best = penalties.min(1) + self._fees[ends]
        moved, at = edges.copy(), 0
        for offset in reversed(range(self._stages)):
            at = choices[offset][at]
            moved[first + offset] = options[offset][at]
        return moved
