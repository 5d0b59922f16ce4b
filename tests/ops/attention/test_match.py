"""Attention gets back `is_causal` and grouped queries, but only where they are provably what the model computes."""

import random

import pytest
import torch
import torch.nn.functional as F

from autoparallel.ir.kinds import ATTENTION, ATTENTION_BACKWARD
from tests import models
from tests.ir.graphs import workload_of


def attention_nodes(model, inputs):
    graph = workload_of(model, inputs).graph
    nodes = graph.of_kind(ATTENTION) + graph.of_kind(ATTENTION_BACKWARD)
    assert len(nodes) == 2
    return nodes


def verdict_of(node):
    return "kept" if node["mask"] is not None or "formula" in node.args else "causal" if node["is_causal"] else "open"


@pytest.mark.quick
def test_llama_attends_causally_to_unrepeated_keys():
    for node in attention_nodes(*models.llama(num_hidden_layers=1)):
        assert verdict_of(node) == "causal"
        assert (node["q"].shape[1], node["k"].shape[1], node["v"].shape[1]) == (4, 2, 2)


def ones():
    return torch.ones(6, 6, dtype=torch.bool)


def additive(allowed, hidden=-torch.inf):
    return torch.zeros(allowed.shape).masked_fill(~allowed, hidden)


MASKS = {
    "triangle": (lambda given: ones().tril(), "causal"),
    "compared positions": (lambda given: (torch.arange(6)[:, None] >= torch.arange(6)).expand(2, 1, 6, 6), "causal"),
    "lowest float": (lambda given: additive(ones().tril(), torch.finfo(torch.float32).min), "causal"),
    "nothing hidden": (lambda given: additive(ones()), "open"),
    "sliding window": (lambda given: ones().tril().triu(-2), "kept"),
    "one key ahead": (lambda given: ones().tril(1), "kept"),
    "finite penalty": (lambda given: additive(ones().tril(), -5.0), "kept"),
    "position bias": (lambda given: additive(ones().tril()) + torch.arange(6), "kept"),
    "causal in one row of the batch": (lambda given: torch.stack([ones().tril(), ones()])[:, None], "kept"),
    "padding": (lambda given: ones().tril() & given, "kept"),
    "random": (lambda given: ones().tril() | (torch.rand(6, 6) > 0.999), "kept"),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_mask_that_is_proved_causal_or_open_is_dropped(name):
    mask, verdict = MASKS[name]
    inputs = torch.randn(2, 2, 6, 4, requires_grad=True), ones()
    for node in attention_nodes(lambda q, given: F.scaled_dot_product_attention(q, q, q, mask(given)), inputs):
        assert verdict_of(node) == verdict


@pytest.mark.parametrize(
    ("repeat", "key_heads"),
    [
        (lambda k: k.repeat_interleave(2, 1), 2),
        (lambda k: k[:, :, None].expand(2, 2, 2, 6, 4).reshape(2, 4, 6, 4), 2),
        (lambda k: k[:, None].expand(2, 2, 2, 6, 4).reshape(2, 4, 6, 4), 4),
        (lambda k: k.repeat(1, 2, 1, 1), 4),
    ],
    ids=["interleaved", "expanded", "expanded outside the heads", "tiled"],
)
def test_only_heads_repeated_side_by_side_become_groups(repeat, key_heads):
    inputs = [torch.randn(2, heads, 6, 4, requires_grad=True) for heads in (4, 2, 2)]
    for node in attention_nodes(lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)), tuple(inputs)):
        assert node["k"].shape[1] == key_heads


def positions(length):
    return torch.arange(length)[:, None], torch.arange(length)


LONG_MASKS = {
    "triangle": (lambda n, i, j: torch.ones(n, n, dtype=torch.bool).tril(), "causal"),
    "filled above": (lambda n, i, j: torch.full((n, n), -torch.inf).triu(1)[None, None], "causal"),
    "distances": (lambda n, i, j: (i - j >= 0) & (j > i - n), "causal"),
    "a window one short": (lambda n, i, j: (i - j >= 0) & (j > i - n + 1), "kept"),
    "one hole": (lambda n, i, j: (j <= i) & ~((i == n - 5) & (j == n // 3)), "kept"),
    "one hidden diagonal": (lambda n, i, j: (j <= i) & (i - j != 77), "kept"),
    "nothing hidden": (lambda n, i, j: j < i + n, "open"),
}


@pytest.mark.parametrize("name", LONG_MASKS)
def test_a_mask_of_a_million_tokens_is_judged_exactly(name):
    (mask, verdict), length = LONG_MASKS[name], 1 << 20

    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, mask(length, *positions(length)))

    for node in attention_nodes(attend, (torch.empty(1, 1, length, 4, device="meta", requires_grad=True),)):
        assert verdict_of(node) == verdict


def test_llama_is_causal_on_many_rows_of_a_million_tokens():
    model, _ = models.llama(num_hidden_layers=1)
    for node in attention_nodes(model, (torch.empty(512, 1 << 20, dtype=torch.long, device="meta"),)):
        assert verdict_of(node) == "causal"


def random_mask(rng, depth=2):
    """Mostly built so that it is causal, or nearly."""
    i, j = positions(12)
    if depth:
        return rng.choice([torch.logical_and, torch.logical_or])(*(random_mask(rng, depth - 1) for _ in range(2)))
    shift = rng.choice([0, 0, 0, 1, -1, 10, 11, 12])
    return rng.choice(
        [
            lambda: j <= i + shift,
            lambda: i - j >= -shift,
            lambda: j - i != shift + 1,
            lambda: -j + shift >= -i,
            lambda: (i - j).abs() <= shift,
            lambda: torch.ones(12, 12, dtype=torch.bool).tril(shift),
            lambda: ~torch.ones(12, 12, dtype=torch.bool).triu(shift + 1),
            lambda: (j // 2 <= i // 2) & (j != shift + 11),
            lambda: (j >= shift).long() == (i >= shift).long(),
        ]
    )()


def test_the_proof_agrees_with_the_whole_mask():
    verdicts, q = set(), torch.randn(1, 1, 12, 4, requires_grad=True)
    for seed in range(120):
        whole = random_mask(random.Random(seed))
        expected = bool(whole.all()), torch.equal(whole, torch.ones_like(whole).tril())
        attend = lambda q: F.scaled_dot_product_attention(q, q, q, random_mask(random.Random(seed)))  # noqa: B023, E731
        node, _ = attention_nodes(attend, (q,))
        assert (verdict_of(node) == "open", verdict_of(node) == "causal") == expected, seed
        verdicts.add(expected)
    assert len(verdicts) == 3
