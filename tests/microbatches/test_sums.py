"""Products that add to their sum over the microbatches."""

from unittest import mock

import pytest
import torch
from torch import nn

from autoparallel.microbatches.loop import Loop
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.microbatches.rows import Accumulator
from autoparallel.microbatches.sums import AccumulateProduct
from autoparallel.options import CHUNKED_LOSS
from autoparallel.search.request import precision
from compat import kernels
from tests.models import BF16, llama
from tests.parity import as_inputs, assert_same, check_parity
from tests.runtime.tools import parallel, seeded_step
from tests.search.planning import planner_for


class Layers(nn.Module):
    """Square weights, so that only the numbers can tell a sum from its transpose."""

    def __init__(self):
        super().__init__()
        self.once, self.twice = nn.Linear(6, 6), nn.Linear(6, 6)
        self.plain = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return self.twice(self.twice(self.once(x).tanh() @ self.plain).sin()).square().mean()


def layers():
    return Layers(), (torch.randn(12, 6),)


def counting():
    return mock.patch.object(Accumulator, "add_product", autospec=True, side_effect=Accumulator.add_product)


def _added(mesh):
    with counting() as added:
        check_parity(mesh, layers, seeds=(), microbatches=3, roles=("data",))
    check_parity(mesh, layers, optimal=False, microbatches=5)
    return added.call_count


@pytest.mark.quick
def test_they_equal_one_process(ranks):
    assert ranks.run(_added, (2,)) == [2 * 3] * 2


def _widened(mesh):
    torch.manual_seed(0)
    model, inputs = layers()
    options = {"mp_policy": BF16, "roles": ("data",)}
    expected = seeded_step(parallel(model, as_inputs(inputs), mesh, 0, **options), inputs, mesh)
    with counting() as added:
        looped = parallel(model, as_inputs(inputs), mesh, microbatches=3, cluster="h100", **options)
        assert_same(seeded_step(looped, inputs, mesh), expected, 3e-2)
    return added.call_count


def test_half_precision_adds_to_a_wide_sum(ranks):
    assert min(ranks.run(_widened, (1,))) > 0


@pytest.mark.parametrize("depth", [0, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_first_writes_over_the_sum_and_the_others_add(device, dtype, depth):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    left, right = (torch.randint(-1, 2, (depth, width), device=device).to(dtype) for width in (24, 7))
    with mock.patch.object(torch.Tensor, "new_empty", return_value=torch.full((24, 7), torch.nan, device=device)):
        total = kernels.add_product(None, left.t(), right, torch.float32)
    for _ in range(2):
        assert kernels.add_product(total, left.t(), right, torch.float32) is total
    assert torch.equal(total, 3 * left.t().float() @ right.float())


@pytest.mark.parametrize("compiles", [False, True])
def test_every_matrix_of_a_block_is_summed_so(compiles):
    with torch.device("meta"):
        model, inputs = llama(4, 2048, hidden_size=2048, intermediate_size=8192, use_cache=False)
    settings = {"compile": compiles, "without": (CHUNKED_LOSS,), **precision(BF16)}
    whole = planner_for(model, inputs, (1,), settings=settings)
    looped = MicrobatchConfig(whole.workload, (1,), loop=Loop(4)).planner(whole.settings, whole.constraints)
    turns = looped.best().simulation.turns
    assert (
        sum(isinstance(each, AccumulateProduct) for played in turns.values() for each in played.phase.instructions)
        == 2 * 7 + 1
    )
