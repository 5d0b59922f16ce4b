"""Every op of a lowered step takes CUDA tensors, gives what was planned, and leaves the host alone."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from autoparallel.runtime.trimming import Trim
from tests import models, zoo
from tests.gpu.fake_cuda import CUDA, rehearse
from tests.gpu.stand_ins import KERNELS
from tests.models import BF16
from tests.module.test_checks import tagger

FUSED = "aten::_scaled_dot_product_{}_attention"


@pytest.mark.quick
@pytest.mark.parametrize("kernel", KERNELS)
def test_attention_with_dropout_is_fused(fake_cuda, kernel):
    for names in fake_cuda(rehearse, models.gpt2, (4, 12, 0.1), kernel, [None, 0], mp_policy=BF16):
        assert {FUSED.format(kernel), FUSED.format(kernel) + "_backward", "aten::native_dropout"} <= names


@pytest.mark.parametrize(
    ("name", "kernel", "compiled"),
    [
        ("llama", "cudnn", False),
        pytest.param("mixtral", "efficient", False, marks=pytest.mark.sweep),
        pytest.param("llama", "cudnn", True, marks=pytest.mark.sweep),
        pytest.param("mixtral", "efficient", True, marks=pytest.mark.sweep),
    ],
)
def test_masked_models_run_under_random_plans(fake_cuda, name, kernel, compiled):
    # Attention that is split by sequence would run outside the compiled graphs.
    seeds, roles = ([1], ("fsdp", "tensor")) if compiled else ([1, 2], None)
    plans = fake_cuda(rehearse, zoo.build, (name,), kernel, seeds, compiled, mp_policy=BF16, roles=roles)
    # Short rows that are not split hide their padding by one bias for each key, which cuDNN does not take.
    assert ("autoparallel::opaque" if compiled else FUSED.format("efficient")) in plans[-1]
    for names in plans:
        assert names & ({"autoparallel::opaque"} if compiled else {FUSED.format("efficient"), FUSED.format(kernel)})
        assert any("reduce_scatter" in name for name in names)


@pytest.mark.sweep
@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_zoo_runs(fake_cuda, name, compiled):
    policy = None if name == "unet" else BF16  # its table of timesteps is fp32
    assert all(fake_cuda(rehearse, zoo.build, (name,), "cudnn", [None, 0, 1], compiled, mp_policy=policy))


class Fills(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.token = nn.RMSNorm(8), nn.Parameter(torch.ones(()))

    def forward(self, x, hidden):
        x = self.norm(x) * 2
        x[hidden] = 0.5
        return x.masked_fill(x > 1, self.token).index_fill(2, torch.arange(2, device=x.device), self.token.detach())


def fills():
    return Fills(), (torch.randn(4, 6, 8), torch.rand(4, 6) > 0.5)


@pytest.mark.quick
def test_filling_from_a_tensor_does_not_wait_for_the_host(fake_cuda):
    for names in fake_cuda(rehearse, fills, (), "flash", [None, 0]):
        assert "aten::where" in names


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_backward_adds_to_pending_gradients_and_leaves_them_pending(fake_cuda, compiled):
    plain, carried = (fake_cuda(rehearse, models.mlp, (), "flash", [0, 1], compiled, each) for each in (False, True))
    assert "aten::add" in set.union(*carried) - set.union(*plain)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_every_stage_of_a_pipeline_runs(fake_cuda, compiled):
    microbatching = {"microbatches": 3, "roles": ("pipeline", None)}
    (names,) = fake_cuda(rehearse, models.gpt2, (4, 12, 0.1), "flash", [1], compiled, mp_policy=BF16, **microbatching)
    assert {"sent or received", "autoparallel::opaque" if compiled else FUSED.format("flash")} <= names


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}], ids=str)
def test_checks_neither_wait_for_the_host_nor_assert_on_the_device(fake_cuda, options):
    for names in fake_cuda(rehearse, tagger, (), "flash", [None, 0], **options):
        assert "aten::isnan" in names
        assert not any("assert" in name for name in names)


def bags(mode):
    return nn.EmbeddingBag(10, 4, mode=mode), (torch.randint(10, (8, 3)),)


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_what_an_embedding_bag_keeps_for_backward_may_have_the_devices_own_sizes(fake_cuda, mode):
    for names in fake_cuda(rehearse, bags, (mode,), "flash", [None, 0]):
        assert "aten::_embedding_bag" in names


def _trimmed():
    with FakeTensorMode():
        trim = Trim({1: torch.arange(3)})
        cut = trim.cut(torch.empty(2, 5, device=CUDA))
        return [(tuple(x.shape), x.device) for x in (cut, trim.restore(cut, (2, 5)))]


def test_outputs_are_cut_back_on_the_device(fake_cuda):
    assert fake_cuda(_trimmed) == [((2, 3), CUDA), ((2, 5), CUDA)]
