"""`rewrites=False` prices and runs the model's ops as written."""

import copy
import inspect

import pytest
import torch

import autoparallel
from autoparallel import AutoParallel, Plan, auto_parallel, parallelize, plan_of
from autoparallel.options import OPTIONS
from tests.models import llama
from tests.parity import assert_same, by_batch, whole
from tests.passes.losses import small_heads

FUSED = ("rms_norm", "scale")


def fused_ops(plan):
    return {kind for kind in FUSED for name in plan.ops if f"autoparallel::{kind}" in name or f" {kind}#" in name}


def _gradients(model):
    return {name: whole(each.grad) for name, each in model.named_parameters()}


def _train(mesh, folder):
    torch.manual_seed(0)
    model, inputs = llama(num_hidden_layers=1)
    reference, path = copy.deepcopy(model), folder / f"{mesh.get_rank()}.json"
    reference(**inputs.kwargs).loss.backward()
    batch = {name: by_batch(x, mesh) if torch.is_tensor(x) else x for name, x in inputs.kwargs.items()}
    with small_heads():
        rewritten = autoparallel.plan(model, inputs, (2,), "cpu")
        autoparallel.plan(model, inputs, (2,), "cpu", rewrites=False).save(path)
        assert fused_ops(rewritten) and not fused_ops(Plan.load(path))
        with pytest.warns(UserWarning, match="to run as written"):
            asked = auto_parallel(model, mesh, inputs, plan=rewritten, rewrites=False)
        with pytest.raises(ValueError, match="either the plan or rewrites=False"):
            parallelize(model, mesh, plan=rewritten, rewrites=False)
        stored = auto_parallel(model, mesh, inputs, plan=path)
        for module in (asked, stored, parallelize(model, mesh, rewrites=False)):
            module(**(inputs.kwargs if module is model else batch)).loss.backward()
            assert_same(_gradients(module), _gradients(reference))
            assert not plan_of(module).rewrites and not fused_ops(plan_of(module))
        assert plan_of(stored).digest() == Plan.load(path).digest()


def test_nothing_is_fused_and_a_stored_plan_remembers_that(ranks, tmp_path):
    ranks.run(_train, (2,), tmp_path)


@pytest.mark.parametrize("entry", [AutoParallel, auto_parallel, parallelize, autoparallel.plan])
def test_every_entry_point_shows_each_option_with_its_default(entry):
    parameters = inspect.signature(entry).parameters
    for name, option in OPTIONS.items():
        assert parameters[name].default == option.default and f" {name}: " in entry.__doc__


def test_an_unknown_keyword_is_refused_by_name():
    with pytest.raises(TypeError, match="'microbatch'"):
        autoparallel.plan(torch.nn.Linear(2, 2), torch.ones(2, 2), (2,), microbatch=2)
