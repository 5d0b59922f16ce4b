"""Sets of tokens, each described by what it has to contain. Any larger set would give the same results."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from autoparallel.ir.evaluate import shrunk
from autoparallel.ops.attention.formula import Flag, Formula, terms_of
from autoparallel.ops.ranges import HIDDEN
from autoparallel.passes.premises import SHOWN
from autoparallel.passes.unpadding.places import Place, tokens_first

# Keys that no query needs are kept if that leaves at least this share of the batch, since whole rows run fastest.
_NEARLY_ALL = 0.97


class Batch(Protocol):
    """One call's tensors, as a demand reads them."""

    def value(self, number: int) -> Tensor:
        """Return the value of the graph that has this number in `Weightless`."""

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any: ...

    def tokens(self, of: TokenSet) -> np.ndarray:
        """Return the tokens that are in a set so far, as booleans of the shape (rows, length)."""


@dataclass(frozen=True)
class Demand:
    """Some tokens that a set has to contain."""

    def tokens(self, batch: Batch, grid: tuple[int, int]) -> np.ndarray:
        raise NotImplementedError

    def settled(self) -> Demand:
        """Return the demand in terms of sets that are joined no further, so that equal demands compare equal."""
        return replace(self, **{name: x.root for name, x in vars(self).items() if isinstance(x, TokenSet)})


class TokenSet:
    """A set of tokens in a grid of rows and positions. Joined sets become one, which meets all their demands."""

    def __init__(self, grid: tuple[int, int], demand: Demand, is_loss: bool = False) -> None:
        self.grid, self.demands, self.is_loss = grid, [demand], is_loss
        self._parent = self

    @property
    def root(self) -> TokenSet:
        found = self
        while found._parent is not found:
            found._parent = found._parent._parent
            found = found._parent
        return found

    def join(self, other: TokenSet) -> TokenSet:
        one, other = self.root, other.root
        if one is not other:
            other._parent, one.demands, one.is_loss = one, one.demands + other.demands, one.is_loss or other.is_loss
        return one

    @property
    def is_fixed(self) -> bool:
        """Whether the set has the same positions of every row, whatever the batch holds."""
        return all(isinstance(x, Shifted) and x.other is None for x in self.root.demands)

    def includes(self, other: TokenSet) -> bool:
        return self is other or any(isinstance(x, Shifted) and x.other and x.other.root is other for x in self.demands)


def _on_host(flags: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(flags.cpu().numpy(), shape)


@dataclass(frozen=True)
class Marked(Demand):
    """The tokens at which a value, such as the labels or a mask, is anywhere other than `ignored`."""

    number: int
    place: Place
    ignored: int

    def tokens(self, batch: Batch, grid: tuple[int, int]) -> np.ndarray:
        def read() -> np.ndarray:
            by_token = shrunk(tokens_first(batch.value(self.number), self.place.rows, self.place.positions))
            return _on_host((by_token != self.ignored).flatten(2).any(2), grid)

        return batch.once(self, read)


@dataclass(frozen=True)
class Shifted(Demand):
    """The tokens of another set, or `length` positions of every row, moved on by `shift` positions."""

    other: TokenSet | None
    shift: int
    length: int

    def tokens(self, batch: Batch, grid: tuple[int, int]) -> np.ndarray:
        found = np.zeros(grid, bool)
        found[:, self.shift : self.shift + self.length] = batch.tokens(self.other) if self.other else True
        return found


@dataclass(frozen=True)
class Leading(Demand):
    """The tokens of another set whose rows are longer, as the keys of attention are with its sinks."""

    other: TokenSet

    def tokens(self, batch: Batch, grid: tuple[int, int]) -> np.ndarray:
        return batch.tokens(self.other)[:, : grid[1]]


@dataclass(frozen=True)
class Picked(Demand):
    """The tokens that two indices pick, as in `hidden[rows, last]`."""

    rows: int
    positions: int

    def tokens(self, batch: Batch, grid: tuple[int, int]) -> np.ndarray:
        found = np.zeros(grid, bool)
        found[batch.once(self, lambda: tuple(batch.value(x).cpu().numpy() for x in (self.rows, self.positions)))] = True
        return found


@dataclass(frozen=True)
class Sight:
    """What the queries of an attention see."""

    def read(self, batch: Batch, queries: tuple[int, int], keys: tuple[int, int]) -> tuple[np.ndarray, ...]:
        """Return the keys that some query sees, the last key of each query, and the queries that see all keys."""
        raise NotImplementedError


@dataclass(frozen=True)
class ByFormula(Sight):
    formula: Formula
    vectors: tuple[int, ...]
    is_causal: bool

    def on_host(self, batch: Batch) -> list[Tensor]:
        return batch.once(self.vectors, lambda: [batch.value(number).cpu() for number in self.vectors])

    def read(self, batch: Batch, queries: tuple[int, int], keys: tuple[int, int]) -> tuple[np.ndarray, ...]:
        seen, vectors = np.ones(keys, bool), self.on_host(batch)
        for flag in (term for term in terms_of(self.formula) if isinstance(term, Flag)):
            seen &= (vectors[flag.vector].bool() ^ flag.is_negated).flatten(1, 2).any(1).numpy()
        last = np.arange(queries[1]) if self.is_causal else keys[1] - 1
        return seen, np.broadcast_to(last, queries), np.zeros(queries, bool)


@dataclass(frozen=True)
class ByPenalty(Sight):
    """A dense mask: booleans, or what is added to the scores. Under a finite one, a query that sees no key sees all."""

    number: int
    queries: Place
    keys: Place

    def read(self, batch: Batch, queries: tuple[int, int], keys: tuple[int, int]) -> tuple[np.ndarray, ...]:
        mask = batch.value(self.number)
        stretches = self.queries.rows, self.queries.positions, self.keys.positions
        stretches = (each if each and mask.shape[each.dim] > 1 else None for each in stretches)  # type: ignore[assignment]
        mask = shrunk(tokens_first(mask, *stretches)).flatten(3)
        seen = (mask if mask.dtype == torch.bool else ~(mask <= HIDDEN)).any(3).expand(-1, -1, keys[1])
        last = (seen * torch.arange(keys[1], dtype=torch.int32, device=seen.device)).amax(2)
        is_blind = (mask.amax(2) <= SHOWN).any(2) if mask.is_floating_point() else torch.tensor(False, device="cpu")
        return _on_host(seen.any(1), keys), _on_host(last, queries), _on_host(is_blind, queries)


@dataclass(frozen=True)
class Keys(Demand):
    """The keys that a set of queries may see."""

    queries: TokenSet
    sight: Sight

    def tokens(self, batch: Batch, grid: tuple[int, int]) -> np.ndarray:
        asking = batch.tokens(self.queries)
        grids = self.queries.grid, grid
        seen, last, is_blind = batch.once((self.sight, grids), lambda: self.sight.read(batch, *grids))
        reached = seen & (np.arange(grid[1]) <= np.where(asking, last, -1).max(1, keepdims=True))
        return (seen if reached.mean() >= _NEARLY_ALL else reached) | (is_blind & asking).any(1, keepdims=True)
