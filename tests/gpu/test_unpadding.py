"""Unpadding and packed rows as a GPU runs them: by flash attention on variable lengths, with few reads on the host."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import autoparallel
from autoparallel import ForwardInputs
from autoparallel.cli.checks import fused as checks
from autoparallel.ops.stretches import Stretch
from autoparallel.passes.unpadding.lists import Lists, TokenList
from autoparallel.passes.unpadding.places import Place
from autoparallel.passes.unpadding.take import Form, Take
from tests.gpu.fake_cuda import CUDA
from tests.gpu.stand_ins import cuda_kernels
from tests.gpu.waits import host_waits
from tests.models import BF16
from tests.parity import assert_same, step
from tests.runtime.tools import parallel, seeded_step
from tests.unpadding.test_models import CASES
from tests.unpadding.tools import llama, train_beside_ddp

HALF_TOLERANCE = 5e-2


@pytest.mark.quick
def test_flash_attention_takes_sequences_with_gaps_a_window_and_dropout():
    with cuda_kernels("flash") as calls:
        assert checks.check_sequences(torch.device("cpu")) == 12
    assert calls["varlen"] == calls["varlen_backward"] == 8


class InHalf(torch.nn.Module):
    def __init__(self, build):
        super().__init__()
        self.model = build()

    def forward(self, **batch):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(**batch)


def _unpadded(mesh, name):
    build, batch, _ = CASES[name]
    with cuda_kernels("flash") as calls:
        model, _ = train_beside_ddp(mesh, functools.partial(InHalf, build), batch, 3, tolerance=HALF_TOLERANCE)
        given = batch()
        model(**given).loss.backward()
        calls.clear()
        with host_waits() as waits:
            model(**given).loss.backward()
    return dict(calls), dict(waits)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("window", 2), *(pytest.param(*x, marks=pytest.mark.sweep) for x in [("bart", 5), ("encoder", 2)])],
)
def test_each_layer_is_one_call_and_the_host_reads_only_before_the_graph(ranks, name, layers):
    for calls, waits in ranks.run(_unpadded, (2,), name):
        assert calls["varlen"] == calls["varlen_backward"] == layers
        assert waits.keys() <= {"demands.py", "selection.py", "peers.py"}


def _packed(mesh):
    torch.manual_seed(0)
    model, batch = llama(use_cache=False)(), CASES["packed"][1]()
    inputs = ForwardInputs(kwargs=batch)
    expected = step(copy.deepcopy(model), inputs)
    with cuda_kernels("flash") as calls:
        found = seeded_step(parallel(model, inputs, mesh, mp_policy=BF16, roles=("fsdp",)), inputs, mesh)
    widened = {name: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in found.items()}
    assert_same(widened, expected, HALF_TOLERANCE)
    return dict(calls)


def test_packed_rows_are_one_call_under_auto_parallel(ranks):
    assert ranks.run(_packed, (2,))[0] == {"varlen": 2, "varlen_backward": 2}


def test_packed_rows_are_priced_about_as_unmasked_ones():
    with torch.device("meta"):
        model = llama(hidden_size=1024, num_attention_heads=8, num_hidden_layers=1, use_cache=False)()
        ids = torch.zeros(4, 4096, dtype=torch.long)
    plain, packed = (
        autoparallel.plan(model, ForwardInputs(kwargs={"input_ids": ids, **more}), (1,), "h100", mp_policy=BF16)
        for more in ({}, {"position_ids": ids.clone()})
    )
    assert packed.step_time < 1.05 * plain.step_time  # it also finds the documents, and has rotary tables for each row


def _taken_on_the_device():
    place = Place(Stretch(0, 1, 2), Stretch(2, 1, 5))
    lists = [TokenList(np.array([0, 0, 1])[:n], np.array([1, 2, 4])[:n], None, n, 8) for n in (3, 2)]
    forms = [None, Form(0, place), Form(1, place), Form(0, place), None]
    with FakeTensorMode(allow_non_fake_inputs=True):
        taker, x, found = Lists(lists, CUDA), torch.empty(2, 3, 5, 4, device=CUDA), []
        for source, target in itertools.pairwise(forms):
            x = taker.take(x, Take(source, target, (2, 3, 5, 4), None))
            found.append((x.device.type, x.shape[2]))
    return found


def test_tokens_are_taken_on_the_device(fake_cuda):
    assert fake_cuda(_taken_on_the_device) == [("cuda", 8)] * 3 + [("cuda", 5)]
