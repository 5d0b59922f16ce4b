"""Find the tokens of one call that a graph needs, and lay them out as the step's lists."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoparallel.ops.attention.blocks import Block, blocks_by_row, joined
from autoparallel.ops.attention.formula import CAUSAL, Mask, all_of
from autoparallel.ops.attention.varlen import BY_BLOCKS, Listed, Sequences
from autoparallel.ops.local import RankGroup
from autoparallel.ops.step_cache import StepCache
from autoparallel.passes.unpadding.balance import deal
from autoparallel.passes.unpadding.demands import ByFormula, TokenSet
from autoparallel.passes.unpadding.lists import Exchange, Lists, TokenList, bucket
from autoparallel.passes.unpadding.take import TAKE
from autoparallel.passes.weightless import Sources
from autoparallel.schedule.lower.transfer import as_bytes

if TYPE_CHECKING:
    from autoparallel.passes.unpadding.unpad import Unpadding


class Pattern(NamedTuple):
    """An attention mask, with the numbers of the lists that its queries and its keys are on."""

    sight: ByFormula
    queries: int
    keys: int


class Row(NamedTuple):
    """What another rank has to know of a row to compute it: its tokens in each list, and its blocks in each pattern."""

    counts: tuple[int, ...]
    blocks: tuple[list[Block], ...]
    work: float


class Offer(NamedTuple):
    """A rank's rows. Another may compute them if it has the same `likeness`, and so the same ops and constants."""

    likeness: Hashable
    rows: list[Row]


class Selection:
    """The tokens of one call that are in each of a graph's sets. Making one starts no collective."""

    def __init__(self, unpadding: Unpadding, sources: Sources, device: torch.device) -> None:
        self._unpadding, self._device = unpadding, device
        self.value, self._known = unpadding.masks.evaluator(sources, device), dict[Hashable, Any]()
        self._tokens = {each: np.zeros(each.grid, bool) for each in unpadding.sets}
        self.counts: tuple[int, ...] = ()
        while self.counts != (counts := tuple(int(each.sum()) for each in self._tokens.values())):
            self.counts = counts
            for each, found in self._tokens.items():
                for demand in each.demands:
                    found |= demand.tokens(self, each.grid)
        self._blocks = list(map(self._blocks_of, unpadding.patterns))

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def tokens(self, of: TokenSet) -> np.ndarray:
        return self._tokens[of]

    def _blocks_of(self, pattern: Pattern) -> list[list[Block]]:
        sight, (queries, keys) = pattern.sight, (self._tokens[self._unpadding.sets[at]] for at in pattern[1:])
        formula = all_of(CAUSAL, sight.formula) if sight.is_causal else sight.formula
        mask = Mask(formula, sight.on_host(self), queries.shape[1], keys.shape[1], torch.device("cpu"))
        return blocks_by_row(mask, queries, keys, pattern.queries == pattern.keys)

    def listed(self, at: int) -> Listed:
        """Return the sizes that attention under one pattern is priced at."""
        pattern, blocks = self._unpadding.patterns[at], [block for row in self._blocks[at] for block in row]
        lengths, length = [len(block.keys) for block in blocks] or [1], self._unpadding.sets[pattern.keys].grid[1]
        keys = sum(block.scores for block in blocks) / max(self.counts[pattern.queries], 1)
        return Listed(at, max(round(keys), 1), max(lengths), length, min(lengths) == length)

    def offer(self, likeness: Hashable) -> Offer | None:
        """Return this rank's rows for the others to take, or None if they have to stay."""
        mobility = self._unpadding.mobility
        if mobility is None or any(block.bias is not None for rows in self._blocks for row in rows for block in row):
            return None
        digest = hashlib.sha256()
        for number in mobility.constants:
            digest.update(as_bytes(self.value(number)).cpu().numpy().tobytes())
        rows = []
        for row in range(mobility.rows):
            counts = tuple(
                int(x[row].sum()) if at in mobility.lists else 0 for at, x in enumerate(self._tokens.values())
            )
            blocks = tuple(each[row] for each in self._blocks)
            scores = [sum(block.scores for block in each) for each in blocks]
            rows.append(Row(counts, blocks, float(np.dot(mobility.flops, [*counts, *scores]))))
        return Offer((likeness, mobility.likeness, digest.hexdigest()), rows)

    def step(
        self, offers: Sequence[Sequence[Row]], group: RankGroup | None, is_compiled: bool
    ) -> tuple[dict[str, Tensor], StepCache]:
        """Return the graph's flat constants, and what its ops read from the step's cache.

        `offers` has the rows of each rank of `group`, which all call this. Without a group, the rows stay.
        """
        unpadding, ranks = self._unpadding, deal([[row.work for row in rows] for rows in offers]) if group else None
        by_rank: list[list[Row]] = []
        if ranks and group:
            pairs = zip(offers, ranks, strict=True)
            by_rank = [[x for x, to in zip(one, own, strict=True) if to == group.place] for one, own in pairs]
        lists = []
        for at, tokens in enumerate(self._tokens.values()):
            rows, positions = np.nonzero(tokens)
            exchange, held = None, len(rows)
            if ranks and group and unpadding.mobility and at in unpadding.mobility.lists:
                destinations = np.array(ranks[group.place])[rows]
                order, received = np.argsort(destinations, kind="stable"), [_count(x, at) for x in by_rank]
                exchange = Exchange(group, np.bincount(destinations, minlength=len(ranks)).tolist(), received)
                rows, positions, held = rows[order], positions[order], sum(received)
            lists.append(TokenList(rows, positions, exchange, held, bucket(held, is_compiled)))
        taker, arrived = Lists(lists, self._device), [row for rows in by_rank for row in rows]
        cache: StepCache = {TAKE: taker}
        for at in range(len(unpadding.patterns)):
            cache[BY_BLOCKS, at] = self._sequences(at, lists, arrived if ranks else None)
        feeds = {key: taker.take(self.value(feed.number), feed.take) for key, feed in unpadding.feeds.items()}
        return feeds, cache

    def _sequences(self, at: int, lists: Sequence[TokenList], arrived: Sequence[Row] | None) -> Sequences:
        pattern, sets = self._unpadding.patterns[at], self._unpadding.sets
        if arrived is None:
            counts = [self._tokens[sets[each]].sum(1).tolist() for each in pattern[1:]]
            blocks = joined(self._blocks[at], *counts)
        else:
            counts = [[row.counts[each] for row in arrived] for each in pattern[1:]]
            blocks = joined([row.blocks[at] for row in arrived], *counts)
        # The spare places attend too, so that they hold ordinary values. They get no gradient.
        queries, keys = (range(lists[each].held, lists[each].length) for each in pattern[1:])
        like = max(blocks, key=lambda block: len(block.queries), default=Block(queries, keys))
        is_self = pattern.queries == pattern.keys
        spare = Block(queries, keys, like.left, like.right) if is_self else Block(queries, keys or range(1))
        return Sequences([*blocks, spare], sets[pattern.keys].grid[1], self._device)


def _count(rows: Sequence[Row], at: int) -> int:
    return sum(row.counts[at] for row in rows)
