"""The tests for real GPUs, on four NCCL ranks that may share one GPU. Those that can also run on CPU ranks do."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

from autoparallel import AutoParallel, ForwardInputs, autoparallel_backend, load_checkpoint, save_checkpoint
from autoparallel.cli import main
from autoparallel.cli.checks.mesh import examine_mesh
from autoparallel.ops.attention import tiles
from autoparallel.ops.attention.attend import MaskedAttention
from autoparallel.passes.float8 import kernels as float8
from autoparallel.runtime.ranks.replicas import FIRST_CALLS
from autoparallel.schedule.lower.rank import device_of
from compat.kernels import add_scaled_product
from tests import models, zoo
from tests.float8.models import rounded
from tests.gpu.stand_ins import cuda_kernels
from tests.gpu.test_autocast import Diffusion
from tests.gpu.waits import host_waits
from tests.in_place import test_models
from tests.models import BF16
from tests.module import test_checks, test_eager, test_effects, test_guards
from tests.module.telling import gradients, tell
from tests.ops.attention.samples import decoder
from tests.ops.test_splits import densely, flex
from tests.parity import as_inputs, assert_same, by_batch, check_parity, mapped, relative_error, step, whole
from tests.passes import test_async_tp, test_chunked_loss
from tests.passes.losses import CLUSTER, small_heads
from tests.runtime import test_padding
from tests.runtime.tools import parallel, seeded_step


@pytest.fixture(
    params=[pytest.param("cuda_ranks", marks=pytest.mark.cuda), pytest.param("ranks", marks=pytest.mark.sweep)]
)
def pool(request):
    return request.getfixturevalue(request.param)


def _findings(mesh):
    return [str(finding) for finding in examine_mesh(mesh, device_of(mesh), compiled=True) if finding.failed]


def test_doctor_finds_nothing(pool):
    assert pool.run(_findings, (2, 2)) == [[]] * 4


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5", "resnet", "unet"])
def test_models_equal_one_process(pool, name):
    pool.run(check_parity, (2, 2), zoo.build, name, seeds=(0,))


@pytest.mark.parametrize("name", ["llama", "llava", "early_exit"])
def test_a_model_that_is_parallelized_in_place_equals_ddp(pool, name):
    pool.run(test_models.train, (2,), name)


def _in_tiles(mesh, check, *args, **options):
    """With a GPU's grid and kernels, and tiles so cheap that they pay for a model this small."""
    paces = {name: getattr(tiles, name)._replace(call_scores=0, merge_keys=0) for name in ("GPU", "TENSOR_CORES")}
    paces["GPU"] = paces["GPU"]._replace(biased_speed=tiles.BIASED_SPEED)
    with (
        mock.patch.multiple(tiles, **paces),
        mock.patch.object(MaskedAttention, "merged", autospec=True, side_effect=MaskedAttention.merged) as merged,
        cuda_kernels("cudnn") if mesh.device_type == "cpu" else contextlib.nullcontext(),
    ):
        check(mesh, *args, **options)
    return merged.call_count


@pytest.mark.parametrize("kind", ["padded", "packed window"])
def test_masks_in_tiles_equal_one_process(pool, kind):
    assert max(pool.run(_in_tiles, (2,), check_parity, decoder, kind, 2600, seeds=())) > 0


@pytest.mark.parametrize("kind", ["padded", "packed window"])
def test_attention_split_by_its_queries_equals_one_process(pool, kind):
    pool.run(check_parity, (2, 2), decoder, kind, 1100, seeds=(), roles=("context", "context"))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_tokens_sent_to_their_experts_equal_one_process(pool, name):
    pool.run(check_parity, (2, 2), zoo.build, name, seeds=(), roles=("expert", "expert"))


@pytest.mark.parametrize("roles", [("pipeline", None), (None, "pipeline"), None], ids=str)
def test_microbatches_and_pipelines_equal_one_process(pool, roles):
    pool.run(check_parity, (2, 2), zoo.build, "gpt2", seeds=(0, 1), microbatches=3, roles=roles)


@pytest.mark.sweep
@pytest.mark.cuda
@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_zoo_equals_one_process(cuda_ranks, name):
    cuda_ranks.run(check_parity, (2,), zoo.build, name, seeds=(1,), optimal=False)


def test_products_in_strips_equal_one_process(pool):
    assert min(pool.run(test_async_tp._in_chunks, (2, 2), "llama", ("fsdp", "tensor"), {})) > 0


def test_a_head_in_chunks_equals_one_process(pool):
    assert pool.run(test_chunked_loss._losses, (2,), ["plain", "z-loss"], (0,))[0] == [1, 1]


def every_expert(name):
    """No rounding can change its routing."""
    return zoo.MODELS[name](num_experts_per_tok=4, hidden_size=64, output_router_logits=False)


def _in_bf16(mesh, build, args, options):
    torch.manual_seed(0)
    model, inputs = build(*args)
    expected = step(copy.deepcopy(model).to(mesh.device_type), _on(mesh.device_type, inputs))
    with small_heads():
        module = parallel(model, inputs, mesh, mp_policy=BF16, **options)
    found = seeded_step(module, inputs, mesh)
    compared = [name for name in expected if name.startswith(("grad", "output.loss"))]
    assert_same({name: found[name] for name in compared}, {name: expected[name] for name in compared}, 5e-2)


CONTEXT, EXPERT = {"roles": ("context", "context")}, {"roles": ("expert", "expert")}
IN_BF16 = {
    "short padded": (decoder, ("padded", 100), {}),
    "padded to where cuDNN gives NaN": (decoder, ("window", 832), {}),
    "causal by queries": (models.llama, (2, 1024), CONTEXT),
    "packed by queries": (decoder, ("packed", 4500), CONTEXT),
    "microbatches": (models.llama, (8, 64), {"microbatches": 2, "roles": ("data", "data")}),
    "chunked head": (models.llama, (8, 64), {"outputs": ("loss",), "roles": ("fsdp", "fsdp")}),
    "experts": (every_expert, ("mixtral",), {}),
    "sent to experts": (every_expert, ("mixtral",), EXPERT),
    "compiled": (models.llama, (4, 64), {"compile": True, "outputs": ("loss",), "cluster": CLUSTER}),
    "compiled experts": (every_expert, ("mixtral",), {"compile": True, **EXPERT}),
    "compiled pipeline": (models.llama, (8, 64), {"compile": True, "microbatches": 2, "roles": ("pipeline", "tensor")}),
}


@pytest.mark.cuda
@pytest.mark.parametrize("case", IN_BF16)
def test_the_kernels_of_bf16_follow_one_process_in_fp32(cuda_ranks, case):
    cuda_ranks.run(_in_bf16, (2, 2), *IN_BF16[case])


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "length"), [("padded", 8500), ("packed window", 8193)])
def test_tiles_in_bf16_follow_one_process_in_fp32(cuda_ranks, kind, length):
    assert max(cuda_ranks.run(_in_tiles, (2, 2), _in_bf16, decoder, (kind, length), {})) > 0


def _compiled_dropout(mesh):
    torch.manual_seed(0)
    model, inputs = models.gpt2(4, 32, 0.2, n_layer=1, n_embd=128)
    module = parallel(model, inputs, mesh, mp_policy=BF16, recompute="full")
    expected = seeded_step(module, inputs, mesh)
    assert_same(
        seeded_step(module, inputs, mesh, torch.compile(module, backend=autoparallel_backend())), expected, 5e-2
    )


def test_compiled_attention_drops_what_eager_drops(pool):
    pool.run(_compiled_dropout, (2,))


def _on(device, inputs):
    return mapped(as_inputs(inputs), lambda x: x.detach().to(device).requires_grad_(x.requires_grad))


def _compiled_flex(mesh):
    torch.manual_seed(0)
    model, inputs = flex(2)
    expected = step(densely(model).to(mesh.device_type), _on(mesh.device_type, inputs))
    compiled = torch.compile(parallel(model, inputs, mesh), backend=autoparallel_backend())
    assert_same(seeded_step(compiled, inputs, mesh), expected, 2e-3)


@pytest.mark.cuda
def test_compiled_flex_attention_has_the_right_gradients(cuda_ranks):
    cuda_ranks.run(_compiled_flex, (2,))


def _under_autocast(mesh):
    torch.manual_seed(0)
    model, inputs = Diffusion(), (torch.randn(6, 16), torch.randint(50, (6,)))
    module = parallel(model, inputs, mesh)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        expected = step(copy.deepcopy(model).to(mesh.device_type), _on(mesh.device_type, inputs))
        assert_same(seeded_step(module, inputs, mesh), expected, 2e-2)


def test_autocast_has_the_devices_own_policy(pool):
    pool.run(_under_autocast, (2, 2))


def test_a_failed_check_leaves_the_device_usable(pool):
    pool.run(test_checks.fails_everywhere, (2, 2), None)


def _resumed(mesh, folder):
    saved, loaded = (parallel(*models.llama(), mesh, seed) for seed in (0, 1))
    save_checkpoint(folder, 1, saved)
    load_checkpoint(folder, loaded)
    return all(torch.equal(whole(a), whole(b)) for a, b in zip(saved.parameters(), loaded.parameters(), strict=True))


def test_a_checkpoint_needs_no_other_backend(pool, tmp_path):
    assert all(pool.run(_resumed, (2, 2), tmp_path))


def _steps(mesh, *sizes, **config):
    """Yields the plan, and the files that made the host wait, after each step up to the first that is warm."""
    model, inputs = models.llama(*sizes, **config)
    with AutoParallel(model, lambda: inputs, mesh, BF16) as autop:
        autop.add_parameter_memory_constraint()
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)
    local = mapped(inputs, lambda x: by_batch(x, mesh).to_local()).kwargs
    optimizer = torch.optim.AdamW(module.parameters())
    for _ in range(FIRST_CALLS + 1):  # the first ones compare the replicas of the inputs in full
        with host_waits(mesh.device_type) as waits:
            outputs = module(**local)
            outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield planned, set(waits)


def _waits(mesh):
    """On the CPU, small inputs also get a checksum in every call."""
    expected = {"meetings.py"} if mesh.device_type == "cuda" else {"guards.py"}
    return [files - expected for _, files in _steps(mesh)]


def test_only_the_meeting_waits_for_the_device_in_a_warm_step(pool):
    for *_, last_cold, warm in pool.run(_waits, (2, 2)):
        assert last_cold and not warm


def _peak_over_the_plans(mesh):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 8192, "num_attention_heads": 8}
    before = torch.cuda.memory_allocated()
    for planned, _ in _steps(mesh, 8, 1024, **sizes):
        share = (torch.cuda.max_memory_allocated() - before) / planned.peak_memory
        torch.cuda.reset_peak_memory_stats()
    return share


@pytest.mark.cuda
def test_the_peak_of_a_warm_step_is_the_plans(cuda_ranks):
    assert max(cuda_ranks.run(_peak_over_the_plans, (2, 2))) <= 1.05


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_verify_runs_on_gpus():
    assert main(["verify", "tests.cli.targets:mlp", "--mesh", "2", "--random", "1", "--device", "cuda"]) == 0


@pytest.mark.cuda
@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(
    "story",
    [
        test_effects.a_side_output,
        test_effects.a_hook_that_needs_real_values,
        test_effects.backward_hooks,
        test_guards.a_plain_tensor_is_an_input,
        test_guards.a_number_that_keeps_changing_becomes_an_input,
        test_eager.a_step_in_python,
    ],
)
def test_the_python_around_the_graph(cuda_ranks, story, local):
    cuda_ranks.run(tell, (2, 2), story, local)


def _padded_and_accumulated(mesh):
    torch.manual_seed(0)
    model, generator, device = zoo.build("llama")[0], torch.Generator().manual_seed(0), mesh.device_type
    module = parallel(model, ForwardInputs((), test_padding.batch(6, 24, generator)), mesh, pad=test_padding.PAD)
    model.to(device)
    for context, sizes in zip((module.no_sync, contextlib.nullcontext), test_padding.STEPS, strict=True):
        batches = [{k: x.to(device) for k, x in test_padding.batch(*size, generator).items()} for size in sizes[:2]]
        own = batches[mesh.get_local_rank()]
        with context():
            output = module(**own)
            output.loss.backward()
        assert output.logits.shape[:2] == own["labels"].shape
        model(**test_padding.joined(batches)).loss.backward()
    assert_same(gradients(module), gradients(model))


def test_padded_batches_accumulate_under_no_sync(pool):
    pool.run(_padded_and_accumulated, (2,))


def _float8_product(mesh):
    device = device_of(mesh)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return
    for rows in (40, 57, 64):
        left, right = (torch.randn(rows, width, device=device).bfloat16() for width in (48, 32))
        left_scale, turned = float8.cast(left, float8.GRADIENTS, ((True, False),))
        right_scale, by_columns = float8.cast(right, float8.VALUES, ((False, True),))
        total = None
        for _ in range(2):
            total = add_scaled_product(total, left_scale, right_scale, turned, by_columns, torch.float32)
        expected = 2 * rounded(left, float8.GRADIENTS).float().T @ rounded(right, float8.VALUES).float()
        assert relative_error(total, expected) < 2e-3  # tensor cores add float8 products with fewer bits than float32


def test_float8_casts_and_products_round_as_documented(pool):
    pool.run(_float8_product, (2, 2))
