"""A projection to a vocabulary and its loss, in chunks of tokens."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard

from autoparallel import AutoParallel, Plan, auto_parallel, autoparallel_backend, parallelize, plan, plan_of
from autoparallel.passes.chunked_loss.loop import ChunkLoop
from autoparallel.runtime.regions.lean import Forms
from tests import zoo
from tests.gpu.fake_cuda import rehearse
from tests.ir.graphs import workload_of
from tests.models import BF16, gpt2, llama
from tests.parity import as_inputs, assert_same, by_batch, check_parity, mapped, step
from tests.passes.losses import CLUSTER, HOISTED, REDONE, WHOLE, predictor, small_heads
from tests.runtime.tools import parallel, seeded_step
from tests.search.planning import LiveBytes

SWEEP = pytest.mark.sweep


def counting_loops():
    return mock.patch.object(ChunkLoop, "run", autospec=True, side_effect=ChunkLoop.run)


@pytest.mark.quick
@pytest.mark.parametrize("loss", [*HOISTED, *REDONE, "returned"])
def test_backward_runs_early_only_where_that_is_exact(loss):
    with small_heads():
        nodes = workload_of(*predictor(loss)).graph.nodes
    assert any(node.hoisted for node in nodes) == (loss in HOISTED)
    assert any(node.runs_in_chunks for node in nodes) == (loss not in WHOLE)


def test_float16_waits_for_the_losss_scale():
    model, inputs = predictor("plain")
    with small_heads():
        assert not any(node.hoisted for node in workload_of(model.half(), inputs).graph.nodes)


def _losses(mesh, names, seeds, **options):
    """How many loops each ran under its best plan."""
    loops = []
    for at, name in enumerate(names):
        build = lambda: predictor(name, bias=at % 2 == 1, tied=at % 3 == 1)  # noqa: B023, E731
        with small_heads():
            with counting_loops() as run:
                check_parity(mesh, build, seeds=(), roles=("fsdp",) * mesh.ndim, cluster=CLUSTER, **options)
            check_parity(mesh, build, seeds=seeds, optimal=False, **options)
        loops.append(run.call_count)
    return loops


@pytest.mark.parametrize(("mesh", "seeds"), [((2,), (0,)), pytest.param((2, 2), range(6), marks=SWEEP)], ids=str)
def test_every_loss_equals_one_process(ranks, mesh, seeds):
    assert ranks.run(_losses, mesh, list(HOISTED), seeds)[0] == [1] * len(HOISTED)
    assert ranks.run(_losses, mesh, list(REDONE), seeds, recompute="full")[0] == [2] * len(REDONE)
    assert ranks.run(_losses, mesh, list(WHOLE), seeds)[0] == [0] * len(WHOLE)


def _split_vocabulary(mesh, name):
    def split(autop):
        autop.pin("head", (Shard(0), Shard(2)))

    with small_heads(), counting_loops() as run:
        cluster = replace(CLUSTER, node_bandwidth=1e6)
        check_parity(mesh, predictor, name, 6, 40, seeds=(), constrain=split, roles=("fsdp", "tensor"), cluster=cluster)
    return run.call_count


@pytest.mark.quick
@pytest.mark.parametrize("name", ["plain", pytest.param("z-loss", marks=SWEEP)])
def test_the_vocabulary_may_be_split_too(ranks, name):
    assert ranks.run(_split_vocabulary, (2, 2), name) == [1] * 4


def _scaled_or_ignored(mesh):
    torch.manual_seed(0)
    model, (ids, labels) = predictor("plain", tied=True)
    with small_heads():
        module = parallel(model, as_inputs((ids, labels)), mesh, cluster=CLUSTER)
    for given, factors in ((labels, (1 / 3, -2.0)), (torch.full_like(labels, -100), (1.0,))):
        losses = model(ids, given), module(by_batch(ids, mesh), by_batch(given, mesh)).full_tensor()
        torch.testing.assert_close(*losses, equal_nan=True)
        for loss, factor in ((loss, factor) for loss in losses for factor in factors):
            (loss * factor).backward(retain_graph=True)
        assert_same(*({name: each.grad for name, each in m.named_parameters()} for m in (module, model)))
    with torch.no_grad(), small_heads(), counting_loops() as run:
        loss = module(by_batch(ids, mesh), by_batch(labels, mesh))
        torch.testing.assert_close(loss.full_tensor(), model(ids, labels))
    assert run.call_count == 1


def test_a_loss_may_be_scaled_differentiated_twice_or_have_no_labels(ranks):
    ranks.run(_scaled_or_ignored, (2,))


def _stock(mesh, name, options):
    def build():
        return zoo.MODELS[name](vocab_size=199, **{"output_router_logits": False} if name == "mixtral" else {})

    torch.manual_seed(0)
    model, inputs = build()
    expected = step(copy.deepcopy(model), inputs)
    expected = {name: value for name, value in expected.items() if name.startswith(("grad", "output.loss"))}
    with (
        small_heads(),
        AutoParallel(model, lambda: inputs, mesh, outputs=("loss",), cluster=CLUSTER, **options) as autop,
    ):
        assert any(node.hoisted for node in autop._workload.graph.nodes)
        for planned in (autop.optimize_placement(), autop.random_placement(0), autop.random_placement(1)):
            actual = step(autop.apply_placement(planned), mapped(inputs, lambda tensor: by_batch(tensor, mesh)))
            assert_same({name: actual[name] for name in expected}, expected)


WAYS = {
    "whole": {},
    "microbatches": {"microbatches": 3},
    "pipeline": {"microbatches": 2, "roles": ("pipeline", None)},
}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[SWEEP] * ((name, way) != ("gpt2", "pipeline")))
        for name in ("gpt2", "llama", "gemma2", "bert", "mixtral", "t5")
        for way in WAYS
    ],
)
def test_stock_models_equal_one_process(ranks, name, way):
    ranks.run(_stock, (2, 2), name, WAYS[way])


def _half_and_compiled(mesh, backend):
    torch.manual_seed(0)
    model, inputs = predictor("plain", bias=True)
    inputs = as_inputs(inputs)
    expected = seeded_step(parallel(model, inputs, mesh, mp_policy=BF16), inputs, mesh)
    with small_heads(), counting_loops() as run:
        module = parallel(model, inputs, mesh, mp_policy=BF16, roles=("fsdp",), cluster=CLUSTER)
        compiled = torch.compile(module, backend=autoparallel_backend() if backend == "ours" else backend)
        for each in (module, compiled):
            assert_same(seeded_step(module, inputs, mesh, each), expected, 3e-2)
    assert run.call_count == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("ours", marks=SWEEP)])
def test_it_compiles_in_half_precision(ranks, backend):
    ranks.run(_half_and_compiled, (2,), backend, timeout=1200)


def _rehearsed():
    with small_heads(), counting_loops() as run:
        (names,) = rehearse(predictor, ("plain", 512, 8192), "flash", [None], mp_policy=BF16, roles=("fsdp", "fsdp"))
    return run.call_count, names


def test_it_runs_on_fake_cuda_tensors(fake_cuda):
    loops, names = fake_cuda(_rehearsed)
    assert loops == 1 and "aten::nll_loss_backward" in names


def _measured(mesh):
    torch.manual_seed(0)
    model, inputs = predictor("plain", 8, 64, vocabulary=2000)
    with small_heads(), AutoParallel(model, lambda: inputs, mesh) as autop:
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)
    given = [by_batch(tensor, mesh) for tensor in inputs]
    with LiveBytes() as live:
        module(*given).backward()
    return live.peak, planned.peak_memory


def test_the_logits_never_exist_whole(ranks):
    for peak, planned in ranks.run(_measured, (2,)):
        assert peak <= planned < 8 * 64 * 2000 * 4 / 2 / 4


def test_the_memory_of_the_logits_buys_less_recomputation():
    with torch.device("meta"):
        model, inputs = llama(16, 4096, vocab_size=128_000, hidden_size=1024, intermediate_size=4096, use_cache=False)
    whole = plan(model, inputs, (8,), "h100", BF16)
    chunked = plan(model, inputs, (8,), "h100", BF16, outputs=("loss",), memory_budget=whole.peak_memory // 2)
    assert not chunked.details["seconds"].get("recomputation")


def test_a_fused_qkv_is_no_loss_and_so_is_recomputed():
    def activations(layers):
        with torch.device("meta"):
            model, inputs = gpt2(64, 32, n_embd=512, n_layer=layers, use_cache=False)
        return plan(model, inputs, (1,), "h100", recompute="full", optimizer=None).details["peak_nbytes"]["activations"]

    assert activations(4) - activations(3) < 1.5 * 64 * 32 * 512 * 4


def test_memory_to_spare_buys_larger_chunks(tmp_path):
    with torch.device("meta"):
        job = llama(4, 4096, vocab_size=128_000, hidden_size=1024, use_cache=False)
    roomy = plan(*job, (1,), "h100", BF16, outputs=("loss",))
    tight = plan(*job, (1,), "h100", BF16, outputs=("loss",), memory_budget=roomy.peak_memory // 2)
    assert roomy.loss_chunk_scale > tight.loss_chunk_scale and roomy.step_time < 0.98 * tight.step_time
    roomy.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").loss_chunk_scale == roomy.loss_chunk_scale


def _in_larger_chunks(mesh):
    torch.manual_seed(0)
    model, inputs = predictor("plain", 8, 16)
    expected, counts = step(copy.deepcopy(model), as_inputs(inputs)), []
    for scale in (1, 4):
        with small_heads(), AutoParallel(model, lambda: inputs, mesh) as autop, counting_loops() as run:
            module = autop.apply_placement(replace(autop.optimize_placement(), loss_chunk_scale=scale))
            assert_same(step(module, mapped(as_inputs(inputs), lambda tensor: by_batch(tensor, mesh))), expected)
        counts.append(run.call_args.args[0]._chunks.count)
    return counts


def test_a_plans_larger_chunks_give_the_same_numbers(ranks):
    (usual, larger), _ = ranks.run(_in_larger_chunks, (2,))
    assert 1 < larger <= usual / 2


def _with_no_axis_that_splits_tokens(mesh, options):
    torch.manual_seed(0)
    model, inputs = predictor("plain", 8, 16)
    expected = step(copy.deepcopy(model), as_inputs(inputs))
    stays_padded = mock.patch.object(Forms, "unpadded", lambda self, left_out, *_: self.padded(left_out))
    with small_heads(), counting_loops() as run, stays_padded:
        if options is None:
            module = parallelize(model, mesh)
        else:
            module = auto_parallel(model, mesh, inputs, **options)
            inputs = tuple(by_batch(tensor, mesh) for tensor in inputs)
        assert_same(step(module, as_inputs(inputs)), expected)
    assert plan_of(module).padding is None
    return run.call_count


@pytest.mark.parametrize(
    ("shape", "options"), [((1,), {}), ((2,), {"roles": ("pipeline",), "microbatches": 2}), ((2,), None)]
)
def test_it_needs_no_axis_that_splits_the_tokens(ranks, shape, options):
    assert any(ranks.run(_with_no_axis_that_splits_tokens, shape, options))
