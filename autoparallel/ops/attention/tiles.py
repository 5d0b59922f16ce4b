"""Cover what a mask shows with a few rectangular tiles, each of which is one call of an ordinary kernel.

Their edges lie on a grid. cuDNN builds a kernel for each size, so it gets only the parts that have one of a few sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoparallel.cost.kernels import BIASED_SPEED
from autoparallel.ops.attention.formula import CAUSAL, Comparison, Formula, bounds_of, has_documents, terms_of
from autoparallel.ops.attention.survey import AS_CAUSAL, EVERYTHING, HIDDEN, SEEN

OPEN, TRIANGLE, BIASED = "open", "triangle", "biased"
_SQUARES_ACROSS, _LARGEST_SIDE = 64, 4096
_REGULAR_SIZES = 16
DOCUMENTS = (1, 2, 4, 8, 16, 32)  # a plan is priced for the slowest of these counts of equal documents in a row


class Pace(NamedTuple):
    """The costs by which tilings are compared on one kind of device, in units of one attention score."""

    least_side: int
    biased_speed: float
    call_scores: float  # the fixed cost of a tile, in scores
    merge_keys: int  # merging a tile's results costs each query as much as this many more keys
    bias_scores: float = 0.0  # the cost of making one element of a bias
    longest_whole: int = 0  # up to this length, reading the mask costs more than tiles save


CPU = Pace(32, 1.0, 3e4, 30, 0.5, 32)
GPU = Pace(512, 1.0, 1e7, 100, 1.5, 512)
TENSOR_CORES = Pace(512, BIASED_SPEED, 1e8, 1200, 14.0, 2048)


class Tile(NamedTuple):
    kind: str
    queries: range
    keys: range
    rows: range = range(1)


@dataclass(frozen=True)
class Scores:
    """The sizes of one rank's attention call, with the methods that choose its tiles."""

    rows: int
    heads: int
    queries: int
    keys: int
    pace: Pace

    @property
    def side(self) -> int:
        even = 1 << ((max(self.queries, self.keys) - 1) // _SQUARES_ACROSS).bit_length()
        return min(max(even, self.pace.least_side), _LARGEST_SIDE)

    @property
    def largest_bias(self) -> int:
        """The most elements that a tile's bias may have for one row of the batch."""
        return min(max(self.side**2, self.queries * self.keys // 4), _LARGEST_SIDE**2)

    def is_one_call(self, formula: Formula, is_keyed: bool) -> bool:
        """Return whether tiles cannot pay, so that the mask need not be read.

        `is_keyed` says that the mask hides the same keys from every query, apart from being causal.
        """
        if max(self.queries, self.keys) <= self.pace.longest_whole:
            return True
        share = 0.5 if CAUSAL in terms_of(formula) else 1.0
        whole = self.rows * self.heads * self.queries * self.keys * share / self.pace.biased_speed
        return is_keyed and whole <= self._cost(self.typical_tiles(formula)[0]) + 2 * self.pace.call_scores

    def tiles(self, squares: np.ndarray) -> tuple[Tile, ...]:
        """Return the fastest tiles for a mask's survey.

        The batch's rows are tiled together or apart, and on the survey's grid or a coarser one.
        """
        return _tiles(self, squares.tobytes(), squares.shape)

    def typical_tiles(self, formula: Formula) -> list[tuple[Tile, ...]]:
        """Return the tiles of each batch that plans price: rows padded at both ends, or rows of several documents."""
        return _typical_tiles(self, formula)

    def regular_part(self, tile: Tile) -> tuple[list[Tile], list[Tile]]:
        """Split an unbiased tile into at most one tile whose sides have one of a few sizes, and the rest.

        Those sizes are the multiples of about a sixteenth of the length, and the length minus such a multiple.
        """
        unit = max(self.side, 1 << ((max(self.queries, self.keys) - 1) // _REGULAR_SIZES).bit_length())
        (kind, queries, keys, rows), lengths = tile, (self.queries, self.keys)
        down, across = (
            len(span) if len(span) % unit == length % unit else len(span) // unit * unit
            for span, length in zip((queries, keys), lengths, strict=True)
        )
        if not (down and across) or (kind == TRIANGLE and down != across):
            return [], [tile]
        beside = Tile(kind, queries[down:] if kind == TRIANGLE else queries, keys[across:], rows)
        below = Tile(OPEN, queries[down:], keys[:across], rows)
        rest = [each for each in (beside, below) if each.queries and each.keys]
        return [Tile(kind, queries[:down], keys[:across], rows)], rest

    def _cost(self, tiles: tuple[Tile, ...]) -> float:
        pace, heads = self.pace, self.heads
        per_key = {OPEN: heads, TRIANGLE: heads / 2, BIASED: heads / pace.biased_speed + pace.bias_scores}
        return sum(
            len(tile.rows) * len(tile.queries) * (len(tile.keys) * per_key[tile.kind] + heads * pace.merge_keys)
            + pace.call_scores
            for tile in tiles
        )

    def _cheapest(self, squares: np.ndarray, rows: range) -> tuple[Tile, ...]:
        coverings = _coverings(squares.tobytes(), squares.shape, self.queries, self.keys, self.side, self.largest_bias)
        return min((tuple(tile._replace(rows=rows) for tile in tiles) for tiles in coverings), key=self._cost)

    def _together_or_apart(self, together: np.ndarray, apart: list[np.ndarray]) -> tuple[Tile, ...]:
        by_row = tuple(tile for at, row in enumerate(apart) for tile in self._cheapest(row, range(at, at + 1)))
        return min([self._cheapest(together, range(self.rows)), *[by_row] * bool(apart)], key=self._cost)


@functools.lru_cache(maxsize=16)  # every layer asks about the same few masks
def _tiles(scores: Scores, data: bytes, shape: tuple[int, ...]) -> tuple[Tile, ...]:
    squares = np.frombuffer(data, np.uint8).reshape(shape)
    return scores._together_or_apart(np.bitwise_and.reduce(squares), list(squares) if len(squares) > 1 else [])


@functools.lru_cache(maxsize=1024)
def _typical_tiles(scores: Scores, formula: Formula) -> list[tuple[Tile, ...]]:
    bounds = bounds_of(formula)
    squares = _band(bounds, scores)
    if bounds == list(terms_of(formula)) and all(term.is_positional for term in bounds):
        return [scores._cheapest(squares, range(scores.rows))]
    is_packed = has_documents(formula)
    down, across = np.indices(squares.shape)
    unknown, batches = np.where(squares & HIDDEN, squares, np.uint8(0)), []
    for documents in DOCUMENTS if is_packed else (1,):
        length = max(1, -(-max(squares.shape) // documents))
        apart = np.where((down == len(squares) - 1) | (across % length == 0), unknown, squares)
        if documents > 1:
            apart = np.where(down % length == 0, unknown, apart)
            apart[(across < (down - 1) // length * length) | (down < (across - 1) // length * length)] = HIDDEN
        # The rows' documents end in different places, so together they have no square that is surely seen.
        together = np.where(abs(down - across) > 3 * length, np.uint8(HIDDEN), unknown) if is_packed else unknown
        batches.append(scores._together_or_apart(together, [apart] * scores.rows))
    return batches


def _band(bounds: list[Comparison], scores: Scores) -> np.ndarray:
    """Return the survey of a mask that has these bounds on positions.

    Vectors that bound the keys from above count as positions.
    """
    is_square, side = scores.queries == scores.keys, scores.side
    upper = [b.offset for b in bounds if b.relation in ("le", "lt") and (b.is_positional or is_square)]
    lower = [b.offset + (b.relation == "gt") for b in bounds if b.relation in ("ge", "gt") and b.is_positional]
    low, high = max(lower, default=-math.inf), min(upper, default=math.inf)
    down, across = np.indices((-(-scores.queries // side), -(-scores.keys // side)))
    least, greatest = ((across - down) * side + reach for reach in (1 - side, side - 1))
    seen, hidden = (low <= least) & (greatest <= high), (greatest < low) | (high < least)
    as_causal = np.select([across < down, across > down], [seen, hidden], (low <= least) & (high == 0)) & is_square
    return (seen * SEEN + hidden * HIDDEN + as_causal * AS_CAUSAL).astype(np.uint8)


@functools.lru_cache(maxsize=1024)
def _coverings(
    data: bytes, shape: tuple[int, ...], queries: int, keys: int, side: int, largest_bias: int
) -> list[tuple[Tile, ...]]:
    """Return one tiling for the grid, and one for each coarser grid whose squares are small enough for a bias."""
    squares, found = np.frombuffer(data, np.uint8).reshape(shape), []
    while side**2 <= largest_bias:
        found.append(
            tuple(
                Tile(kind, range(queries)[top * side : bottom * side], range(keys)[left * side : right * side])
                for kind, top, bottom, left, right in _rectangles(squares, largest_bias // side**2)
            )
        )
        even = np.pad(squares, [(0, size % 2) for size in squares.shape], constant_values=EVERYTHING)
        squares, side = even[::2, ::2] & even[1::2, ::2] & even[::2, 1::2] & even[1::2, 1::2], 2 * side
    return found


def _rectangles(squares: np.ndarray, most_biased: int) -> Iterator[tuple[str, int, int, int, int]]:
    """Yield tiles as (kind, top, bottom, left, right), counted in squares.

    Triangles along the diagonal come first. Then each square that is left starts the widest rectangle, made as tall as
    it can be.
    """
    left_over = np.where(squares & HIDDEN, "", np.where(squares & SEEN, OPEN, BIASED))
    start = 0
    while start < min(squares.shape):
        end = start
        while end < min(squares.shape) and (squares[end, start : end + 1] & AS_CAUSAL).all():
            left_over[end, start : end + 1] = ""
            end += 1
        if end > start:
            yield TRIANGLE, start, end, start, end
        start = max(end, start + 1)
    for top, row in enumerate(left_over):
        while len(starts := np.flatnonzero(row != "")):
            left, kind = int(starts[0]), str(row[starts[0]])
            room = most_biased if kind == BIASED else squares.size
            right = left + min(_leading(row[left:] == kind), room)
            bottom = top + min(_leading((left_over[top:, left:right] == kind).all(1)), room // (right - left))
            left_over[top:bottom, left:right] = ""
            yield kind, top, bottom, left, right


def _leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
