"""A module that compiles itself, and one that is measured against its plan."""

import time
from unittest import mock

import pytest
import torch

import autoparallel
from autoparallel.runtime.measuring import Measurement
from compat.compile import pieces
from tests.models import llama
from tests.parity import as_inputs, by_batch, check_parity
from tests.passes.losses import CLUSTER, predictor, small_heads
from tests.runtime.tools import parallel


def _compiles_itself(mesh, build, args, options):
    with small_heads(), mock.patch.object(pieces, "_compile_freeing", side_effect=pieces._compile_freeing) as compiled:
        check_parity(mesh, build, *args, seeds=(), compile=True, cluster=CLUSTER, **options)
    return compiled.call_count


@pytest.mark.parametrize(
    ("build", "args", "options"),
    [
        (predictor, ("plain", 4, 4), {}),
        pytest.param(llama, (), {}, marks=pytest.mark.sweep),
        pytest.param(llama, (), {"microbatches": 2, "roles": ("pipeline",)}, marks=pytest.mark.sweep),
    ],
)
def test_it_compiles_itself_and_equals_one_process(ranks, build, args, options):
    assert min(ranks.run(_compiles_itself, (2,), build, args, options, timeout=1200)) >= 2


def _measured(mesh):
    model, inputs = predictor("plain")
    module = parallel(model, as_inputs(inputs), mesh)
    with mock.patch.object(time, "perf_counter", side_effect=[1.0, 3.5]), autoparallel.measure(module) as found:
        assert found.step_time is None
    module(*(by_batch(tensor, mesh) for tensor in inputs)).backward()
    return found


def test_a_measurement_stands_beside_the_prediction(ranks):
    found = ranks.run(_measured, (2,))[0]
    assert (found.step_time, found.peak_memory) == (2.5, None)
    assert "measured 2.5 s" in str(found) and str(found).endswith("not measured")
    assert "(+50%)" in str(Measurement(found.plan, None, found.plan.peak_memory * 3 // 2))
    with pytest.raises(TypeError, match="Linear"), autoparallel.measure(torch.nn.Linear(1, 1)):
        pass
