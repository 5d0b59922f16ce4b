"""Take tokens to their experts' ranks and back. A slot is one choice of one token, and becomes one row there.

A token goes to a rank once, however many of that rank's experts it chose, and their results come back as one sum.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autoparallel.ops.local import RankGroup
from autoparallel.ops.moe.program import Arrived

# Tokens go in rounds of at least this many bytes, so that one round travels while another is worked on.
ROUND_NBYTES, _MOST_ROUNDS = 128 << 20, 4


def count_rounds(nbytes: int) -> int:
    """Return the number of rounds for a rank whose slots hold `nbytes`."""
    return min(max(nbytes // ROUND_NBYTES, 1), _MOST_ROUNDS)


def on_host(counts: Tensor) -> np.ndarray:
    """Copy counts to the host. This is the only place in routing where the host waits for the device."""
    return counts.cpu().numpy()


def _numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


class _Picking:
    """A selection of rows by `index` that takes each of `count` elements at least once, and its reverse."""

    def __init__(self, index: Tensor, count: int) -> None:
        self._index, self._count = index, count

    def take(self, elements: Tensor) -> Tensor:
        return elements.index_select(0, self._index)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        elements, order = self._index.sort(stable=True)
        return order, torch.searchsorted(elements, _numbers(self._count, order))

    def put_back(self, rows: Tensor) -> Tensor:
        """Return the sum of each element's rows, added in a fixed order, which `index_add` on CUDA does not keep."""
        order, starts = self._bags
        if len(self._index) == self._count:
            return rows.index_select(0, order)
        return F.embedding_bag(order, rows.reshape(len(rows), -1), starts, mode="sum").view(-1, *rows.shape[1:])


class _Way(NamedTuple):
    """How slots or tokens travel: what is picked before sending, the counts, and what is picked from the arrivals."""

    here: _Picking
    sent: Sequence[int] = ()
    received: Sequence[int] = ()
    there: _Picking | None = None


class Round:
    """One round of routing: some of a rank's slots, and the rows that come to the rank while those are sent."""

    arrived: Arrived

    def __init__(self, slots: range, keys: Tensor, per_token: int, experts: int, group: RankGroup | None) -> None:
        self._slots, self._per_token, self._group = slots, per_token, group
        self._keys, self._order = keys[slots.start : slots.stop].sort(stable=True)
        self._ends = torch.searchsorted(self._keys, _numbers(experts, keys), right=True)
        self._tokens, self._token_count = self._order // per_token, len(slots) // per_token
        self._ways: dict[int, _Way] = {}  # keyed by how many slots one element serves

    @property
    def counts(self) -> Tensor:
        return self._ends.diff(prepend=self._ends.new_zeros(1))

    def stay(self) -> None:
        self._ways[1] = _Way(_Picking(self._order, len(self._slots)))
        self._ways.setdefault(self._per_token, _Way(_Picking(self._tokens, self._token_count)))
        counts = self.counts
        self.arrived = Arrived(self._keys, self._ends.int(), 0, functools.cache(lambda: on_host(counts).tolist()))

    def count_tokens(self, owners: Tensor, members: int) -> Tensor:
        """Return how many tokens go to each member of the group. `owners` has the member that owns each expert."""
        owner = owners[self._keys]
        places = owner * self._token_count + self._tokens
        goes = self._keys.new_zeros(members * self._token_count).scatter_(0, places, 1)
        by_member = goes.view(members, self._token_count)
        self._parcels = goes.cumsum(0)[places] - 1  # the index of each slot's token among all that are sent
        self._within = by_member.cumsum(1).view(-1)[places] - 1  # its index among those for the same member
        return by_member.sum(1)

    def travel(self, own: range, sent: np.ndarray, coming: Tensor, read: np.ndarray) -> None:
        """Set the round up to send its slots to other ranks.

        `sent` has the counts of slots and of tokens for each member. `coming` has, for each member, the rows that it
        sends to each of this rank's experts, and then its tokens. `read` is `coming` on the host.
        """
        assert self._group is not None
        counts, rows, tokens = coming[:, :-1], read[:, :-1].sum(1).tolist(), read[:, -1].tolist()
        groups = _repeated(counts.flatten(), sum(rows))
        keys, order = (groups % max(len(own), 1)).sort(stable=True)
        self.arrived = Arrived(keys, counts.sum(0).cumsum(0).int(), own.start, read[:, :-1].sum(0).tolist)
        regrouping = _Picking(order, len(order)) if len(own) > 1 else None
        self._ways[1] = _Way(_Picking(self._order, len(self._slots)), sent[0].tolist(), rows, regrouping)
        if self._per_token > 1:
            within = self._group.send(self._within, sent[0].tolist(), rows)()
            firsts = (coming[:, -1].cumsum(0) - coming[:, -1])[groups // max(len(own), 1)]
            picked = self._tokens.new_empty(int(sent[1].sum())).scatter_(0, self._parcels, self._tokens)
            there = _Picking((firsts + within)[order], sum(tokens))
            self._ways[self._per_token] = _Way(_Picking(picked, self._token_count), sent[1].tolist(), tokens, there)

    def _own(self, elements: Tensor, repeats: int) -> Tensor:
        return elements[self._slots.start // repeats : self._slots.stop // repeats]

    def dispatch(self, elements: Tensor, repeats: int) -> Callable[[], Tensor]:
        """Start sending elements to their experts, and return a function that waits and gives a row for each slot.

        Each of the elements serves `repeats` slots.
        """
        here, sent, received, there = self._ways[repeats]
        picked = here.take(self._own(elements, repeats))
        arriving = self._group.send(picked, sent, received) if self._group else lambda: picked
        return (lambda: there.take(arriving())) if there else arriving

    def collect(self, rows: Tensor, repeats: int) -> Callable[[], Tensor]:
        """Start sending rows back, as the reverse of `dispatch`, and return a function that waits for the result."""
        here, sent, received, there = self._ways[repeats]
        leaving = there.put_back(rows) if there else rows
        arriving = self._group.send(leaving, received, sent) if self._group else lambda: leaving
        return lambda: here.put_back(arriving())


def _repeated(counts: Tensor, total: int) -> Tensor:
    """Return 0, 1, 2, ... with each number repeated as often as `counts` says."""
    return torch.searchsorted(counts.cumsum(0), _numbers(total, counts), right=True)


def route(choices: Tensor, per_token: int, count: int, homes: Sequence[range], group: RankGroup | None) -> list[Round]:
    """Route the tokens' choices, and return `count` rounds.

    `homes` has the experts of each member of the group. The host reads the counts at most once.
    """
    keys, experts, widths = choices.long(), sum(map(len, homes)), np.array(list(map(len, homes)))
    owners, places, in_order = _tables(tuple(homes), keys.device)
    keys = keys if in_order is None else in_order[keys]
    edges = [len(keys) // per_token * at // count * per_token for at in range(count + 1)]
    rounds = [Round(range(start, stop), keys, per_token, experts, group) for start, stop in itertools.pairwise(edges)]
    if group is None:
        rounds[0].stay()
        return rounds
    own, members = homes[group.place], len(homes)
    going = torch.stack([torch.cat([each.counts, each.count_tokens(owners, members)])[places] for each in rounds], 1)
    coming = group.send(going, (widths + 1).tolist(), [len(own) + 1] * members)().view(members, len(own) + 1, count)
    read_going, read_coming = np.split(on_host(torch.cat([going, coming.flatten(0, 1)])), [len(going)])
    tokens = read_going[(widths + 1).cumsum() - 1]
    slots = np.add.reduceat(read_going, (widths + 1).cumsum() - widths - 1) - tokens
    for at, each in enumerate(rounds):
        sent = np.stack([slots[:, at], tokens[:, at]])
        each.travel(own, sent, coming[..., at], read_coming[:, at].reshape(members, -1))
    return rounds


@functools.lru_cache(maxsize=64)
def _tables(homes: tuple[range, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return three lookup tables, with the experts numbered in the order of the members that own them.

    They give each expert's member, the order of the experts' and the members' counts in a message, and each expert's
    number in that numbering. The last is None if the experts are already in that order.
    """
    listed, widths = list(itertools.chain(*homes)), list(map(len, homes))
    owners = np.repeat(np.arange(len(homes)), widths)
    places = np.argsort(np.concatenate([owners, np.arange(len(homes))]), kind="stable")
    in_order = None if listed == sorted(listed) else torch.tensor(np.argsort(listed), device=device)
    return torch.tensor(owners, device=device), torch.tensor(places, device=device), in_order
