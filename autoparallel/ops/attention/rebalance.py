"""Even out attention's work between ranks that each hold a run of the queries, and all the keys.

Any rank can compute attention for any query. So ranks with more work than the average send their last queries to ranks
with less.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoparallel.ops.attention.tiles import BIASED, OPEN, TRIANGLE, Tile

# Each rank's queries are cut into at least this many grains, where it has that many queries. Only whole grains move, so
# that few sizes occur.
_GRAINS = 64
_EVEN_ENOUGH = 1.03


class QueryMove(NamedTuple):
    sender: int
    receiver: int
    queries: range


def causal_tiles(rows: int, queries: int, keys: int) -> tuple[Tile, ...]:
    side = min(queries, keys)
    tiles = (
        Tile(TRIANGLE, range(side), range(side), range(rows)),
        Tile(OPEN, range(side, queries), range(keys), range(rows)),
    )
    return tiles[: 1 + (queries > side)]


def clipped(tiles: Sequence[Tile], queries: range) -> list[Tile]:
    """Return the parts of `tiles` that cover `queries`. Part of a triangle is a rectangle and a smaller triangle."""
    found = []
    for tile in tiles:
        own = range(max(tile.queries.start, queries.start), min(tile.queries.stop, queries.stop))
        if tile.kind == TRIANGLE:
            found += [
                Tile(OPEN, own, range(tile.keys.start, own.start), tile.rows),
                Tile(TRIANGLE, own, own, tile.rows),
            ]
        else:
            found.append(tile._replace(queries=own))
    return [tile for tile in found if tile.queries and tile.keys]


def kept(held: range, rank: int, moves: Sequence[QueryMove]) -> range:
    return range(held.start, min((move.queries.start for move in moves if move.sender == rank), default=held.stop))


def _work_before(edges: np.ndarray, tiles: Sequence[Tile], biased_speed: float) -> np.ndarray:
    """Return, for each edge, the work of all the queries before it, in scores."""
    work = np.zeros(len(edges))
    for tile in tiles:
        count = np.clip(edges - tile.queries.start, 0, len(tile.queries))
        keys = (count + 1) / 2 if tile.kind == TRIANGLE else len(tile.keys)
        work += len(tile.rows) * count * keys / (biased_speed if tile.kind == BIASED else 1)
    return work


@functools.lru_cache(maxsize=256)
def query_moves(tiles: tuple[Tile, ...], held: tuple[range, ...], biased_speed: float) -> tuple[QueryMove, ...]:
    """Return the moves of queries that even out the ranks' work. `held` has each rank's queries.

    A sender's moves are in the order of both their queries and their receivers.
    """
    grain = 1 << max(0, (max(map(len, held)) // _GRAINS).bit_length() - 1)
    edges = [np.array([*own[::grain], own.stop]) for own in held]
    sums = np.split(_work_before(np.concatenate(edges), tiles, biased_speed), np.cumsum(list(map(len, edges)))[:-1])
    loads = np.array([each[-1] - each[0] for each in sums])
    if loads.max() <= _EVEN_ENOUGH * loads.mean():
        return ()
    spare = []
    for rank in map(int, np.flatnonzero(loads > loads.mean())[::-1]):
        first = int(abs(sums[rank] - sums[rank][0] - loads.mean()).argmin())
        grains = zip(itertools.pairwise(edges[rank][first:].tolist()), np.diff(sums[rank][first:]), strict=True)
        spare += [(rank, start, stop, work) for (start, stop), work in grains]
    works, room = np.array([work for *_, work in spare]), np.maximum(loads.mean() - loads, 0)
    takers = np.flatnonzero(room)
    bounds = room[takers].cumsum() * works.sum() / room.sum()
    chosen = takers[np.searchsorted(bounds[:-1], works.cumsum() - works / 2)].tolist()
    moves = []
    for (sender, receiver), pairs in itertools.groupby(
        zip(spare, chosen, strict=True), lambda pair: (pair[0][0], pair[1])
    ):
        run = [each for each, _ in pairs]
        moves.append(QueryMove(sender, receiver, range(run[0][1], run[-1][2])))
    return tuple(sorted(moves, key=lambda move: move[:2]))
