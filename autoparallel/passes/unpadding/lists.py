"""One step's lists of tokens on one rank, and the copies between them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoparallel.ops.local import RankGroup
from autoparallel.passes.unpadding.places import tokens_first
from autoparallel.passes.unpadding.take import Form, Take

_UNIT = 8  # tensor cores like it
# Size buckets for each doubling of the count. They add at most 3%, or where each costs a compilation, 4% on average.
_BUCKETS = {False: 32, True: 8}


def bucket(count: int, is_compiled: bool = False) -> int:
    """Round a count of tokens up to its size bucket."""
    unit = max(_UNIT, (1 << (count - 1).bit_length()) // (2 * _BUCKETS[is_compiled]))
    return max(-(-count // unit), 1) * unit


class Exchange(NamedTuple):
    """How many tokens of a list go to each rank of a group, and how many come from each."""

    group: RankGroup
    sent: Sequence[int]
    received: Sequence[int]


class TokenList(NamedTuple):
    """The rows and positions of this rank's tokens of one set, and how they are dealt out.

    `held` tokens are computed here, which are the same ones unless rows move. Flat values have `length` places.
    """

    rows: np.ndarray
    positions: np.ndarray
    exchange: Exchange | None
    held: int
    length: int


class Lists:
    def __init__(self, lists: Sequence[TokenList], device: torch.device) -> None:
        self.lists, self._device = lists, device
        self._indices: dict[Hashable, tuple[Tensor, ...]] = {}

    def take(self, x: Tensor, take: Take) -> Tensor:
        source, target, shape, fill = take.source, take.target, take.shape, take.fill
        if source is None:
            assert target is not None
            rows, positions = self._coordinates(target)
            by_token = tokens_first(x, target.place.rows, target.place.positions)
            picked = by_token[rows, positions] if target.place.rows else by_token[0, positions]
            return self._flat(picked.flatten(1), target, shape, fill)
        own = self._at_home(x, source)
        if target is None:
            whole = x.new_zeros(shape)
            by_token = tokens_first(whole, source.place.rows, source.place.positions)
            by_token[self._coordinates(source)] = own.view(len(own), *by_token.shape[2:])
            return whole
        found, there = self._matches(source, target)
        count = len(self.lists[target.tokens].rows)
        picked = (
            own[found] if len(found) == count else own.new_zeros(count, own.shape[1]).index_copy_(0, there, own[found])
        )
        return self._flat(picked, target, shape, fill)

    def _at_home(self, x: Tensor, form: Form) -> Tensor:
        """Return a flat value as a matrix with one row for each of this rank's own tokens."""
        *_, exchange, held, length = self.lists[form.tokens]
        own = tokens_first(x, form.place.flat(length)).flatten(1)[:held]
        return exchange.group.send(own, exchange.received, exchange.sent)() if exchange else own

    def _flat(self, own: Tensor, form: Form, shape: Sequence[int], fill: int | None) -> Tensor:
        """Do the reverse of `_at_home`."""
        *_, exchange, held, length = self.lists[form.tokens]
        tokens = exchange.group.send(own, exchange.sent, exchange.received)() if exchange else own
        spare = tokens[:1] if held and fill is None else tokens.new_full((1, tokens.shape[1]), fill or 0)
        tokens = torch.cat([tokens, spare.expand(length - held, -1)])
        stretch, sizes = form.place.flat(length), form.place.flat_shape(tuple(shape), length)
        return tokens.view(length, math.prod(sizes[: stretch.dim]) * stretch.outer, -1).transpose(0, 1).reshape(sizes)

    def _on_device(self, key: Hashable, *arrays: np.ndarray) -> tuple[Tensor, ...]:
        self._indices[key] = tuple(torch.from_numpy(each).to(self._device, non_blocking=True) for each in arrays)
        return self._indices[key]

    def _coordinates(self, form: Form) -> tuple[Tensor, ...]:
        key, tokens = (form.tokens, form.place.shift), self.lists[form.tokens]
        return self._indices.get(key) or self._on_device(key, tokens.rows, tokens.positions + form.place.shift)

    def _matches(self, source: Form, target: Form) -> tuple[Tensor, ...]:
        """Return where the tokens that two lists share are in the first, and where in the second."""
        if (key := (source.tokens, source.place.shift, target.tokens, target.place.shift)) in self._indices:
            return self._indices[key]
        first, second = self.lists[source.tokens], self.lists[target.tokens]
        index = np.full(source.place.grid, -1)
        index[first.rows, first.positions + source.place.shift] = np.arange(len(first.rows))
        found = index[second.rows % len(index), second.positions + target.place.shift]
        return self._on_device(key, found[found >= 0], np.flatnonzero(found >= 0))
