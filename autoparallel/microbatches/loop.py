"""Divide a batch's rows into microbatches."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from autoparallel.ir.nodes import Graph


class Parts(NamedTuple):
    """A batch's rows, seen as `ways` equal groups. Each microbatch takes one range of each, the longest first."""

    ways: int
    ranges: tuple[range, ...]

    @property
    def rows(self) -> int:
        return self.ways * self.ranges[-1].stop

    @property
    def sizes(self) -> list[int]:
        return [self.ways * len(each) for each in self.ranges]


@dataclass(frozen=True)
class Loop:
    """The count of microbatches and the pipeline axis that a plan asks for, at any batch size."""

    count: int
    stage_axis: int | None = None
    row_ranks: int = 1  # how many ranks split the inputs' rows. If it can, each takes a microbatch from its own.
    estimates: bool = False  # whether a statistic of the batch may be that of the microbatch

    def parts(self, rows: int) -> Parts:
        count = max(1, min(self.count, rows))
        ways = self.row_ranks if rows % self.row_ranks == 0 and rows // self.row_ranks >= count else 1
        length, longer = divmod(rows // ways, count)
        ends = itertools.accumulate((length + (at < longer) for at in range(count)), initial=0)
        return Parts(ways, tuple(itertools.starmap(range, itertools.pairwise(ends))))


def batch_rows(graph: Graph) -> int:
    """Return the batch size, which is the first dimension of the first input that has one."""
    return next((node.result.shape[0] for node in graph.of_kind("input") if node.result.ndim), 1)


class NoMicrobatchesError(ValueError):
    """The step cannot be split into microbatches or pipeline stages."""
