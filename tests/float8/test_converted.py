"""A model that torchao has converted to float8 gives torchao's own numbers."""

import pytest
import torch
from torch import nn

import autoparallel
from autoparallel import AutoParallel
from tests import models
from tests.float8.models import CLUSTER, Tagger, batch, converted
from tests.in_place.tools import check_as_ddp, planned_calls, sgd
from tests.parity import check_parity, whole

pytest.importorskip("torchao")
SWEEP = pytest.mark.sweep
RECIPES = [("tensorwise", True), ("rowwise", False)]
MORE_RECIPES = [("tensorwise", False), ("rowwise_with_gw_hp", False)]


def build(recipe, gathers, layers=1):
    return converted(Tagger(layers=layers), recipe, gathers), batch()


@pytest.mark.parametrize(
    ("shape", "recipe", "gathers", "layers", "seeds"),
    [
        ((3,), *RECIPES[1], 1, [0]),
        pytest.param((3,), *RECIPES[0], 1, range(3), marks=SWEEP),
        *(pytest.param((2, 2), *each, 2, range(4), marks=SWEEP) for each in (*RECIPES, *MORE_RECIPES)),
    ],
    ids=str,
)
def test_auto_parallel_equals_one_process(ranks, shape, recipe, gathers, layers, seeds):
    ranks.run(check_parity, shape, build, recipe, gathers, layers, seeds=seeds)


def _as_ddp(mesh, recipe, gathers):
    def own_batch():
        return batch(4, int(torch.randint(5, 9, ())))

    model = check_as_ddp(mesh, lambda: converted(Tagger(layers=1), recipe, gathers), own_batch, steps=2)
    assert planned_calls(model) == {"": 2}


@pytest.mark.parametrize(
    ("recipe", "gathers"), [RECIPES[0], *(pytest.param(*x, marks=SWEEP) for x in (RECIPES[1], *MORE_RECIPES))]
)
def test_parallelize_equals_ddp_on_padded_rows_of_other_lengths(ranks, recipe, gathers):
    ranks.run(_as_ddp, (3,), recipe, gathers)


def _llama_as_ddp(mesh, recipe):
    def own_batch():
        ids, labels = batch(2, int(torch.randint(6, 12, ())))
        return {"input_ids": ids, "labels": labels, "attention_mask": (labels >= 0).long()}

    model = check_as_ddp(mesh, lambda: converted(models.llama(num_hidden_layers=1)[0], recipe), own_batch, steps=2)
    assert planned_calls(model) == {"": 2}


@SWEEP
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_padded_llama_equals_ddp(ranks, recipe):
    ranks.run(_llama_as_ddp, (2,), recipe)


def _with_earlier_optimizer(mesh):
    model = converted(Tagger(layers=1), "tensorwise", gathers=True)
    optimizer, before = sgd(model), model.blocks[0].up.weight.detach() + 0
    autoparallel.parallelize(model, mesh)
    with autoparallel.eager(model):
        model(*batch()).backward()
    optimizer.step()
    assert not torch.equal(whole(model.blocks[0].up.weight), before)


def test_an_optimizer_that_holds_the_wrapped_weights_still_trains_them(ranks):
    ranks.run(_with_earlier_optimizer, (3,))


def _nan_on_one_rank(mesh):
    x = torch.ones(48, 16)
    x[-1, 0] = torch.nan
    with AutoParallel(
        converted(nn.Sequential(nn.Linear(16, 16)), "tensorwise"), lambda: x, mesh, cluster=CLUSTER
    ) as ap:
        module = ap.apply_placement()
    assert whole(module(x.chunk(3)[mesh.get_local_rank()])).isnan().all()


def test_a_nan_on_one_rank_reaches_every_scale(ranks):
    ranks.run(_nan_on_one_rank, (3,))


def test_microbatches_would_change_the_scales_and_are_refused():
    with pytest.raises(ValueError, match="microbatch"):
        autoparallel.plan(*build("tensorwise", False), (2,), microbatches=2)


def test_a_tie_that_torchao_has_broken_is_refused():
    model = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"1\.weight was tied to 0\.weight"):
        autoparallel.plan(converted(model, "tensorwise", gathers=True), torch.zeros(16).long(), (2,))
