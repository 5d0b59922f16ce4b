"""A mesh's only axis may serve two factors, and users still see one axis."""

from dataclasses import replace

import pytest
import torch

from autoparallel import AutoParallel, Plan, auto_parallel, plan
from autoparallel.runtime.module import runner_of
from tests import models
from tests.parity import as_inputs, assert_same, by_batch, mapped, step
from tests.report.plans import plan_stack


def test_one_axis_over_several_nodes_does_as_well_as_two(tmp_path):
    options = {"batch": 2048, "depth": 8}
    one, two = plan_stack(mesh=(64,), **options), plan_stack(mesh=(8, 8), **options)
    assert one.sub_axes == ((8, 8),) and one.step_time < 1.1 * two.step_time
    assert all(len(tensor.placements) == 1 for tensor in one.parameters.values())
    assert "with dp as 8 x 8" in str(one) and "over dp[1]" in one.explain("blocks.0.up")
    one.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == one


def check(module, model, inputs, mesh):
    model.zero_grad()
    inputs = as_inputs(inputs)
    assert_same(step(module, mapped(inputs, lambda x: by_batch(x, mesh))), step(model, inputs))


def _divided(mesh, build, seed):
    torch.manual_seed(0)
    model, inputs = build(8)
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        drawn = autop.random_placement(seed)
        assert drawn.sub_axes == ((2, 2),) and any(len(set(choice.split())) == 2 for choice in drawn.choices)
        check(autop.apply_placement(drawn), model, inputs, mesh)
    return drawn


@pytest.mark.parametrize(
    ("build", "seed"), [pytest.param(models.mlp, 1, marks=pytest.mark.quick), (models.llama, 3), (models.llama, 5)]
)
def test_a_plan_on_sub_axes_gives_the_models_numbers(ranks, build, seed):
    ranks.run(_divided, (4,), build, seed)


def _uneven(mesh):
    drawn = _divided(mesh, models.mlp, 1)
    model, inputs = models.mlp(6)
    with pytest.warns(match="another graph"):
        module = auto_parallel(model, mesh, inputs, plan=drawn)
    assert not runner_of(module).job.plan.sub_axes
    check(module, model, inputs, mesh)
    at = drawn.ops.index("parameter 0.weight")
    with pytest.raises(ValueError, match="damaged"):
        choices = (*drawn.choices[:at], "d0 d1", *drawn.choices[at + 1 :])
        auto_parallel(model, mesh, models.mlp(8)[1], plan=replace(drawn, choices=choices))


def test_an_axis_is_not_divided_where_a_dtensor_is_sharded_unevenly(ranks):
    ranks.run(_uneven, (4,))
    assert not plan(*models.mlp(6), (4,)).sub_axes
