"""Take tokens to their experts' ranks and back. A slot is one choice of one token, and becomes one row there.

A token goes to a rank once, however many of that rank's experts it chose, and their results come back as one sum. If
several ranks share a node, it also crosses the network once for each node: it goes to the rank that has the sender's
place in that node, which relays it to its neighbours and adds up what they return.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autoparallel.ops.local import RankGroup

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


class Picking:
    """A selection of rows by `index` that takes each of `count` elements at least once, and its reverse."""

    def __init__(self, index: Tensor, count: int, is_identity: bool = False) -> None:
        self.index, self._count, self._is_identity = index, count, is_identity

    def take(self, elements: Tensor) -> Tensor:
        return elements if self._is_identity else elements.index_select(0, self.index)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        elements, order = self.index.sort(stable=True)
        return order, torch.searchsorted(elements, _numbers(self._count, order))

    def put_back(self, rows: Tensor) -> Tensor:
        """Return the sum of each element's rows, added in a fixed order, which `index_add` on CUDA does not keep."""
        if self._is_identity:
            return rows
        order, starts = self._bags
        if len(self.index) == self._count:
            return rows.index_select(0, order)
        return F.embedding_bag(order, rows.reshape(len(rows), -1), starts, mode="sum").view(-1, *rows.shape[1:])

    def table(self, most: int) -> Tensor:
        """Return the numbers of each element's rows, filled up to `most` with -1. There must be at least one row."""
        order, starts = self._bags
        places = starts[:, None] + _numbers(most, order)
        is_past = places >= F.pad(starts[1:], (0, 1), value=len(order))[:, None]
        return order[places.masked_fill(is_past, 0)].masked_fill(is_past, -1)


class Arrived(NamedTuple):
    """The rows that have arrived at a rank, sorted by expert."""

    keys: Tensor  # each row's expert, counted from the rank's first
    ends: Tensor  # where each expert's rows end
    first: int  # the number of the rank's first expert
    sizes: Callable[[], Sequence[int]]  # returns each expert's count, for which the host waits at most once
    pickings: Mapping[int, Picking]  # these make the rows of the elements that arrive, by how many slots one serves


class _Leg(NamedTuple):
    """One all-to-all on the way to the experts: what is picked to be sent, and the counts for each member."""

    picking: Picking
    group: RankGroup
    sent: Sequence[int]
    received: Sequence[int]

    def out(self, elements: Tensor) -> Callable[[], Tensor]:
        return self.group.send(self.picking.take(elements), self.sent, self.received)

    def back(self, elements: Tensor) -> Callable[[], Tensor]:
        arriving = self.group.send(elements, self.received, self.sent)
        return lambda: self.picking.put_back(arriving())


class Travelling:
    """Elements on their way to the experts. The first leg starts at once."""

    def __init__(self, elements: Tensor, legs: Sequence[_Leg]) -> None:
        self._arriving, self._legs = legs[0].out(elements) if legs else lambda: elements, legs[1:]

    def relayed(self) -> Travelling:
        """Start the last leg, waiting for any before it."""
        for leg in self._legs:
            self._arriving = leg.out(self._arriving())
        self._legs = ()
        return self

    def wait(self) -> Tensor:
        return self.relayed()._arriving()


class _Relays(NamedTuple):
    """The ranks that this rank exchanges relayed tokens with, in a group whose nodes have `size` members each."""

    group: RankGroup
    size: int

    @property
    def nodes(self) -> int:
        return len(self.group.members) // self.size

    def between(self, counts: Any) -> list[int]:
        """Return a count for each member, given those for the members that have this rank's place in each node."""
        found = np.zeros((self.nodes, self.size), dtype=int)
        found[:, self.group.place % self.size] = counts
        return found.ravel().tolist()

    def inside(self, counts: Any) -> list[int]:
        """Return a count for each member, given those for the members in this rank's node."""
        found = np.zeros((self.nodes, self.size), dtype=int)
        found[self.group.place // self.size] = counts
        return found.ravel().tolist()


class Round:
    """One round of routing: some of a rank's slots, and the rows that come to the rank while those are sent."""

    arrived: Arrived

    def __init__(self, slots: range, keys: Tensor, per_token: int, experts: int) -> None:
        self._slots, self._per_token = slots, per_token
        self._keys, self._order = keys[slots.start : slots.stop].sort(stable=True)
        self._ends = torch.searchsorted(self._keys, _numbers(experts, keys), right=True)
        self._tokens, self._token_count = self._order // per_token, len(slots) // per_token
        self._legs: dict[int, list[_Leg]] = {1: [], per_token: []}  # keyed by how many slots one element serves

    @property
    def counts(self) -> Tensor:
        return self._ends.diff(prepend=self._ends.new_zeros(1))

    def stay(self) -> None:
        pickings = {
            self._per_token: Picking(self._tokens, self._token_count),
            1: Picking(self._order, len(self._slots)),
        }
        counts = self.counts
        sizes = functools.cache(lambda: on_host(counts).tolist())
        self.arrived = Arrived(self._keys, self._ends.int(), 0, sizes, pickings)

    def count_tokens(self, owners: Tensor, members: int) -> Tensor:
        """Return how many tokens go to each member of the group. `owners` has the member that owns each expert."""
        places = owners[self._keys] * self._token_count + self._tokens
        goes = places.new_zeros(members * self._token_count, dtype=torch.uint8).scatter_(0, places, 1)
        self._goes = goes.view(members, self._token_count)
        self._within = self._goes.cumsum(1).view(-1)[places] - 1  # each slot's token among those for the same member
        return self._goes.sum(1)

    def count_relayed(self, relays: _Relays) -> Tensor:
        """Return, for each node, how many tokens go to it, and then how many of those go to each of its members."""
        goes = self._goes.view(relays.nodes, relays.size, self._token_count)
        return torch.cat([goes.amax(1, keepdim=True), goes], 1).sum(2)

    def travel(
        self, group: RankGroup, own: range, sent: np.ndarray, coming: Tensor, read: np.ndarray, size: int
    ) -> None:
        """Set the round up to send its slots to other ranks, whose nodes have `size` members that relay tokens.

        `sent` has the counts of slots and of tokens for each member. `coming` has, for each member, the rows that it
        sends to each of this rank's experts, and then its tokens. `read` is `coming` on the host.
        """
        counts, rows, tokens = coming[:, :-1], read[:, :-1].sum(1).tolist(), read[:, -1].tolist()
        groups = _repeated(counts.flatten(), sum(rows))
        keys, order = (groups % max(len(own), 1)).sort(stable=True)
        pickings = {1: Picking(order, len(order), is_identity=len(own) <= 1)}
        self.arrived = Arrived(keys, counts.sum(0).cumsum(0).int(), own.start, read[:, :-1].sum(0).tolist, pickings)
        self._legs[1] = [_Leg(Picking(self._order, len(self._slots)), group, sent[0].tolist(), rows)]
        if self._per_token == 1:
            return
        within = group.send(self._within, sent[0].tolist(), rows)()
        # The tokens arrive in the order of their relays, and those of one relay in the order of their senders' nodes.
        by_relay = coming[:, -1].reshape(-1, size).T.flatten()
        firsts = (by_relay.cumsum(0) - by_relay).view(size, -1).T.flatten()
        pickings[self._per_token] = Picking((firsts[groups // max(len(own), 1)] + within)[order], sum(tokens))
        if size == 1:
            self._legs[self._per_token] = [_Leg(_flagged(self._goes, sent[1].sum()), group, sent[1].tolist(), tokens)]
            del self._goes

    def relay(self, relays: _Relays, going: np.ndarray, passing: np.ndarray, tokens: np.ndarray) -> None:
        """Set up the two legs of the tokens.

        `going` is `count_relayed`, and `passing` has the rows of the other nodes' that concern this rank's node.
        `tokens` has the count that this rank gets from each member in the end.
        """
        goes, group = self._goes.view(relays.nodes, relays.size, self._token_count), relays.group
        needs, sent, received = goes.amax(1), relays.between(going[:, 0]), relays.between(passing[:, 0])
        places = _repeated(needs.flatten(), sum(sent))
        flags = group.send(goes.mT.flatten(0, 1).index_select(0, places), sent, received)()
        onward, arriving = relays.inside(passing[:, 1:].sum(0)), relays.inside(tokens.reshape(-1, relays.size).sum(0))
        self._legs[self._per_token] = [
            _Leg(Picking(places % max(self._token_count, 1), self._token_count), group, sent, received),
            _Leg(_flagged(flags.T, sum(onward)), group, onward, arriving),
        ]
        del self._goes

    def dispatch(self, elements: Tensor, repeats: int) -> Travelling:
        """Start sending this round's part of the elements to their experts. Each element serves `repeats` slots."""
        return Travelling(elements[self._slots.start // repeats : self._slots.stop // repeats], self._legs[repeats])

    def collect(self, elements: Tensor, repeats: int) -> Callable[[], Tensor]:
        """Start sending elements back, as the reverse of `dispatch`, and return a function that waits for them."""
        legs = self._legs[repeats]
        for leg in reversed(legs[1:]):
            elements = leg.back(elements)()
        return legs[0].back(elements) if legs else lambda: elements


def _flagged(flags: Tensor, total: int) -> Picking:
    """Return the picking of each receiver's elements in turn. `flags[receiver, element]` has `total` ones."""
    count = flags.shape[1]
    return Picking(_repeated(flags.flatten(), int(total)) % max(count, 1), count)


def _repeated(counts: Tensor, total: int) -> Tensor:
    """Return 0, 1, 2, ... with each number repeated as often as `counts` says."""
    return torch.searchsorted(counts.cumsum(0), _numbers(total, counts), right=True)


def route(
    choices: Tensor, per_token: int, count: int, homes: Sequence[range], group: RankGroup | None, relay_size: int = 1
) -> list[Round]:
    """Route the tokens' choices, and return `count` rounds.

    `homes` has the experts of each member of the group, and each `relay_size` consecutive members share a node. The
    host reads the counts at most once.
    """
    keys, experts, widths = choices.long(), sum(map(len, homes)), np.array(list(map(len, homes)))
    owners, places, in_order = _tables(tuple(homes), keys.device)
    keys = keys if in_order is None else in_order[keys]
    edges = [len(keys) // per_token * at // count * per_token for at in range(count + 1)]
    rounds = [Round(range(start, stop), keys, per_token, experts) for start, stop in itertools.pairwise(edges)]
    if group is None:
        rounds[0].stay()
        return rounds
    own, members, relays = homes[group.place], len(homes), _Relays(group, relay_size if per_token > 1 else 1)
    going = torch.stack([torch.cat([each.counts, each.count_tokens(owners, members)])[places] for each in rounds], 1)
    coming = group.send(going, (widths + 1).tolist(), [len(own) + 1] * members)().view(members, len(own) + 1, count)
    counts = [going, coming]
    if relays.size > 1:
        counts.append(torch.stack([each.count_relayed(relays) for each in rounds], 2))
        counts.append(group.send(counts[-1], relays.between(1), relays.between(1))())
    flat = np.split(on_host(torch.cat([x.flatten() for x in counts])), np.cumsum([x.numel() for x in counts[:-1]]))
    read_going, read_coming, *relayed = (part.reshape(x.shape) for part, x in zip(flat, counts, strict=True))
    tokens = read_going[(widths + 1).cumsum() - 1]
    slots = np.add.reduceat(read_going, (widths + 1).cumsum() - widths - 1) - tokens
    for at, each in enumerate(rounds):
        each.travel(
            group, own, np.stack([slots[:, at], tokens[:, at]]), coming[..., at], read_coming[..., at], relays.size
        )
        if relayed:
            each.relay(relays, relayed[0][..., at], relayed[1][..., at], read_coming[:, -1, at])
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
