"""A mask is read as a formula only where the formula gives the same attention, for any data."""

import random

import pytest
import torch
import torch.nn.functional as F

from autoparallel.ir.kinds import ATTENTION, ATTENTION_BACKWARD
from tests.ir.graphs import workload_of
from tests.models import Function
from tests.ops.attention import samples
from tests.parity import as_inputs, assert_same, by_batch, mapped, step
from tests.runtime.tools import parallel

MASKS = samples.STRUCTURED | samples.DENSE


def attending(mask, length=100, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    tensors = (torch.randn(5, 2, length, 8, dtype=dtype, requires_grad=True) for _ in range(3))
    model = Function(lambda q, k, v, pad, ids: F.scaled_dot_product_attention(q, k, v, mask(pad, ids)))
    return model, (*tensors, samples.paddings(length, seed), samples.documents(5, length, 3, seed))


def has_matrix(graph, length):
    return any(value.shape[-2:] == (length, length) for node in graph.nodes for value in node.values)


@pytest.mark.parametrize("name", MASKS)
def test_a_structured_mask_leaves_no_matrix_in_the_graph(name):
    graph = workload_of(*attending(MASKS[name])).graph
    assert has_matrix(graph, 100) == (name in samples.DENSE)
    for node in graph.of_kind(ATTENTION) + graph.of_kind(ATTENTION_BACKWARD):
        assert ("formula" in node.args) == (node["mask"] is None) == (name in samples.STRUCTURED)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["padded", "window", "packed", "packed window"])
def test_the_masks_of_transformers_are_structured(kind):
    assert not has_matrix(workload_of(*samples.decoder(kind)).graph, 100)


def _equals_torch(mesh, mask, length, dtype=torch.float32):
    """The module is made for one batch, and called with others."""
    module = parallel(*attending(mask, length, 0, dtype), mesh)
    for seed in (1, 2):
        model, inputs = attending(mask, length, seed, dtype)
        actual = step(module, mapped(as_inputs(inputs), lambda tensor: by_batch(tensor, mesh)))
        assert_same(actual, step(model, as_inputs(inputs)), note=f"seed {seed}")


def _named(mesh, name):
    for length in (20, 97):
        _equals_torch(mesh, MASKS[name], length)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "causal and padded")) for name in MASKS]
)
def test_attention_equals_torch(ranks, name):
    ranks.run(_named, (1,), name)


def random_mask(rng, pad, ids, depth=2):
    if depth:
        left, right = (random_mask(rng, pad, ids, depth - 1) for _ in range(2))
        return rng.choice([left & right, left & right, left | right, ~left & right, torch.where(left, right, ~right)])
    (i, j), shift = samples.positions(pad), rng.choice([0, 0, 0, 1, -1, 31, -32, 50])
    relation = rng.choice([torch.le, torch.le, torch.lt, torch.ge, torch.gt, torch.eq, torch.ne])
    within = ids * 0 + j - (ids > 0) * 40
    return rng.choice(
        [
            lambda: relation(j, i + shift),
            lambda: relation(i - j, shift),
            lambda: relation(-(j - i) + 3, shift),
            lambda: relation(samples.keys(ids), samples.queries(ids)),
            lambda: relation(samples.keys(within), samples.queries(within) + shift),
            lambda: relation(samples.queries(within), j),
            lambda: samples.keys(pad),
            lambda: samples.queries(pad),
            lambda: samples.triangle(pad).triu(-abs(shift)),
        ]
    )().expand(5, 1, pad.shape[1], pad.shape[1])


def _random(mesh, seeds):
    """In float64: where no query sees two keys, the gradients of queries and keys are nothing but rounding."""
    for seed in seeds:

        def mask(pad, ids, seed=seed):
            return random_mask(random.Random(seed), pad, ids)

        _equals_torch(mesh, mask, 64 + 11 * (seed % 9), torch.float64)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.sweep)], ids=str)
def test_random_masks_equal_torch(ranks, seeds):
    ranks.run(_random, (1,), seeds)
