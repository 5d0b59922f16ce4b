"""Context parallelism: attention on one of several ranks that split the queries.

Each rank has the whole mask, so all of them compute the same rebalancing of queries without communicating.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoparallel.ops.attention.attend import Done, MaskedAttention, Surveys, Tiling, wide_zeros
from autoparallel.ops.attention.formula import TRUE, Mask
from autoparallel.ops.attention.rebalance import QueryMove, causal_tiles, clipped, kept, query_moves
from autoparallel.ops.attention.tiles import BIASED, Scores, Tile
from autoparallel.ops.local import RankGroup
from compat.compile.boxes import packed_away, unpacked


def known_tiles(scores: Scores, is_plain: bool) -> tuple[Tile, ...] | None:
    """Return the tiles if the mask need not be read, or None.

    It need not be read if it is only causal (`is_plain`), or so small that one call with a bias is fastest.
    """
    if is_plain:
        return causal_tiles(scores.rows, scores.queries, scores.keys)
    if max(scores.queries, scores.keys) <= scores.pace.longest_whole:
        return (Tile(BIASED, range(scores.queries), range(scores.keys), range(scores.rows)),)
    return None


class _Rebalancing:
    """The rebalanced queries of one call, as this rank sees them. Tensors have their queries in dimension 2."""

    def __init__(self, moves: Sequence[QueryMove], held: range, group: RankGroup) -> None:
        self._group, self._is_needed = group, bool(moves)
        self.own = kept(held, group.place, moves)
        self.taken = [move.queries for move in moves if move.receiver == group.place]
        self._out, self._in = [0] * len(group.members), [0] * len(group.members)
        for move in moves:
            self._out[move.receiver] += len(move.queries) * (move.sender == group.place)
            self._in[move.sender] += len(move.queries) * (move.receiver == group.place)

    def send_queries(self, *tensors: Tensor) -> list[Sequence[Tensor]]:
        """Exchange the rebalanced queries. Return, for each run that this rank receives, its slice of each tensor."""
        if not self._is_needed:
            return []
        rows = torch.cat([x[:, :, len(self.own) :].movedim(2, 0) for x in tensors], 3)
        arrived = self._group.send(rows, self._out, self._in)()
        runs = arrived.split(list(map(len, self.taken))) if self.taken else ()
        return [run.movedim(0, 2).split([x.shape[3] for x in tensors], 3) for run in runs]

    def give_back(self, results: Sequence[Tensor], blank: Tensor) -> Callable[[Tensor], Tensor]:
        """Start sending the results of the received queries back to their owners.

        Return a function that joins the results of the queries that this rank kept to those that come back.
        """
        if not self._is_needed:
            return lambda own: own
        rows = torch.cat([x.movedim(2, 0) for x in (blank[:, :, :0], *results)])
        arriving = self._group.send(rows, self._in, self._out)
        return lambda own: torch.cat([own.transpose(1, 2), arriving().transpose(0, 1)], 1).transpose(1, 2)


@dataclass(frozen=True)
class SplitAttention:
    """Attention whose queries are split over a process group. `held` has the range of queries of each member."""

    whole: MaskedAttention
    held: tuple[range, ...]
    group: RankGroup
    tiling: Tiling

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        vectors: Sequence[Tensor],
        is_blank: bool = False,
        surveys: Surveys | None = None,
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the output for this rank's queries, and the state for backward.

        With `is_blank` the tensors hold no data, so the mask is not read and typical tiles are used.
        """
        mask, tiling = self._mask(k, vectors), self.tiling
        tiles = known_tiles(tiling.scores, self.whole.formula == TRUE)
        tiles = tiles or (tiling.scores.typical_tiles(mask.formula)[0] if is_blank else tiling.read(mask, surveys))
        moves = query_moves(tiles, self.held, tiling.scores.pace.biased_speed)
        rebalancing = _Rebalancing(moves, self.held[self.group.place], self.group)
        done: list[Done] = []

        def attend(queries: range, q: Tensor) -> Tensor:
            out, states = self.whole.merged(clipped(tiles, queries), tiling, mask, q, k, v, queries.start)
            done.append(states)
            return out

        taken = [
            attend(queries, *run) for queries, run in zip(rebalancing.taken, rebalancing.send_queries(q), strict=True)
        ]
        joined = rebalancing.give_back(taken, q.new_empty((*q.shape[:2], 0, v.shape[3])))
        return joined(attend(rebalancing.own, q[:, :, : len(rebalancing.own)])), (
            packed_away((rebalancing, done), q.device),
        )

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        vectors: Sequence[Tensor],
        out: Tensor,
        lse: tuple[Any, ...],
        is_blank: bool = False,
    ) -> tuple[Tensor, ...]:
        """Return the gradients. Those of the keys and values are this rank's terms of a sum over the group."""
        if is_blank:
            lse = self.forward(q, k, v, vectors, is_blank)[1]
        (rebalancing, done), mask = unpacked(lse[0]), self._mask(k, vectors)
        states, sums = iter(done), [wide_zeros(k), wide_zeros(v)]

        def differentiate(queries: range, grad: Tensor, q: Tensor, out: Tensor) -> Tensor:
            total = wide_zeros(q)
            self.whole.add_gradients([total, *sums], next(states), mask, grad, q, k, v, out, queries.start)
            return total.to(q.dtype)

        runs = zip(rebalancing.taken, rebalancing.send_queries(grad, q, out), strict=True)
        joined = rebalancing.give_back([differentiate(queries, *run) for queries, run in runs], q)
        own = differentiate(rebalancing.own, *(x[:, :, : len(rebalancing.own)] for x in (grad, q, out)))
        return joined(own), *(total.to(q.dtype) for total in sums), q.new_zeros(0)

    def _mask(self, k: Tensor, vectors: Sequence[Tensor]) -> Mask:
        return Mask(self.whole.with_causal, vectors, self.tiling.scores.queries, k.shape[2], k.device)
