"""Real ranks run a GPU's lowering through kernels that assert CUDA's contracts, and get one process's numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from autoparallel import AutoParallel, autoparallel_backend
from autoparallel.cli.checks import fused as checks
from compat import kernels
from tests import models, zoo
from tests.gpu.stand_ins import KERNELS, cuda_kernels
from tests.models import BF16
from tests.parity import as_inputs, assert_same, by_batch, mapped, step
from tests.runtime.tools import parallel, seeded_step

CPU = torch.device("cpu")
HALF_TOLERANCE = 5e-2


@pytest.mark.quick
@pytest.mark.parametrize(("kernel", "cases"), [("flash", 6), ("efficient", 18), ("cudnn", 10)])
def test_each_kernel_takes_shards_that_lie_in_any_way(kernel, cases):
    """Among them are masks, heads whose width is no multiple of 8, and an output that has changed its layout."""
    with cuda_kernels(kernel) as calls:
        assert checks.check_attention(kernel, CPU) == cases
    assert calls == {kernel: cases, f"{kernel}_backward": cases}


@pytest.mark.quick
@pytest.mark.parametrize(("kernel", "cases"), [("flash", 4), ("efficient", 6), ("cudnn", 4), ("math", 6)])
def test_each_kernel_serves_as_a_tile(kernel, cases):
    with cuda_kernels("flash" if kernel == "math" else kernel) as calls:
        assert checks.check_tiles(kernel, CPU) == cases
    assert kernel == "math" or calls[kernel] == calls[f"{kernel}_backward"] > cases


@pytest.mark.quick
def test_idle_experts_get_a_zero_gradient():
    with cuda_kernels("flash") as calls:
        assert 3 * checks.check_grouped_mm(CPU) == calls["grouped_mm"]


def test_the_checks_notice_a_wrong_kernel(monkeypatch):
    right = kernels.attention_backward
    monkeypatch.setattr(kernels, "attention_backward", lambda grad, *args: right(grad * 1.2, *args))
    with pytest.raises(ValueError, match=r"gradient 1 in torch\.float32 is off by 2\.0e-01"):
        checks.check_attention("cpu", CPU)


def _follows_one_process(mesh, name, kernel, seeds, dtype):
    """The reference runs the CPU's own kernels. In bf16 a router may pick other experts, so only fp32 has those."""
    torch.manual_seed(0)
    model, inputs = zoo.build(name)
    expected = step(copy.deepcopy(model), inputs)
    policy = BF16 if dtype == torch.bfloat16 else None
    with cuda_kernels(kernel) as calls, AutoParallel(model, lambda: inputs, mesh, policy, cluster="h100") as autop:
        for seed in seeds:
            module = autop.apply_placement(autop.random_placement(seed))
            actual = step(module, mapped(inputs, lambda tensor: by_batch(tensor, mesh)))
            widened = {key: x.float() if torch.is_tensor(x) and x.dtype == dtype else x for key, x in actual.items()}
            assert_same(widened, expected, *[HALF_TOLERANCE] * bool(policy), note=f"seed {seed}")
    return dict(calls)


@pytest.mark.parametrize(
    ("name", "kernel", "dtype", "seeds"),
    [
        pytest.param("llama", "efficient", torch.bfloat16, range(1), marks=pytest.mark.quick),
        ("mistral", "cudnn", torch.bfloat16, range(3, 5)),
        pytest.param("mixtral", "efficient", torch.float32, range(2), marks=pytest.mark.sweep),
        *(
            pytest.param(name, kernel, torch.bfloat16, range(20 if name == "llama" else 4), marks=pytest.mark.sweep)
            for name in ("llama", "gpt2", "mistral", "phi3", "falcon")
            for kernel in (KERNELS[1:] if name == "mistral" else ["efficient"])  # cuDNN takes no bias of the keys alone
        ),
        *(
            pytest.param(name, "efficient", torch.float32, range(4), marks=pytest.mark.sweep)
            for name in ("t5", "vit", "transformer", "unet", "qwen3_moe", "deepseek_v3")
        ),
    ],
)
def test_random_plans_equal_one_process(ranks, name, kernel, dtype, seeds):
    calls = ranks.run(_follows_one_process, (2, 2), name, kernel, seeds, dtype)[0]
    assert calls[f"{kernel}_backward"] >= len(seeds)
    assert name != "mixtral" or calls["grouped_mm"], "fp32 experts were traced as a loop, and run grouped"


def _compiled_like_eager(mesh, build, args, kernel, backend, seed, policy):
    torch.manual_seed(0)
    model, inputs = build(*args)
    with cuda_kernels(kernel) as calls:
        module = parallel(model, inputs, mesh, seed, mp_policy=policy, cluster="h100")
        expected, eager_calls = seeded_step(module, inputs, mesh), dict(calls)
        calls.clear()
        compiled = torch.compile(module, backend=autoparallel_backend() if backend == "ours" else backend)
        rounds_otherwise = policy and backend != "aot_eager"
        assert_same(seeded_step(module, inputs, mesh, compiled), expected, *[HALF_TOLERANCE] * bool(rounds_otherwise))
    assert calls == eager_calls and calls[kernel] and calls[f"{kernel}_backward"]


def gpt2_with_dropout():
    return models.gpt2(4, 6, 0.2, n_layer=1)


def mixtral():
    return zoo.text("CausalLM", "mixtral", num_hidden_layers=1, num_key_value_heads=2, num_local_experts=4)


@pytest.mark.parametrize(
    ("build", "args", "kernel", "backend", "policy"),
    [
        pytest.param(gpt2_with_dropout, (), "cudnn", "aot_eager", BF16, marks=pytest.mark.quick),
        pytest.param(mixtral, (), "efficient", "aot_eager", None, marks=pytest.mark.sweep),
        *(pytest.param(gpt2_with_dropout, (), kernel, "ours", BF16, marks=pytest.mark.sweep) for kernel in KERNELS),
        pytest.param(zoo.build, ("llama",), "efficient", "ours", BF16, marks=pytest.mark.sweep),
        pytest.param(mixtral, (), "efficient", "ours", None, marks=pytest.mark.sweep),
    ],
)
def test_a_compiled_step_runs_the_kernels_of_an_eager_one(ranks, build, args, kernel, backend, policy):
    ranks.run(_compiled_like_eager, (2,), build, args, kernel, backend, 1, policy, timeout=1200)


class Asks(nn.Linear):
    def __init__(self, *backends, **options):
        super().__init__(8, 8, dtype=torch.bfloat16)
        self.backends, self.options = list(backends), options

    def forward(self, x):
        x = super().forward(x)
        with sdpa_kernel(self.backends, **self.options):
            x = F.scaled_dot_product_attention(x, x, x)
        return F.scaled_dot_product_attention(x, x, x)


def _kernels_run(mesh, inside, options, around):
    inside, around = ([getattr(SDPBackend, name) for name in names] for names in (inside, around))
    model = Asks(*inside, **options)
    x = torch.randn(4, 2, 5, 8, dtype=torch.bfloat16)
    with cuda_kernels("cudnn") as calls:
        module = parallel(model, (x,), mesh)
        with sdpa_kernel(around or list(SDPBackend.__members__.values())):
            step(module, as_inputs([by_batch(x, mesh)]))
    return {kernel: calls[kernel] for kernel in KERNELS if calls[kernel]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("inside", "options", "around", "expected"),
    [
        (["MATH"], {}, [], {"cudnn": 1}),
        (["EFFICIENT_ATTENTION"], {}, [], {"efficient": 1, "cudnn": 1}),
        (["EFFICIENT_ATTENTION", "CUDNN_ATTENTION"], {}, [], {"cudnn": 2}),
        (["EFFICIENT_ATTENTION", "CUDNN_ATTENTION"], {"set_priority": True}, [], {"efficient": 1, "cudnn": 1}),
        (["CUDNN_ATTENTION"], {}, ["EFFICIENT_ATTENTION"], {"efficient": 1, "cudnn": 1}),
    ],
)
def test_sdpa_kernel_holds_inside_the_model_and_around_the_call(ranks, inside, options, around, expected):
    assert ranks.run(_kernels_run, (2,), inside, options, around) == [expected] * 2
