"""Stock mixtures of experts, with their tokens sent to their experts."""

from unittest import mock

import numpy as np
import pytest
import torch

from autoparallel import AutoParallel, autoparallel_backend, plan
from autoparallel.ops.moe import groups, routing, rules
from autoparallel.plans.report.html import render
from autoparallel.schedule.lower import calls
from compat import kernels
from tests import models, zoo
from tests.gpu.fake_cuda import rehearse
from tests.models import BF16
from tests.ops.moe import forms
from tests.ops.moe.forms import mixture
from tests.ops.moe.test_forms import in_rounds, require_sent
from tests.parity import assert_same, by_batch, check_parity, mapped
from tests.runtime.tools import parallel, seeded_step
from tests.search.planning import LiveBytes

SWEEP = pytest.mark.sweep
STOCK = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]


def expert(mesh):
    return ("expert",) * mesh.ndim


def lopsided(name):
    """Every token picks the same expert: the first feature of each is large, and only that expert's score reads it."""
    model, inputs = zoo.MODELS[name](num_experts_per_tok=1, router_aux_loss_coef=0.1)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.2
        for path, weight in model.named_parameters():
            if path.endswith(("mlp.gate.weight", "mlp.router.weight")):
                weight[1, 0] = 0.5
    picked = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args: picked.append(args[1]))
        for path, module in model.named_modules()
        if path.endswith("mlp.experts")
    ]
    model(**inputs.kwargs)
    assert picked and all((choices == 1).all() for choices in picked)
    for hook in hooks:
        hook.remove()
    return model, inputs


def sparse(name):
    """Three rows and three experts, or else six, so that the fourth rank has no token and no expert."""
    count = {"num_local_experts": 3} if name in ("mixtral", "gpt_oss") else {"n_routed_experts": 6}
    model, inputs = zoo.MODELS[name](**count if name != "qwen3_moe" else {})
    return model, mapped(inputs, lambda tensor: tensor[:3].clone())


def _stock(mesh, build, name):
    with in_rounds():
        check_parity(mesh, build, name, seeds=(), roles=expert(mesh), constrain=require_sent)


QUICK = {
    ("gpt_oss", zoo.build, (3,)): pytest.mark.quick,
    ("deepseek_v3", sparse, (4,)): (),
}


@pytest.mark.parametrize(
    ("name", "build", "mesh"),
    [
        pytest.param(*case, marks=QUICK.get(case, SWEEP), id=f"{name}-{build.__name__}-{mesh}")
        for name in STOCK
        for build in (zoo.build, lopsided, sparse)
        for mesh in ((3,), (4,), (2, 2))
        if (case := (name, build, mesh))
    ],
)
def test_they_equal_one_process(ranks, name, build, mesh):
    ranks.run(_stock, mesh, build, name)


def plain(name, **changes):
    """With no balancing loss, which has no exact microbatches."""
    return zoo.MODELS[name](output_router_logits=False, **changes)


@pytest.mark.parametrize(
    ("roles", "options"),
    [
        (("pipeline", "expert"), {"microbatches": 2, "recompute": "full"}),
        pytest.param(("context", "expert"), {"recompute": "selective"}, marks=SWEEP),
        pytest.param(("fsdp", "expert"), {"microbatches": 2}, marks=SWEEP),
        pytest.param(("expert", "tensor"), {}, marks=SWEEP),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("deepseek_v3", marks=SWEEP)])
def test_they_compose_with_other_roles(ranks, name, roles, options):
    ranks.run(check_parity, (2, 2), plain, name, seeds=(0,), roles=roles, constrain=require_sent, **options)


def _in_half_precision(mesh):
    """Its gates are in float32, and what travels is not."""
    torch.manual_seed(0)
    model, inputs = plain("deepseek_v3")
    expected = seeded_step(parallel(model, inputs, mesh, mp_policy=BF16, roles=("data",)), inputs, mesh)
    module = parallel(model, inputs, mesh, mp_policy=BF16, roles=expert(mesh))
    with mock.patch.object(rules.Experts, "run", autospec=True, side_effect=rules.Experts.run) as run:
        assert_same(seeded_step(module, inputs, mesh), expected, 5e-2)
    return {x.dtype for call in run.call_args_list for x in call.args[2] if x.ndim > 1 and x.shape[-1] > 1}


def test_tokens_travel_in_half_precision(ranks):
    assert ranks.run(_in_half_precision, (2,)) == [{torch.bfloat16}] * 2


def _compiled(mesh, role, backend):
    torch.manual_seed(0)
    model, inputs = mixture("gathered", dropout=0.3)
    module = parallel(model, inputs, mesh, roles=(role,), recompute="full")
    compiled = torch.compile(module, backend=autoparallel_backend() if backend == "ours" else backend)
    for _ in range(2):  # the second batch is routed otherwise
        inputs.args[0].detach().neg_()
        assert_same(seeded_step(module, inputs, mesh, compiled), seeded_step(module, inputs, mesh))


@pytest.mark.parametrize("role", ["expert", "fsdp"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("ours", marks=SWEEP)])
def test_a_compiled_step_takes_the_routing_of_each_batch(ranks, role, backend):
    ranks.run(_compiled, (2,), role, backend, timeout=1200)


def _reads(mesh, name):
    torch.manual_seed(0)
    model, inputs = plain(name, num_hidden_layers=3)
    module = parallel(model, inputs, mesh, roles=expert(mesh), recompute="full")
    with (
        in_rounds(),
        mock.patch.object(routing, "on_host", side_effect=routing.on_host) as read,
        mock.patch.object(rules.Experts, "run", autospec=True, side_effect=rules.Experts.run) as run,
        mock.patch.object(routing.Round, "collect", autospec=True, side_effect=routing.Round.collect) as collect,
    ):
        seeded_step(module, inputs, mesh)
    return read.call_count, run.call_count, collect.call_count


def test_a_recomputed_layer_reads_its_sizes_once_and_does_not_send_its_results_again(ranks):
    """Each of four rounds brings back the output, and the gradients of the tokens and of the gates."""
    assert ranks.run(_reads, (2,), "mixtral") == [(3, 9, 3 * 4 * 3)] * 2


class Summed(forms.Mixture):
    def forward(self, x):
        gates, choices = self.router(x).softmax(-1).topk(self.k)
        return self.first(self.form(self, x, choices, gates)).sum() - len(x) * self.first.bias.sum()


def _dropping(mesh):
    """The output is linear in `down`, so backward must drop what forward dropped for the two sums to agree."""
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(Summed("added", 4, 2, dropout=0.5)), torch.randn(24, 8)
    with in_rounds(), AutoParallel(model, lambda: (x,), mesh, roles=expert(mesh)) as autop:
        for seed in range(3):
            module = autop.apply_placement(autop.random_placement(seed))
            first, second = (module(by_batch(x, mesh)).full_tensor() for _ in range(2))
            first.backward()
            assert first != second
            torch.testing.assert_close((module[0].down.grad.full_tensor() * model[0].down).sum(), first)


def test_backward_drops_what_forward_dropped(ranks):
    ranks.run(_dropping, (3,))


def blank_tables(homes, device):
    """The real ones are copied from the host, once."""
    experts = sum(map(len, homes))
    return *(torch.empty(size, dtype=torch.long, device=device) for size in (experts, experts + len(homes))), None


def _rehearsed(build, args, roles, **options):
    """With made-up counts, and products that only have the right shape."""
    on_blanks = calls._on_blanks
    with (
        in_rounds(),
        mock.patch.object(routing, "on_host", lambda counts: np.full(counts.shape, 2)),
        mock.patch.object(routing, "_tables", blank_tables),
        mock.patch.object(kernels, "grouped_mm_kernel", lambda device, dtype: groups._blank_product),
        mock.patch.object(calls, "_on_blanks", lambda run, here: run if here.rule.homes else on_blanks(run, here)),
    ):
        return rehearse(build, args, "flash", [None], mp_policy=BF16, roles=roles, **options)


@pytest.mark.parametrize(
    ("build", "name", "roles"),
    [
        (plain, "gpt_oss", ("expert", "expert")),
        pytest.param(plain, "deepseek_v3", ("fsdp", "fsdp"), marks=SWEEP),
        pytest.param(plain, "mixtral", ("pipeline", "expert"), marks=SWEEP),
        pytest.param(mixture, "einsum", ("fsdp", "expert"), marks=SWEEP),
    ],
)
def test_they_run_on_fake_cuda_tensors(fake_cuda, build, name, roles):
    (names,) = fake_cuda(_rehearsed, build, (name,), roles)
    assert "aten::searchsorted" in names and any("embedding_bag" in name for name in names)


def _measured(mesh, form, favourite):
    torch.manual_seed(0)
    model, inputs = mixture(form, 8, 1 + (favourite is None), 8, 256, favourite=favourite, width=32, hidden=128)
    with AutoParallel(model, lambda: inputs, mesh, roles=expert(mesh), recompute="none") as autop:
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)
    given = mapped(inputs, lambda tensor: by_batch(tensor, mesh)).args
    with LiveBytes() as live:
        module(*given).backward()
    return live.peak, planned


@pytest.mark.parametrize("form", ["gathered", "einsum"])
def test_memory_is_as_planned_and_an_imbalance_takes_what_the_plan_says(ranks, form):
    peaks, (planned, *_) = zip(*ranks.run(_measured, (4,), form, None), strict=True)
    assert min(peaks) <= planned.peak_memory
    peaks, (planned, *_) = zip(*ranks.run(_measured, (4,), form, 0), strict=True)
    model, inputs = mixture(form, 8, 1, 8, 256, width=32, hidden=128)
    tight = plan(model, inputs, (4,), "cpu", memory_budget=max(peaks), roles=("expert",), recompute="none")
    assert planned.peak_memory < max(peaks) and 1.1 < tight.details["imbalance"]["room"] < 4
    assert "room for any routing" in str(planned) and "room for any routing" in render(planned)


def clamped(layer, x, choices, gates):
    class Clamping(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad.clamp(-0.01, 0.01))

    order = choices.view(-1).argsort()
    rows = forms.grouped(x[order // layer.k], layer.up, forms.ends_of(layer, choices))
    rows = forms.grouped(Clamping.apply(rows), layer.down, forms.ends_of(layer, choices))
    return torch.zeros_like(x).index_add(0, order // layer.k, rows)


def test_microbatches_see_a_backward_inside_the_experts_that_is_not_proportional():
    model, inputs = mixture("added")
    model.form = clamped
    assert "expert-parallel" in str(plan(model, inputs, (2,), "h100", roles=("expert",)))
    with pytest.raises(ValueError, match=r"aten::clamp .* not proportional"):
        plan(model, inputs, (2,), "h100", microbatches=2)


def test_a_large_mixture_sends_its_tokens_by_the_solvers_choice():
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 1024, "num_experts": 64, "num_hidden_layers": 2}
    with torch.device("meta"):
        model, inputs = models.causal_lm("qwen3_moe", 8, 512, vocab_size=1000, use_cache=False, **sizes)
    free, gathered = (plan(model, inputs, (8,), "h100", BF16, roles=roles) for roles in (None, ("fsdp",)))
    assert free.roles == ("expert",) and free.step_time < gathered.step_time / 1.5
    assert "expert-parallel over dp" in free.explain("layers.0.mlp.experts")
    assert "all-to-all" in [each["kind"] for each in free.details["collectives"]]
