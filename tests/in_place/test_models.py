"""Stock models that cannot be captured whole train as under DDP."""

import pytest

from autoparallel import plan_of
from tests.in_place import stock
from tests.in_place.tools import check_as_ddp, planned_calls

STEPS = 4


def train(mesh, name):
    model = check_as_ddp(mesh, *getattr(stock, name)(), STEPS)
    plan = plan_of(model)
    return planned_calls(model), sorted(plan.regions), plan.python


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("llava", marks=pytest.mark.quick),
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("gemma3", "qwen2_5_vl")),
    ],
)
def test_the_language_model_is_a_region_though_one_rank_has_no_image(ranks, name):
    for calls, regions, python in ranks.run(train, (2,), name):
        assert calls["model.language_model"] == STEPS
        assert "model.language_model" in regions
        assert "" in python


@pytest.mark.parametrize(
    "name",
    [
        "graph_network",
        "early_exit",
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("wav2vec2", "longformer")),
    ],
)
def test_a_model_that_branches_on_values_runs_as_python(ranks, name):
    for _, _, python in ranks.run(train, (2,), name):
        assert "depends on a tensor's value" in python[""]


@pytest.mark.parametrize("name", ["llama", pytest.param("unet", marks=pytest.mark.sweep), "flux_with_lora"])
def test_a_model_that_can_be_captured_is_one_graph_whatever_the_ranks_sizes(ranks, name):
    assert ranks.run(train, (2,), name) == [({"": STEPS}, [], {})] * 2


@pytest.mark.parametrize("shape", [(1,), (3,), pytest.param((2, 2), marks=pytest.mark.quick), (4, 1)])
def test_any_mesh(ranks, shape):
    ranks.run(train, shape, "early_exit")
