"""A plan names its ops, so it applies to the same model at other sizes, with other keywords or other code."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

from autoparallel import AutoParallel, ForwardInputs, InfeasibleError, Plan, auto_parallel, plan
from autoparallel.ir.sharding.placements import decode
from autoparallel.runtime.module import runner_of
from autoparallel.search.planner import Planner
from tests import models
from tests.parity import as_inputs, assert_same, by_batch, mapped, step


def llama(batch=4, length=6, order=("input_ids", "labels")):
    torch.manual_seed(0)
    model, inputs = models.llama(batch, length, use_cache=False)
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None] % 3).long()
    return model, ForwardInputs((), {name: (inputs.kwargs | {"attention_mask": mask})[name] for name in order})


def drawn(model, inputs, mesh):
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        return autop.random_placement(3)


def applied(model, inputs, mesh, stored, **options):
    """The plan that runs, and the warnings about it. The module equals the model, and has the stored layouts."""
    model.zero_grad()
    with warnings.catch_warnings(record=True, action="always") as caught:
        module = auto_parallel(model, mesh, inputs, plan=stored, **options)
    inputs, stored = as_inputs(inputs), stored if isinstance(stored, Plan) else Plan.load(stored)
    assert_same(step(module, mapped(inputs, lambda x: by_batch(x, mesh))), step(model, inputs))
    assert all(p.placements == decode(stored.parameters[name].placements) for name, p in module.named_parameters())
    return runner_of(module).job.plan, [str(each.message) for each in caught if "plan" in str(each.message)]


def products(chosen):
    return {name: choice for name, choice in zip(chosen.ops, chosen.choices, strict=True) if "aten::mm" in name}


def _survives_change(mesh, folder):
    stored, path = drawn(*llama(), mesh), folder / f"{torch.distributed.get_rank()}.json"
    stored.save(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Planner, "best")
        assert applied(*llama(), mesh, path) == (stored, [])
        assert applied(*llama(order=("labels", "input_ids")), mesh, stored) == (stored, [])
    for changed, cause in [
        (llama(8, 10), "its input input_ids is int64 of shape (4, 6)"),
        (llama(order=("attention_mask", "input_ids", "labels")), "the model has the input attention_mask"),
    ]:
        adapted, (warning,) = applied(*changed, mesh, stored)
        assert cause in warning
        assert products(adapted) == products(stored) != {}
    adapted, (warning,) = applied(*llama(8), mesh, replace(stored, ops=()))
    assert adapted.ops


def test_a_plan_applies_to_other_sizes_and_keywords(ranks, tmp_path):
    ranks.run(_survives_change, (2,), tmp_path)


def _other_code(mesh):
    torch.manual_seed(0)
    model, inputs = models.mlp()
    stored = drawn(model, inputs, mesh)
    model[1] = nn.Sequential(nn.Tanh(), nn.SiLU())
    adapted, (warning,) = applied(model, inputs, mesh, stored)
    assert "runs other ops" in warning
    assert "here it is float64" in applied(model.double(), (inputs[0].detach().double(),), mesh, stored)[1][0]
    assert products(adapted) == products(stored) != {}


def test_a_plan_keeps_the_choices_whose_ops_remain(ranks):
    ranks.run(_other_code, (2, 2))


def _new_mode(mesh):
    model, inputs = llama()
    stored = drawn(model, inputs, mesh)
    module = auto_parallel(model, mesh, inputs, plan=stored)
    with torch.no_grad():
        module(**mapped(inputs, lambda x: by_batch(x, mesh)).kwargs)
    later = runner_of(module).captures.latest.plan
    assert later != stored and {} != products(later).items() <= products(stored).items()


def test_a_new_mode_starts_from_the_plan(ranks):
    ranks.run(_new_mode, (2,))


def _constraints(mesh):
    torch.manual_seed(0)
    model, inputs = models.mlp()
    pins = {"0.weight": ("S1",)}
    module = auto_parallel(model, mesh, inputs, pins=pins, memory_budget="1GiB")
    stored = runner_of(module).job.plan
    assert (module[0].weight.placements, stored.memory_budget) == (decode(("S1",)), 1 << 30)
    assert applied(model, inputs, mesh, stored, pins=pins, memory_budget="1GiB") == (stored, [])
    for options, cause in [
        ({"pins": {"0.weight": ("S0",)}}, r"does not have parameter 0.weight as \(Shard\(0\),\)"),
        ({"memory_budget": stored.peak_memory - 1}, "more than the memory budget"),
        ({"parameter_memory_budget": (None, 0.1)}, "outside the parameter memory budget"),
    ]:
        with pytest.raises(ValueError, match=cause):
            auto_parallel(model, mesh, inputs, plan=stored, **options)
    with pytest.raises(InfeasibleError, match="No plan fits in 100"):
        auto_parallel(model, mesh, inputs, memory_budget=100)
    with pytest.raises(FileNotFoundError):
        auto_parallel(model, mesh, inputs, plan="no such plan.json")


def test_one_call_takes_pins_and_a_budget_and_holds_a_given_plan_to_them(ranks):
    ranks.run(_constraints, (2,))


def test_a_fourth_axis_acts_with_its_neighbour_unless_a_pin_parts_them():
    model, inputs = models.mlp(batch=32)
    joined = plan(model, inputs, (2, 2, 2, 2))
    assert joined.joined_axes == (2,) and "axis2 does what axis1 does" in str(joined)
    assert plan(model, inputs, (2, 2, 2, 2), pins={"0.weight": ("R", "R", "S0", "S0")}).joined_axes == (3,)


def test_with_no_time_there_is_a_plan_and_no_claim_that_a_layout_does_not_fit():
    hurried = plan(*llama(8), (2, 2, 2), time_limit=1e-6)
    assert hurried.joined_axes == (1, 2) and hurried.peak_memory <= hurried.memory_budget
    assert "does not fit" not in str(hurried)


def test_a_plan_says_whether_the_ilp_ran(monkeypatch):
    assert plan(*models.mlp(), (1,)).solver == "reductions"
    monkeypatch.setattr("autoparallel.search.solver.minimise._MAX_ROUNDS", 1)
    monkeypatch.setattr("autoparallel.search.solver.minimise.Messages.bound", lambda self: 0.0)
    assert plan(*llama(), (2,)).solver == "ilp"
