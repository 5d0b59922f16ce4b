"""What the proof knows about one value: where its added entries lie, and what they can be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.ranges import LARGE, Range, between
from autoparallel.ops.stretches import Stretch
from compat.capture.growth import HUGE

# A corner selects entries of a value by one flag per padded stretch: True for the added entries, False for the real.
Corner: TypeAlias = tuple[bool, ...]


class UnprovedError(Exception):
    """Padding may change the model's results."""


def describe(node: Node, effect: str) -> str:
    return f"{node.kind} in {'the backward of ' * node.backward}{node.module or 'the model'} ({node.source}) {effect}"


def unproved(node: Node, effect: str) -> UnprovedError:
    return UnprovedError(describe(node, effect))


def is_padded(size: int) -> bool:
    """Return whether a size grows with the padded dimension, which has `HUGE` entries in the graph of the proof."""
    return size > HUGE // 2


class Positions(NamedTuple):
    """A value that equals `start` plus its index in each padded stretch times that stretch's step, as `arange` does."""

    steps: tuple[int, ...]
    start: float

    def range_in(self, stretches: Sequence[Stretch], corner: Corner) -> Range:
        """Return the range in one corner. In a difference of two positions, an added one comes after a real one."""
        low = self.start if min(self.steps, default=0) >= 0 else -LARGE
        high = self.start if max(self.steps, default=0) <= 0 else LARGE
        if sorted(filter(None, self.steps)) == [-1, 1]:
            plus, minus = self.steps.index(1), self.steps.index(-1)
            gap = self.start + (stretches[plus].size - stretches[minus].size)
            if corner[plus] != corner[minus]:
                low, high = (gap + 1, LARGE) if corner[plus] else (-LARGE, gap - 1)
        return between(low, high)


class Facts(NamedTuple):
    """What is known of a value in the padded model: its padded stretches, and its range in each corner.

    The entries that are real in every stretch equal those of the model without padding.
    """

    stretches: tuple[Stretch, ...]
    ranges: dict[Corner, Range]
    positions: Positions | None = None
    tail: int = 0  # how many real entries were appended behind the added ones, in the last stretch
    # Whether it holds indices that padding shifts. They still point at the same entries, but may only be used to index.
    is_shifted: bool = False
    points_past: int = 0  # the `tail` of what such indices point into, if that is why they shift
    repeated: frozenset[Stretch] = frozenset()  # the stretches along which the value does not vary

    @property
    def repeating(self) -> Collection[Stretch]:
        return self.stretches if self.uniform else self.repeated

    def without(self, repeating: Collection[Stretch]) -> Facts:
        """Return the facts with some stretches left out, along which the value does not vary."""
        kept = [at for at, stretch in enumerate(self.stretches) if stretch not in repeating]
        if len(kept) == len(self.stretches):
            return self
        ranges = {tuple(corner[at] for at in kept): each for corner, each in reversed(self.ranges.items())}
        positions = self.positions and Positions(tuple(self.positions.steps[at] for at in kept), self.positions.start)
        tail = self.tail if len(self.stretches) - 1 in kept else 0
        return self._replace(
            stretches=tuple(self.stretches[at] for at in kept), ranges=ranges, positions=positions, tail=tail
        )

    @property
    def real(self) -> Range:
        return self.ranges[(False,) * len(self.stretches)]

    @property
    def uniform(self) -> bool:
        """Whether all the value's entries are one known number."""
        return all(each.equals(self.real.low) for each in self.ranges.values())


def corners(count: int) -> list[Corner]:
    return list(itertools.product((False, True), repeat=count))


def facts_of(stretches: Sequence[Stretch], range_in: Callable[[Corner], Range]) -> Facts:
    return Facts(tuple(stretches), {corner: range_in(corner) for corner in corners(len(stretches))})


def new_stretches(value: Value, taken: Sequence[Stretch] = ()) -> list[Stretch]:
    """Return stretches for the padded dimensions not in `taken`. The value is constant along them, so any fit."""
    found = []
    for dim, size in enumerate(value.shape):
        if is_padded(size) and all(stretch.dim != dim for stretch in taken):
            count = round(size / HUGE)
            found.append(Stretch(dim, 1, size if size % count else size // count))
    return found


def filled(value: Value, entries: Range) -> Facts:
    return facts_of(new_stretches(value), lambda corner: entries)
