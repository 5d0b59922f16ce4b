"""Take tokens to their experts' ranks and back. A slot is one choice of one token, and becomes one row there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from autoparallel.experts.program import Arrived
from autoparallel.sharding.circle import Circle

# Tokens go in rounds of at least this many bytes, so that one round travels while another is worked on.
ROUND_NBYTES, _MOST_ROUNDS = 128 << 20, 4


def count_rounds(nbytes: int) -> int:
    """For a rank that sends this much."""
    return min(max(nbytes // ROUND_NBYTES, 1), _MOST_ROUNDS)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).index_put_((order,), torch.arange(len(order), device=order.device))


class Round:
    """Some of a rank's slots, and the rows that come to it meanwhile."""

    arrived: Arrived

    def __init__(self, slots: range, keys: Tensor, experts: int) -> None:
        self._slots = slots
        self._circle: Circle | None = None
        self._keys, self._order = keys[slots.start : slots.stop].sort(stable=True)
        self._back = _inverse(self._order)
        self._ends = torch.searchsorted(self._keys, torch.arange(experts, device=keys.device), right=True)
        self._regrouping: tuple[Tensor, Tensor] | None = None

    @property
    def counts(self) -> Tensor:
        return self._ends.diff(prepend=self._ends.new_zeros(1))

    def stay(self, sizes: Sequence[int]) -> None:
        self.arrived = Arrived(self._keys, self._ends.int(), 0, sizes)

    def travel(self, circle: Circle, own: range, sent: Sequence[int], coming: Tensor, read: np.ndarray) -> None:
        """`coming` counts the rows from each member for each of the `own` experts. `read` is its copy on the host."""
        self._circle, self._sent, self._received = circle, sent, read.sum(1).tolist()
        experts = torch.arange(len(own), device=coming.device).repeat(len(coming))
        keys = experts.repeat_interleave(coming.flatten(), output_size=int(read.sum())) if own else experts
        if len(own) > 1:
            keys, order = keys.sort(stable=True)
            self._regrouping = order, _inverse(order)
        self.arrived = Arrived(keys, coming.sum(0).cumsum(0).int(), own.start, read.sum(0).tolist())

    def dispatch(self, tokens: Tensor, repeats: int) -> Callable[[], Tensor]:
        """Each element of `tokens` serves `repeats` slots."""
        own = tokens[self._slots.start // repeats : self._slots.stop // repeats]
        rows = own.index_select(0, self._order // repeats if repeats > 1 else self._order)
        if self._circle is None:
            return lambda: rows
        arriving, regrouping = self._circle.send(rows, self._sent, self._received), self._regrouping
        return (lambda: arriving().index_select(0, regrouping[0])) if regrouping else arriving

    def collect(self, rows: Tensor, slots: Tensor) -> Callable[[], object]:
        """Starts to put each row into its place in `slots`. The function finishes that."""
        out = slots[self._slots.start : self._slots.stop]
        if self._circle is None:
            return lambda: torch.index_select(rows, 0, self._back, out=out)
        leaving = rows.index_select(0, self._regrouping[1]) if self._regrouping else rows
        arriving = self._circle.send(leaving, self._received, self._sent)
        return lambda: torch.index_select(arriving(), 0, self._back, out=out)


def route(
    choices: Tensor,
    per_token: int,
    count: int,
    homes: Sequence[range],
    circle: Circle | None,
    needs_sizes: bool,
) -> list[Round]:
    """`count` rounds. `homes` has each member's experts. The host reads the counts at most once."""
    keys, experts = choices.long(), sum(map(len, homes))
    if (in_order := list(itertools.chain(*homes))) != sorted(in_order):
        keys = _inverse(torch.tensor(in_order, device=keys.device))[keys]
    edges = [len(keys) // per_token * at // count * per_token for at in range(count + 1)]
    rounds = [Round(range(start, stop), keys, experts) for start, stop in itertools.pairwise(edges)]
    if circle is None:
        rounds[0].stay(rounds[0].counts.tolist() if needs_sizes else ())
        return rounds
    own, widths = homes[circle.place], list(map(len, homes))
    going = torch.stack([each.counts for each in rounds], 1)
    coming = circle.send(going, widths, [len(own)] * len(homes))()
    on_host = torch.cat([going, coming]).cpu().numpy()
    sent = np.array([part.sum(0) for part in np.split(on_host[:experts], np.cumsum(widths)[:-1])])
    for at, each in enumerate(rounds):
        shape = len(homes), len(own)
        each.travel(circle, own, sent[:, at].tolist(), coming[:, at].view(shape), on_host[experts:, at].reshape(shape))
    return rounds
