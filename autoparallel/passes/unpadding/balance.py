"""Deal the rows of the ranks' batches out again, so that all ranks have about the same work."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

_WORTH_MOVING = 0.98  # rows move if the busiest rank then has less than this share of its work


def deal(work: Sequence[Sequence[float]]) -> list[list[int]] | None:
    """Return the rank for each row of each rank, given each row's work, or None if they are best left where they are.

    The heaviest row that is left goes to the rank that has least.
    """
    rows = sorted((-each, rank, row) for rank, own in enumerate(work) for row, each in enumerate(own) if each)
    ranks = [[rank] * len(own) for rank, own in enumerate(work)]
    loads = [(0.0, rank) for rank in range(len(work))]
    for negated, home, row in rows:
        load, rank = heapq.heappop(loads)
        ranks[home][row] = rank
        heapq.heappush(loads, (load - negated, rank))
    return ranks if max(loads)[0] < _WORTH_MOVING * max(map(sum, work)) else None
