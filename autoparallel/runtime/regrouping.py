"""Move rows between ranks, so that their counts follow `torch.chunk` with no row added."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.peers import Purpose, stable_hash


@dataclass(frozen=True)
class RowMove:
    """A move of rows between the ranks along `axes`, from `before` rows each to `after`. The rows keep their order."""

    job: Job
    axes: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def reversed(self) -> RowMove:
        return replace(self, before=self.after, after=self.before)

    @property
    def place(self) -> int:
        return self.job.rank.rank_group(self.axes).place

    @property
    def own(self) -> int:
        """The number of rows that this rank gets."""
        return self.after[self.place]

    def __call__(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Move a tensor's rows along `dim`, differentiably. Every rank calls this."""
        return _Moved.apply(tensor.movedim(dim, 0), self).movedim(0, dim)


def _shared(own: Sequence[int], place: int, others: Sequence[int]) -> list[int]:
    """Return how many of the rows that one rank has in one grouping fall to each rank in the other."""
    start = sum(own[:place])
    spans = itertools.pairwise(itertools.accumulate(others, initial=0))
    return [max(min(start + own[place], stop) - max(start, first), 0) for first, stop in spans]


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, move: RowMove) -> Tensor:
        ctx.move, job = move, move.job
        ctx.set_materialize_grads(False)
        job.peers.agree((), Purpose.OUTPUT, stable_hash(move.before, move.after, rows.dtype))
        sent, received = _shared(move.before, move.place, move.after), _shared(move.after, move.place, move.before)
        return job.rank.rank_group(move.axes).send(rows, sent, received)().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else _Moved.apply(gradient, ctx.move.reversed()), None
