"""What a compiled step is predicted to move and to keep."""

import pytest
import torch
from torch import nn

from autoparallel import plan
from autoparallel.cost.cluster import PRESETS
from autoparallel.cost.kernels import stream_seconds
from tests.models import Function

H100, NBYTES = PRESETS["h100"], 1 << 30


def planned(model, **options):
    return plan(model, torch.empty(1 << 14, 1 << 14, device="meta"), (1,), H100, optimizer=None, **options)


def test_a_chain_reads_its_input_and_writes_its_result_once():
    model = Function(lambda x: (x.sin() * x + 1).tanh())
    eager, compiled = planned(model), planned(model, compile=True)
    assert compiled.step_time == pytest.approx(H100.launch_seconds + stream_seconds(2 * NBYTES, H100))
    assert eager.step_time == pytest.approx(4 * H100.launch_seconds + stream_seconds(9 * NBYTES, H100))
    assert eager.peak_memory - compiled.peak_memory == NBYTES and "kernels compiled" in str(compiled)


@pytest.mark.parametrize("between", [lambda x: x.cumsum(0), lambda x: nn.functional.dropout(x, 0.5)])
def test_an_op_that_keeps_its_own_kernel_ends_a_group(between):
    model = Function(lambda x: between(x.sin()).cos())
    assert planned(model, compile=True).step_time == pytest.approx(planned(model).step_time)
