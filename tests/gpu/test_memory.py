"""A plan that fits leaves room for all that a real loop holds, and a step that runs out says what to try."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autoparallel import AutoParallel, InfeasibleError, plan
from autoparallel.cost.cluster import GIB
from autoparallel.cost.memory import room_nbytes
from autoparallel.runtime import room as memory
from autoparallel.units import format_nbytes, parse_nbytes
from compat.eager import allocator
from compat.patching import without_collecting
from tests import models
from tests.models import Function
from tests.parity import by_batch, mapped
from tests.paths import ROOT
from tests.search.planning import LiveBytes


def test_the_default_budget_leaves_room_for_cuda_nccl_and_the_allocator():
    budgets = [plan(*models.mlp(), mesh, "h100").memory_budget for mesh in ((1,), (8,), (2, 4))]
    assert budgets == [int(0.9 * (79 - outside) * GIB) for outside in (1, 2.5, 3)]
    assert room_nbytes(79 * GIB, (8,), expandable_segments=False) == int(0.77 * 76.5 * GIB)
    assert plan(*models.mlp(), (8,), "cpu").memory_budget == int(0.9 * 16 * GIB)


def test_the_default_budget_counts_a_communicator_for_each_neighbour_in_a_pipeline():
    model, inputs = models.llama(num_hidden_layers=4, use_cache=False)
    plans = [plan(model, inputs, (stages,), "h100", microbatches=4, roles=("pipeline",)) for stages in (2, 4)]
    assert [each.memory_budget for each in plans] == [int(0.9 * (79 - outside) * GIB) for outside in (3, 3.5)]


def _budget_beside(mesh, held):
    """The second rank's GPU holds that much already."""
    model, inputs = models.mlp()
    with (
        mock.patch.object(memory, "_allocated_nbytes", lambda device: held * mesh.get_local_rank()),
        AutoParallel(model, lambda: inputs, mesh, cluster="h100") as autop,
    ):
        try:
            return autop.optimize_placement().memory_budget
        except InfeasibleError as error:
            return str(error)


def test_the_default_budget_leaves_out_what_any_gpu_holds_already(ranks):
    assert ranks.run(_budget_beside, (2,), 30 * GIB) == [int(0.9 * (79 - 2.5 - 30) * GIB)] * 2
    assert all("Other tensors hold 78.0 GiB" in message for message in ranks.run(_budget_beside, (2,), 78 * GIB))


def wide_vocabulary():
    return models.llama(batch=8, length=64, vocab_size=1024, num_hidden_layers=1)


def many_weights():
    return models.llama(batch=2, length=4, hidden_size=256, intermediate_size=512, num_hidden_layers=4, use_cache=False)


def _peak_of_a_loop(mesh, build):
    """With the optimizer's kernels and temporaries that a GPU gets."""
    torch.manual_seed(0)
    model, inputs = build()
    with AutoParallel(model, lambda: inputs, mesh, cluster="h100") as autop:
        autop.pin("*.weight", ("S0",))
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)
    local, tracker = mapped(inputs, lambda ids: by_batch(ids, mesh).to_local()).kwargs, LiveBytes()
    optimizer = torch.optim.AdamW(module.parameters(), foreach=True)
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers(), *local.values()):
            tracker.add(tensor)
    with tracker, without_collecting():  # a cycle must not count on the collector
        for _ in range(2):
            outputs = module(**local)
            outputs.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return tracker.peak / planned.peak_memory


@pytest.mark.parametrize("build", [wide_vocabulary, many_weights])
def test_a_loop_that_keeps_its_outputs_and_steps_adam_stays_within_the_peak(ranks, build):
    (share,) = ranks.run(_peak_of_a_loop, (1,), build)
    assert 0.9 < share <= 1.001


def test_attention_that_is_not_fused_counts_its_scores():
    model, x = (
        Function(lambda x: F.scaled_dot_product_attention(x, x, x)),
        torch.empty(1, 2, 1024, 8, requires_grad=True),
    )
    fused, unfused = (plan(model, inputs, (1,)).peak_memory for inputs in (x, x.double()))
    assert fused < 2 * 1024**2 < 3 * 8 * 2 * 1024**2 < unfused


def _runs_out(mesh, phase):
    model, (x,) = models.mlp(64, 256, 256)
    with AutoParallel(model, lambda: x, mesh) as autop:
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)

    class Exhausted(LiveBytes):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__.removesuffix("_") == phase:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            return op(*args, **kwargs or {})

    with pytest.raises(torch.OutOfMemoryError) as caught, Exhausted():
        module(x).sum().backward()
    return str(caught.value), planned.peak_memory


@pytest.mark.quick
@pytest.mark.parametrize("phase", ["gelu", "gelu_backward"])
def test_running_out_gives_the_predicted_peak_and_a_budget_to_try(ranks, phase):
    ((message, peak),) = ranks.run(_runs_out, (1,), phase)
    assert f"predicted peak is {format_nbytes(peak)}" in message and "Tried to allocate 2.00 GiB" in message
    assert 0.85 * peak < parse_nbytes(re.search(r'memory_budget="(.*?)"', message)[1]) < 0.95 * peak


def test_the_budget_to_try_leaves_room_for_tensors_from_outside_the_step():
    planned = SimpleNamespace(
        peak_memory=70 * GIB, memory_budget=71 * GIB, details={"peak_nbytes": {"parameters": 5 * GIB}}
    )
    with (
        mock.patch.object(torch.cuda, "memory_allocated", side_effect=[76 * GIB, 31 * GIB]),
        pytest.raises(torch.OutOfMemoryError, match=r'hold 26.0 GiB.*memory_budget="45.0 GiB"'),
        memory.explaining_exhaustion(planned, torch.device("cuda")),
    ):
        raise torch.OutOfMemoryError


def test_a_plan_that_is_too_large_for_the_gpu_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=41 * GIB))
    monkeypatch.setattr(memory, "expand_segments", lambda: True)
    with pytest.warns(match="peak is 40.0 GiB.*leave about 36.0 GiB"):
        memory.check_room(SimpleNamespace(peak_memory=40 * GIB, mesh_shape=(1,)), torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 20 * GIB)
    with pytest.warns(match="peak is 30.0 GiB, but 20.0 GiB of other tensors.*leave about 18.0 GiB"):
        memory.check_room(SimpleNamespace(peak_memory=30 * GIB, mesh_shape=(1,)), torch.device("cuda"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "applied", "on"),
    [
        ("", ["expandable_segments:True"], True),
        ("max_split_size_mb:512", ["max_split_size_mb:512,expandable_segments:True"], True),
        ("expandable_segments: False", [], False),
        ("backend:cudaMallocAsync", [], False),
    ],
)
def test_segments_expand_unless_the_user_has_ruled_on_them(monkeypatch, given, applied, on):
    calls = []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", given)
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", str, raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append, raising=False)
    assert (allocator.expand_segments(), calls) == (on, applied)


@pytest.mark.quick
@pytest.mark.parametrize(("version", "expected"), [("2.6.0+cu124", "1"), ("2.7.1", "1"), ("2.8.0.dev20250506", "None")])
def test_importing_makes_an_old_nccl_free_its_buffers_at_the_wait(version, expected):
    script = (
        f"import importlib.metadata, os, sys; importlib.metadata.version = lambda name: {version!r}; "
        "import autoparallel; print(os.environ.get('TORCH_NCCL_AVOID_RECORD_STREAMS'), 'torch' in sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if "NCCL" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert printed.split() == [expected, "False"]
