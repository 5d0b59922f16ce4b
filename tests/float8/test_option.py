"""`float8=True` rounds as documented, under any plan, and only where that is predicted to be faster."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autoparallel
from autoparallel import AutoParallel, Plan
from autoparallel.cost.cluster import PRESETS, resolve_cluster
from autoparallel.ops.oracle import check_rule, sample_node
from autoparallel.ops.registry import rule_of
from autoparallel.passes.float8 import kernels
from autoparallel.passes.float8.ops import own
from compat.kernels import scaled, scaled_mm
from tests import models
from tests.float8.models import CLUSTER, VOCABULARY, Block, Tagger, batch, converted, rounded, with_rounding
from tests.gpu.fake_cuda import rehearse
from tests.in_place.tools import planned_calls, train_both, under_ddp
from tests.models import BF16
from tests.parity import as_inputs, assert_same, by_batch, mapped, relative_error
from tests.passes.test_async_tp import narrow_chunks

SWEEP = pytest.mark.sweep
SHAPES = ((32, 80), (80, 32))


def step(model, inputs):
    """The loss gets a gradient of 1. Microbatches apply any other afterwards, so it would be rounded otherwise."""
    (loss := model(*inputs.args)).backward()
    return {"loss": loss} | {f"grad {name}": each.grad for name, each in model.named_parameters()}


def _equals_reference(mesh, seeds, options):
    torch.manual_seed(0)
    model, inputs = Tagger(), as_inputs(batch(5, 7))
    expected = step(with_rounding(copy.deepcopy(model)), inputs)
    with AutoParallel(model, lambda: inputs, mesh, **{"cluster": CLUSTER, "float8": True} | options) as autop:
        for seed in seeds:
            plan = autop.optimize_placement() if seed is None else autop.random_placement(seed)
            assert plan.float8 == SHAPES
            actual = step(autop.apply_placement(plan), mapped(inputs, lambda x: by_batch(x, mesh)))
            assert_same(actual, expected, note=f"seed {seed}")


@pytest.mark.parametrize(
    ("shape", "seeds", "options"),
    [
        pytest.param((3,), [None, 0], {}, marks=pytest.mark.quick),
        pytest.param((2, 2), range(8), {}, marks=SWEEP),
        pytest.param((2, 2), [None], {"roles": ("fsdp", "tensor"), "recompute": "full"}, marks=SWEEP),
        pytest.param((2, 2), [None, 0, 1], {"roles": ("pipeline", None), "microbatches": 2}, marks=SWEEP),
        pytest.param((2,), [None], {"compile": True}, marks=SWEEP),
    ],
    ids=str,
)
def test_every_plan_equals_one_process_that_rounds(ranks, shape, seeds, options):
    ranks.run(_equals_reference, shape, seeds, options)


def _in_chunks(mesh):
    with narrow_chunks() as run, mock.patch.object(kernels, "cast_alike", side_effect=kernels.cast_alike) as gathered:
        cluster = replace(CLUSTER, overlaps=True)
        _equals_reference(mesh, [0, 2], {"roles": ("tensor",), "cluster": cluster})
    assert any(len(call.args) == 7 for call in run.call_args_list)  # two scales and two matrices
    assert gathered.called


def test_tensor_parallelism_gathers_in_float8_and_reduces_in_chunks(ranks):
    ranks.run(_in_chunks, (3,))


def _as_ddp(mesh):
    torch.manual_seed(0)
    model = Tagger()
    reference = under_ddp(with_rounding(copy.deepcopy(model)), mesh)
    autoparallel.parallelize(model, mesh, cluster=CLUSTER, float8=True)
    train_both(model, reference, lambda: batch(2 + dist.get_rank(), int(torch.randint(5, 9, ()))), steps=2)
    assert planned_calls(model) == {"": 2}
    assert autoparallel.plan_of(model).float8 == SHAPES
    assert autoparallel.plan_of(model).padding


def test_parallelize_skips_padding_and_equals_ddp_that_rounds(ranks):
    ranks.run(_as_ddp, (3,))


def _stored(mesh, path):
    torch.manual_seed(0)
    model, inputs = Tagger(), as_inputs(batch(6, 8))
    module = autoparallel.auto_parallel(model, mesh, mapped(inputs, lambda x: by_batch(x, mesh)), plan=path)
    assert_same(step(module, mapped(inputs, lambda x: by_batch(x, mesh))), step(with_rounding(model), inputs))


@SWEEP
def test_a_stored_plan_brings_its_float8_to_another_cluster(ranks, tmp_path):
    plan = autoparallel.plan(Tagger(), batch(6, 8), (3,), CLUSTER, float8=True)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    ranks.run(_stored, (3,), tmp_path / "plan.json")


def _final_loss(mesh, float8):
    """Learn a fixed table of likely next tokens, and return the mean loss of the last steps."""
    torch.manual_seed(0)
    table = (3 * torch.randn(VOCABULARY, VOCABULARY)).softmax(-1)
    model = models.llama(vocab_size=VOCABULARY, hidden_size=32, intermediate_size=64)[0]
    autoparallel.parallelize(model, mesh, mp_policy=BF16, cluster=CLUSTER, float8=float8)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    torch.manual_seed(dist.get_rank())
    for _ in range(150):
        columns = [torch.randint(VOCABULARY, (8, 1))]
        for _ in range(15):
            columns.append(torch.multinomial(table[columns[-1][:, 0]], 1))
        (loss := model(input_ids=(ids := torch.cat(columns, 1)), labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert bool(autoparallel.plan_of(model).float8) == float8
    assert planned_calls(model) == {"": 150}
    return losses[0], sum(losses[-20:]) / 20


@SWEEP
def test_a_short_run_ends_at_the_loss_of_bf16(ranks):
    (first, wide), (_, narrow) = (ranks.run(_final_loss, (2,), float8)[0] for float8 in (False, True))
    print(f"from {first:.4f} to {wide:.4f} in bf16, and to {narrow:.4f} in float8")
    assert wide < 0.6 * first
    assert narrow != wide
    assert narrow == pytest.approx(wide, rel=0.02)


def planned(rows, cluster="h100", **options):
    with torch.device("meta"):
        model = nn.Sequential(Block(4096, 14336), Block(4096, 14336), Block(4096, 16))
        x = torch.empty(rows, 4096)
    return autoparallel.plan(model, x, (8,), cluster, mp_policy=BF16, roles=("fsdp",), **options)


def gathered_nbytes(plan):
    return sum(each["nbytes"] for each in plan.details["collectives"] if each["kind"] == "all-gather")


def test_large_layers_are_chosen_and_gathered_in_half_the_bytes():
    wide, narrow = planned(65536), planned(65536, float8=True)
    assert (wide.float8, narrow.float8) == ((), ((4096, 14336), (14336, 4096)))
    assert wide.step_time / PRESETS["h100"].float8_speed < narrow.step_time < 0.85 * wide.step_time
    assert gathered_nbytes(narrow) == pytest.approx(gathered_nbytes(wide) / 2, rel=0.01)
    assert "FSDP over dp, float8" in str(narrow)


@pytest.mark.parametrize(("rows", "cluster"), [(65536, "a100"), (8, "h100")])
def test_it_is_not_used_where_it_is_no_faster(rows, cluster):
    assert planned(rows, cluster, float8=True).digest() == planned(rows, cluster).digest()


def test_a_cluster_file_has_float8_only_if_it_or_its_preset_says_so(tmp_path):
    for text, speed in [('preset = "a100"', 1), ('preset = "h100"', 1.72), ('preset = "a100"\nfloat8_speed = 2', 2)]:
        (tmp_path / "lab.toml").write_text(text)
        assert resolve_cluster(tmp_path / "lab.toml").float8_speed == speed


@pytest.mark.quick
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_gets_the_sizes_and_layouts_that_cuda_requires(by_row, dtype):
    def as_on_cuda(left, right, left_scale, right_scale, bias, out_dtype, use_fast_accum):
        assert (left.stride(1), right.stride(0), right.shape[0] % 16, right.shape[1] % 16) == (1, 1, 0, 0)
        assert (left_scale.shape, right_scale.shape) in [((), ()), ((len(left), 1), (1, right.shape[1]))]
        assert not left_scale.ndim or out_dtype == torch.bfloat16
        return ((left.float() * left_scale) @ (right.float() * right_scale)).to(out_dtype)

    torch.manual_seed(0)
    for depth, columns in [(21, 5), (16, 32), (0, 16)]:
        left, right = torch.randn(depth, 7).to(kernels.GRADIENTS).T, torch.randn(depth, columns).to(kernels.VALUES)
        scales = (torch.rand(7, 1), torch.rand(1, columns)) if by_row else torch.rand(2)
        expected = ((left.float() * scales[0]) @ (right.float() * scales[1])).to(dtype)
        with mock.patch.object(scaled, "_has_kernel"), mock.patch.object(torch, "_scaled_mm", as_on_cuda):
            assert relative_error(scaled_mm(left, right, *scales, dtype), expected) < 1e-6


@SWEEP
def test_the_casts_that_a_gpu_compiles_round_alike_at_every_size():
    with mock.patch.object(scaled, "_GPUS", {"cpu"}):
        for rows in (24, 40, 56):
            x = torch.randn(rows, 32, dtype=torch.bfloat16)
            scale, by_rows, turned = kernels.cast(x, kernels.GRADIENTS, ((False, False), (True, False)))
            assert (by_rows.stride(), turned.stride()) == ((32, 1), (rows, 1))
            assert torch.equal(by_rows.float() * scale, rounded(x, kernels.GRADIENTS).float())
            assert torch.equal(turned.float(), by_rows.float().T)
    assert scaled._compiled.cache_info().currsize == 1


@pytest.mark.parametrize("dim", [None, 0, 1])
def test_every_split_of_a_maximum_gives_the_whole_one(dim):
    node, operands, results = sample_node(own.abs_max.default, [torch.randn(5, 7), dim, dim == 1, True], {})
    assert check_rule(node, rule_of(node), operands, results) > 0


def _tagger(recipe):
    return converted(Tagger(layers=1), recipe) if recipe else Tagger(layers=1), as_inputs(batch(8, 8))


@pytest.mark.parametrize(
    ("recipe", "compiled"),
    [(None, False), *(pytest.param(*x, marks=SWEEP) for x in [(None, True), ("tensorwise", True), ("rowwise", False)])],
)
def test_it_runs_on_cuda_tensors(fake_cuda, recipe, compiled):
    if recipe:
        pytest.importorskip("torchao")
    options = {"mp_policy": BF16, "float8": not recipe, "cluster": CLUSTER}
    for names in fake_cuda(rehearse, _tagger, (recipe,), "cudnn", [0, 1], compiled, **options):
        assert "aten::_scaled_mm" in names


def test_microbatches_add_to_a_gradient_in_the_product_if_torch_can(fake_cuda):
    slow_gpu = replace(PRESETS["h100"], half_flops=1e9, launch_seconds=1e-9, host_seconds=1e-9)
    options = {"mp_policy": BF16, "float8": True, "cluster": slow_gpu, "microbatches": 2, "roles": ("data", "data")}
    (names,) = fake_cuda(rehearse, _tagger, (None,), "cudnn", [None], **options)
    assert "aten::_scaled_mm" in names
    assert ("aten::_scaled_addmm_" in names) == scaled.can_add_scaled_product()
