"""Blocks show each listed query exactly the listed keys that the mask shows it, and rows are dealt out evenly."""

import random

import numpy as np
import pytest
import torch

from autoparallel.ops.attention.blocks import ALL, blocks_by_row
from autoparallel.ops.attention.formula import CAUSAL, Comparison, Flag, Mask, all_of, any_of
from autoparallel.passes.unpadding.balance import deal
from autoparallel.passes.unpadding.lists import bucket

ROWS, LENGTH = 3, 14
_DOCUMENTS = all_of(Comparison("le", 2, 3), Comparison("ge", 2, 3))
TERMS = {
    "causal": CAUSAL,
    "keys": Flag(0),
    "queries": Flag(1),
    "window": Comparison("gt", offset=-4),
    "ahead": Comparison("le", offset=2),
    "documents": _DOCUMENTS,
    "positions": Comparison("le", 4, 5),
    "or": any_of(CAUSAL, Flag(0)),
}


def _mask(names, draw):
    edges = torch.tensor([sorted(draw.sample(range(LENGTH + 1), 2)) for _ in range(ROWS)])
    real = (torch.arange(LENGTH) >= edges[:, :1]) & (torch.arange(LENGTH) < edges[:, 1:])
    documents = (torch.arange(LENGTH) >= edges[..., None]).sum(1)
    positions = torch.arange(LENGTH) - torch.nn.functional.pad(edges, (1, 0)).gather(1, documents)
    vectors = [x.view(ROWS, 1, *shape) for x in (real, documents, positions) for shape in ((1, -1), (-1, 1))]
    return Mask(all_of(*map(TERMS.get, names)), vectors, LENGTH, LENGTH, torch.device("cpu"))


def _shown(blocks, queries, keys):
    seen = np.zeros((queries, keys), bool)
    for block in blocks:
        ahead = np.array(block.keys)[None] - np.array(block.queries)[:, None]
        band = ((block.left == ALL) | (ahead >= -block.left)) & ((block.right == ALL) | (ahead <= block.right))
        own = band if block.bias is None else block.bias[0, 0].numpy()
        seen[block.queries.start : block.queries.stop, block.keys.start : block.keys.stop] = own
    return seen


@pytest.mark.parametrize("is_self", [True, False])
def test_blocks_equal_the_mask_on_any_lists(is_self):
    for seed in range(300):
        draw, generator = random.Random(seed), np.random.default_rng(seed)
        mask = _mask(draw.sample(list(TERMS), draw.randint(1, 3)), draw)
        queries, others = generator.random((2, ROWS, LENGTH)) < draw.choice([0.1, 0.8, 1.0])
        keys, whole = queries if is_self else others, mask.evaluate().expand(ROWS, 1, LENGTH, LENGTH)[:, 0].numpy()
        for row, blocks in enumerate(blocks_by_row(mask, queries, keys, is_self)):
            expected = whole[row][queries[row]][:, keys[row]]
            assert (_shown(blocks, *expected.shape) == expected).all(), seed
            assert [query for block in blocks for query in block.queries] == list(range(len(expected)))


@pytest.mark.parametrize("names", [("causal", "keys"), ("documents", "positions"), ("causal", "window", "documents")])
def test_usual_masks_need_no_bias(names):
    listed = np.ones((ROWS, LENGTH), bool)
    rows = blocks_by_row(_mask(names, random.Random(0)), listed, listed, True)
    assert all(block.bias is None for row in rows for block in row)


def test_the_heaviest_rank_gives_rows_away_unless_that_gains_nothing():
    assert deal([[8, 6, 0], [1, 1]]) == [[0, 1, 0], [1, 1]]
    assert deal([[8], [1, 1]]) is None


def test_buckets_waste_under_a_twentieth():
    assert all(count <= bucket(count) < 1.05 * count for count in range(160, 20000))
