"""Experts' sums keep their precision in bf16, and a GPU without a grouped kernel is priced and run as such."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from autoparallel import AutoParallel, plan
from autoparallel.cost.cluster import PRESETS
from compat.kernels import grouped
from tests.models import BF16
from tests.ops.moe import forms
from tests.ops.moe.test_forms import require_sent
from tests.parity import as_inputs, relative_error, step
from tests.runtime.tools import seeded_step


def test_the_cpus_index_put_rounds_after_each_row_as_cudas_does():
    rows, keys = torch.ones(1000, 2, dtype=torch.bfloat16), torch.zeros(1000, dtype=torch.long)
    assert rows.new_zeros(1, 2).index_put_((keys,), rows, accumulate=True).tolist() == [[256, 256]]


class Biased(nn.Module):
    """It is given its scores, so that no rounding changes the routing. Every row adds alike to each gradient."""

    def __init__(self, experts, is_dense):
        super().__init__()
        self.experts, self.is_dense = experts, is_dense
        self.up, self.bias = nn.Parameter(torch.rand(experts, 8, 8)), nn.Parameter(torch.rand(experts, 8))
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x, scores):
        gates, choices = scores.topk(1)
        if self.is_dense:
            rows = (torch.einsum("td,edf->tef", x, self.up) + self.bias) * self.scale
            return torch.einsum("ted,te->td", rows, forms.scattered(self, choices, gates)).float().sum()
        keys, order = choices.flatten().sort()
        rows = (forms.grouped(x[order], self.up, forms.ends_of(self, keys)) + self.bias[keys]) * self.scale
        return torch.zeros_like(x).index_add(0, order, rows).float().sum()


def _errors(mesh, experts, tokens, is_dense):
    torch.manual_seed(0)
    model, scores = Biased(experts, is_dense), torch.eye(experts).repeat(tokens // experts, 1)
    inputs = as_inputs((torch.rand(tokens, 8), scores))
    expected = step(copy.deepcopy(model), inputs)
    with AutoParallel(model, lambda: inputs, mesh, BF16, roles=("expert",)) as autop:
        require_sent(autop)
        found = seeded_step(autop.apply_placement(), inputs, mesh)
    return max(relative_error(found[name], expected[name]) for name in ("grad bias", "grad scale", "grad up"))


@pytest.mark.quick
@pytest.mark.parametrize(("experts", "tokens", "is_dense"), [(2, 8192, False), (512, 512, True)])
def test_sums_over_many_rows_or_experts_keep_their_precision_in_bf16(ranks, experts, tokens, is_dense):
    assert max(ranks.run(_errors, (2,), experts, tokens, is_dense)) < 1e-2


@pytest.mark.parametrize(("version", "is_fused"), [("2.8.0+cu128", False), ("2.9.0", True)])
def test_a_torch_whose_kernel_hangs_on_an_idle_expert_runs_the_loop(version, is_fused):
    with (
        mock.patch.object(torch, "__version__", version),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)),
        mock.patch.object(grouped, "_op_runs", lambda device, dtype: True),
    ):
        assert (grouped.grouped_mm_kernel(torch.device("cuda", 0), torch.bfloat16) != grouped.looped_mm) == is_fused


def test_a_loop_over_experts_is_priced_as_one():
    def seconds(experts, cluster, policy=BF16):
        with torch.device("meta"):
            model, inputs = forms.mixture("gathered", experts, length=64)
        return plan(model, inputs, (1,), cluster, policy).step_time

    launches = 9 * (256 - 4) * PRESETS["a100"].launch_seconds  # three products, each with two gradients
    assert seconds(256, "h100") - seconds(4, "h100") < launches / 10
    assert seconds(256, "a100") - seconds(4, "a100") > launches
    assert seconds(256, "h100", None) - seconds(4, "h100", None) > launches
