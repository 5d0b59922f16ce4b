"""Attention gets back `is_causal` and grouped queries, but only where they are provably what the model computes."""

import pytest
import torch
import torch.nn.functional as F

from autoparallel.graph.restore_attention import ATTENTION, ATTENTION_BACKWARD
from tests import models
from tests.graph.graphs import workload_of


def attention_nodes(model, inputs):
    graph = workload_of(model, inputs).graph
    nodes = graph.of_kind(ATTENTION) + graph.of_kind(ATTENTION_BACKWARD)
    assert len(nodes) == 2
    return nodes


@pytest.mark.quick
def test_llama_attends_causally_to_unrepeated_keys():
    for node in attention_nodes(*models.llama(num_hidden_layers=1)):
        assert (node["mask"], node["is_causal"]) == (None, True)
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
        assert (node["mask"] is not None, node["is_causal"]) == (verdict == "kept", verdict == "causal")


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
