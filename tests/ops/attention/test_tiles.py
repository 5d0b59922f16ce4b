"""Tiles cover what a mask shows exactly once, and a plan's price covers the tiles that real batches get."""

import pytest
import torch

from autoparallel.cost.cluster import PRESETS
from autoparallel.cost.kernels import Attention
from autoparallel.ops.attention.cost import Masked, masked_seconds, tiled_seconds
from autoparallel.ops.attention.formula import CAUSAL, Comparison, Flag, Mask, all_of, any_of
from autoparallel.ops.attention.survey import survey
from autoparallel.ops.attention.tiles import BIASED, OPEN, TENSOR_CORES, TRIANGLE, Pace, Scores, Tile
from tests.ops.attention import samples

CPU, H100 = torch.device("cpu"), PRESETS["h100"]
PADDED = all_of(CAUSAL, Flag(0))
PACKED = all_of(Comparison("le", 1, 2), Comparison("le", 3, 4), Comparison("ge", 3, 4))
FORMULAS = {
    "padded": PADDED,
    "padded, both ways": Flag(0),
    "window": all_of(PADDED, Comparison("gt", offset=-4096)),
    "packed": PACKED,
    "packed window": all_of(PACKED, Comparison("gt", 1, 2, -4096)),
}


def mask_of(formula, pad, ids):
    within = samples.position_ids(ids)
    vectors = [samples.keys(pad), *(side(x) for x in (within, ids) for side in (samples.keys, samples.queries))]
    return Mask(formula, vectors, pad.shape[1], pad.shape[1], CPU)


def tiles_of(mask, scores):
    return scores.tiles(survey(mask, scores.side).numpy())


@pytest.mark.parametrize("length", [33, 64, 150])
@pytest.mark.parametrize(
    "formula",
    [PADDED, PACKED, all_of(CAUSAL, Comparison("gt", offset=-40)), any_of(PACKED, Flag(0, True))],
    ids=["padded", "packed", "window", "either"],
)
def test_each_score_that_shows_is_in_one_tile(formula, length):
    for seed in range(10):
        mask = mask_of(formula, samples.paddings(length, seed), samples.documents(5, length, seed % 4, seed))
        shown = mask.evaluate().expand(5, 1, length, length)[:, 0]
        scores, counts = Scores(5, 1, length, length, Pace(8, 0.3, 40 * seed, 0)), torch.zeros(shown.shape)
        for tile in tiles_of(mask, scores):
            where = tuple(slice(span.start, span.stop) for span in (tile.rows, tile.queries, tile.keys))
            ones = torch.ones(len(tile.queries), len(tile.keys))
            counts[where] += {OPEN: ones, TRIANGLE: ones.tril(), BIASED: shown[where]}[tile.kind]
            assert tile.kind != BIASED or ones.numel() <= length**2 / 4
        assert torch.equal(counts, shown.float())


def test_a_padded_row_is_a_triangle_a_rectangle_and_a_strip():
    length, at = 1 << 15, torch.arange(1 << 15)[None]
    scores = Scores(1, 32, length, length, TENSOR_CORES)
    assert tiles_of(mask_of(PADDED, at >= 0, at * 0), scores) == (Tile(TRIANGLE, range(length), range(length)),)
    assert set(tiles_of(mask_of(PADDED, at < 20_000, at * 0), scores)) == {
        Tile(TRIANGLE, range(19_968), range(19_968)),
        Tile(OPEN, range(19_968, length), range(19_968)),
        Tile(BIASED, range(19_968, length), range(19_968, 20_480)),
    }


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("rows", "heads"), [(1, 32), (8, 4)])
@pytest.mark.parametrize("name", FORMULAS)
def test_the_price_covers_the_tiles_of_real_batches(name, rows, heads, backward):
    length, formula = 1 << 15, FORMULAS[name]
    scores, at = Scores(rows, heads, length, length, TENSOR_CORES), torch.arange(length)
    call = Attention(rows * heads * length, length, 128, 2, name != "padded, both ways", backward)
    masked = Masked(scores, heads // 4, formula, name.startswith("padded"), call)
    shares = []
    for seed, per_row in enumerate([0, 1, 1, 2, 4, 16, 64, 512]):
        ends = torch.randint(length, (rows, 1), generator=torch.Generator().manual_seed(seed))
        pad = at < ends if seed % 2 else at >= ends // (1 + seed**2)
        chosen = tiles_of(mask_of(formula, pad, samples.documents(rows, length, per_row, seed)), scores)
        shares.append(tiled_seconds(masked, chosen, H100) / masked_seconds(masked, H100))
    assert sum(shares) / len(shares) < 1 and 0.45 < max(shares) < 1.3
    assert max(shares) <= 1 or rows > 1 or "window" in name
