"""A module runs the schedule that its plan was priced with."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from autoparallel import AutoParallel, Plan, auto_parallel, driver, plan
from autoparallel.runtime.module import runner_of
from tests.stored.models import Classifier, build


def applied(module):
    return runner_of(module).captures.first.placed


def _every_field(mesh, folder, options):
    (model, inputs), path = build(Classifier), folder / f"{mesh.get_rank()}.json"
    with (
        mock.patch.object(driver, "write_plan", wraps=driver.write_plan) as written,
        AutoParallel(model, lambda: inputs, mesh, cluster="h100", **options) as autop,
    ):
        for choose in (autop.optimize_placement, autop.random_placement):
            choose().save(path)
            ours = applied(autop.apply_placement(Plan.load(path)))
            for field in dataclasses.fields(ours) if written.called else ():
                priced = written.call_args.args[1].placed
                assert getattr(ours, field.name) == getattr(priced, field.name), field.name
    return written.call_count


@pytest.mark.parametrize(
    "options",
    [
        {"compile": True, "microbatches": 4},
        {"compile": True, "microbatches": 2, "roles": ("pipeline",)},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    ],
)
def test_every_decision_that_was_priced_is_applied(ranks, tmp_path, options):
    assert ranks.run(_every_field, (2,), tmp_path, options)[0] == 2


def _other_keywords(mesh):
    model, inputs = build(Classifier)
    module = auto_parallel(model, mesh, inputs, plan=plan(model, inputs, mesh.shape, "cpu", compile=True))
    assert applied(module).compiles and runner_of(module).job.settings.compile
    narrow = plan(model, inputs, mesh.shape, "cpu", MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
    with pytest.warns(UserWarning, match="it reduces gradients in bfloat16"):
        module = auto_parallel(model, mesh, inputs, plan=narrow)
    assert "reduction" not in runner_of(module).job.plan.details["settings"]
    assert runner_of(auto_parallel(model, mesh, inputs)).job.plan.flattens
    assert not runner_of(auto_parallel(model, DeviceMesh("cpu", mesh.mesh.T), inputs)).job.plan.flattens


def test_a_plan_is_compiled_if_it_was_priced_so_and_priced_again_if_it_cannot_run_as_it_was(ranks):
    ranks.run(_other_keywords, (2, 2))
