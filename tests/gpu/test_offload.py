"""The CUDA path of offloading: its rehearsal on fake CUDA tensors, and the same on real GPUs."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from autoparallel import InfeasibleError
from autoparallel.cost.cluster import GIB
from autoparallel.plans.data import OffloadPlan
from autoparallel.runtime import room
from autoparallel.schedule.offload import link
from tests.gpu.fake_cuda import CUDA, Calls, rehearse
from tests.offload.late import LateStreams, offloading_at_random
from tests.offload.test_ranks import adamw, check_training, half_frozen, three_blocks
from tests.parity import check_parity


def _rehearsed(compiled, **options):
    streams = mock.create_autospec(torch.cuda)
    streams.Stream.side_effect = lambda device: mock.create_autospec(torch.cuda.Stream, instance=True)
    own, on_host = link.Link(CUDA, streams), {"aten::empty", "aten::empty_like", "aten::copy_", "prim::device"}
    with (
        mock.patch.object(link, "link_of", {CUDA: own}.__getitem__),
        mock.patch.object(Calls, "on_host", on_host),
        mock.patch.object(torch, "empty", wraps=torch.empty) as empty,
        offloading_at_random(shares=(0.7,)),
    ):
        rehearse(half_frozen, (), "flash", [0], compiled, **options)
    used = [call.args[0] for call in streams.stream.call_args_list]
    waits = streams.current_stream.return_value.wait_event.call_count
    assert len(set(map(id, used))) == 2 and waits == len(used)
    assert any(call.kwargs.get("pin_memory") for call in empty.call_args_list)


@pytest.mark.parametrize(
    ("compiled", "options"),
    [
        (False, {}),
        pytest.param(True, {}, marks=pytest.mark.sweep),
        pytest.param(False, {"microbatches": 2}, marks=pytest.mark.sweep),
    ],
)
def test_copies_run_on_cuda_tensors_through_pinned_memory_and_two_streams(fake_cuda, compiled, options):
    fake_cuda(_rehearsed, compiled, **options)


@pytest.fixture
def addressing(monkeypatch):
    """A link to a device that is not the host, but reaches its memory through CUDA's array interface."""

    def as_tensor(memory, device):
        described = SimpleNamespace(__array_interface__=memory.__cuda_array_interface__, owner=memory)
        return torch.from_numpy(np.asarray(described))

    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    streams = LateStreams()
    streams.synchronize = mock.Mock()
    return link.Link(torch.device("cpu", 0), streams)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
@pytest.mark.parametrize("shape", [(3, 5), (), (0, 4)])
def test_kernels_and_copies_see_the_same_memory_of_a_mapped_tensor(addressing, shape, dtype):
    values = (torch.rand(shape) * 100).to(dtype)
    tensor, back = values.clone(), torch.empty_like(values)
    addressing.move(tensor, outward=True)
    assert addressing.is_mapped(tensor) and torch.equal(tensor, values)
    tensor.add_(1)
    addressing.start([(back, tensor)], outward=False).wait()
    assert torch.equal(back, values + 1)
    addressing.streams.synchronize.assert_not_called()
    addressing.move(tensor, outward=False)
    assert torch.equal(tensor, values + 1) and not addressing.has_mapped
    addressing.streams.synchronize.assert_called_once_with(addressing.device)


def test_a_device_that_copies_pinned_memory_is_refused(addressing, monkeypatch):
    aliasing = torch.as_tensor
    monkeypatch.setattr(torch, "as_tensor", lambda memory, device: aliasing(memory, device).clone())
    with pytest.raises(RuntimeError, match="cannot use the host's pinned memory in place"):
        addressing.mapped((4,), torch.float32)


def test_a_plan_that_offloads_more_than_this_host_has_is_refused(monkeypatch):
    offload = OffloadPlan((0,), {"optimizer state": 60 * GIB, "activations": 4 * GIB})
    plan = SimpleNamespace(offload=offload, mesh_shape=(2, 8), cluster="h100")
    monkeypatch.setattr(room, "host_nbytes", lambda: 300 * GIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    room.check_host_room(plan, CUDA)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(InfeasibleError, match=r"offloads 512.0 GiB from the 8 ranks on this host, which has 300.0 GiB"):
        room.check_host_room(plan, CUDA)


def _random_plans(mesh, **options):
    with offloading_at_random():
        check_parity(mesh, three_blocks, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"microbatches": "auto"}])
def test_random_plans_that_offload_equal_one_gpu(cuda_ranks, options):
    cuda_ranks.run(_random_plans, (2, 2), **options)


@pytest.mark.cuda
@pytest.mark.parametrize("in_place", [False, True])
def test_training_with_weights_and_state_on_the_host_equals_one_gpu(cuda_ranks, in_place):
    cuda_ranks.run(check_training, (2,), adamw, in_place)
