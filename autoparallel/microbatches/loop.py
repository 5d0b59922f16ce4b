"""Divide a batch's rows into microbatches."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from autoparallel.ir.sharding.layout import MeshShape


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
    recasts: bool = False  # whether each microbatch casts the weights, so that the step holds no second copy of them

    def parts(self, rows: int) -> Parts:
        count = max(1, min(self.count, rows))
        ways = self.row_ranks if rows % self.row_ranks == 0 and rows // self.row_ranks >= count else 1
        length, longer = divmod(rows // ways, count)
        ends = itertools.accumulate((length + (at < longer) for at in range(count)), initial=0)
        return Parts(ways, tuple(itertools.starmap(range, itertools.pairwise(ends))))


class Order(NamedTuple):
    """How the microbatches go through a pipeline."""

    rounds: int = 1  # how many chunks each stage has
    lead: int = 1  # how many more forwards a stage starts with than the next one. A second hides slow sends.
    defers: bool = False  # whether the weights' gradients wait, to fill the bubbles
    folds: bool = False  # whether two rounds of chunks go down the stages and back up, in a V. It needs no `lead`.

    @property
    def hides_sends(self) -> bool:
        """Whether a stage in the steady state has other work while a tensor travels."""
        return self.lead > 1 or self.folds

    def stage_of(self, chunk: int, stages: int) -> int:
        turns, stage = divmod(chunk, stages)
        return stages - 1 - stage if self.folds and turns % 2 else stage

    def splits_backward(self, chunk: int, stages: int) -> bool:
        """Return whether a chunk's gradients of weights have a turn of their own."""
        return self.defers and (chunk if self.folds else chunk % stages) > 0

    def most_in_flight(self, count: int, stages: int) -> int:
        """Return how many chunks' activations the first stage holds at once, with `count` microbatches."""
        if self.folds:
            return 2 * min(count, stages)
        return min(count * self.rounds, 1 + self.lead * (stages - 1) + (self.rounds - 1) * stages)


def stages_of(mesh: MeshShape, stage_axis: int | None) -> int:
    return 1 if stage_axis is None else mesh[stage_axis]


class NoMicrobatchesError(ValueError):
    """The step cannot be split into microbatches or pipeline stages."""
