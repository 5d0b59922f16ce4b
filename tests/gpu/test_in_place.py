"""The paths of `parallelize` that only a GPU takes."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from autoparallel.runtime.python import transfers
from autoparallel.runtime.ranks.replicas import _project
from autoparallel.runtime.regions.model import on_device
from tests import models
from tests.gpu.fake_cuda import CUDA, Calls, rehearse_region, rehearse_transfers
from tests.gpu.waits import host_waits
from tests.in_place import stock
from tests.in_place.tools import call, check_as_ddp


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_region_runs_on_cuda_tensors(fake_cuda, compiled):
    names = fake_cuda(rehearse_region, models.llama, "flash", compiled, mp_policy=models.BF16)
    assert any("reduce_scatter" in name for name in names)


def test_the_pythons_weights_travel_on_the_device(fake_cuda):
    tensors = [((5, 3), ("R", "S0")), ((7,), ("S0", "S0")), ((2048, 2048), ("S1", "S0")), ((), ("R", "R"))]
    names = " ".join(fake_cuda(rehearse_transfers, tensors))
    assert all(kind in names for kind in ("all_gather", "reduce_scatter", "all_reduce"))


def _moved():
    with FakeTensorMode():
        ids, placed = torch.ones(2, 3), torch.ones(2, device=CUDA)
        whole, mixed = (on_device((ids,), {"other": other}, CUDA) for other in (ids, placed))
        with Calls():
            sketches = [_project(placed.to(dtype)) for dtype in (torch.bfloat16, torch.int64, torch.bool)]
    return [x.device.type for x in (whole[0][0], whole[1]["other"], mixed[0][0], *sketches)]


def test_a_batch_on_the_cpu_is_moved_and_replicas_are_sketched_on_the_device(fake_cuda):
    assert fake_cuda(_moved) == ["cuda", "cuda", "cpu", "cuda", "cuda", "cuda"]


def _as_on_a_gpu(mesh):
    build, batch = stock.early_exit()
    with mock.patch.object(transfers, "_is_native", lambda rows: True):
        model, given = check_as_ddp(mesh, build, batch), batch()
        call(model, given).sum().backward()
        with host_waits() as waits:
            call(model, given).sum().backward()
    return dict(waits)


def test_a_reduce_scatter_gives_ddps_gradients_and_the_host_never_waits(ranks):
    assert ranks.run(_as_on_a_gpu, (2, 2)) == [{}] * 4
