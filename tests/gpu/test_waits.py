"""How often a step makes the host wait for the device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autoparallel.runtime.ranks.replicas import FIRST_CALLS
from tests.gpu.stand_ins import cuda_kernels
from tests.gpu.waits import host_waits
from tests.models import BF16
from tests.module.test_checks import tagger
from tests.ops.attention import samples
from tests.ops.moe.forms import mixture
from tests.parity import as_inputs, assert_same, step
from tests.runtime.tools import parallel, seeded_step


def warm_step(module, inputs, mesh, run=None):
    for _ in range(FIRST_CALLS):
        seeded_step(module, inputs, mesh, run)
    with host_waits() as waits:
        found = seeded_step(module, inputs, mesh, run)
    return found, dict(waits)


class Attends(nn.Linear):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(super().forward(x), x, x, mask)


class TwoMasks(nn.Module):
    """Its blocks are copies of each other, and take turns with two masks of one formula."""

    def __init__(self, name):
        super().__init__()
        self.name, self.layers = name, nn.ModuleList(Attends(8, 8) for _ in range(6))

    def forward(self, x, first, second):
        masks = [samples.STRUCTURED[self.name](pad, None) for pad in (first, second)]
        for at, layer in enumerate(self.layers):
            x = layer(x, masks[at % 2])
        return x.square().mean()


def _masked(mesh, name, backend, options):
    torch.manual_seed(0)
    model, x = TwoMasks(name), torch.randn(4, 1, 200, 8)
    first, second = (samples.paddings(200, seed)[[0, 1, 1, 0]] for seed in range(2))
    module = parallel(model, (x, first, second), mesh, recompute="full", **options)
    run, counts = backend and torch.compile(module, backend=backend), []
    for inputs in ((x, first, second), (x, second.flip(0), first)):
        found, waits = warm_step(module, inputs, mesh, run)
        assert_same(found, step(copy.deepcopy(model), as_inputs(inputs)))
        counts.append(waits.get("attend.py", 0))
    return counts


@pytest.mark.parametrize(
    ("name", "backend", "options", "expected"),
    [
        ("padded queries too", None, {"roles": ("data",)}, 2),
        ("padded queries too", None, {"roles": ("data",), "microbatches": 2}, 4),
        ("window", None, {"roles": ("data",)}, 0),
        pytest.param("padded queries too", None, {"roles": ("context",)}, 2, marks=pytest.mark.sweep),
        pytest.param("padded queries too", "aot_eager", {"roles": ("data",)}, 2, marks=pytest.mark.sweep),
    ],
)
def test_the_host_reads_each_mask_once_in_a_step_or_microbatch(ranks, name, backend, options, expected):
    assert ranks.run(_masked, (2,), name, backend, options) == [[expected] * 2] * 2


def _checked(mesh):
    model, inputs = tagger()
    return warm_step(parallel(model, inputs, mesh), inputs, mesh)[1]


def test_the_host_reads_all_checks_at_once(ranks):
    assert ranks.run(_checked, (2,)) == [{"effects.py": 1}] * 2


def _routed(mesh, capability, policy, role):
    torch.manual_seed(0)
    model, inputs = mixture("gathered")
    with cuda_kernels("flash", capability=capability) as calls:
        module = parallel(model, inputs, mesh, mp_policy=policy, roles=(role,), recompute="full", cluster="h100")
        _, waits = warm_step(module, inputs, mesh)
    return sum(waits.values()), bool(calls["grouped_mm"])


@pytest.mark.parametrize(
    ("capability", "policy", "role", "expected"),
    [
        ((9, 0), BF16, "fsdp", (0, True)),
        ((9, 0), None, "fsdp", (1, False)),
        ((8, 0), BF16, "expert", (1, False)),
        ((12, 0), BF16, "fsdp", (1, False)),
    ],
)
def test_experts_without_a_grouped_kernel_loop_over_sizes_that_are_read_once(ranks, capability, policy, role, expected):
    assert ranks.run(_routed, (2,), capability, policy, role) == [expected] * 2
