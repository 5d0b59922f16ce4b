"""Attention split by its queries, on real ranks."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

from autoparallel import AutoParallel, ForwardInputs, autoparallel_backend, plan
from autoparallel.ops.attention.rebalance import causal_tiles, clipped, kept, query_moves
from autoparallel.ops.attention.tiles import TRIANGLE
from tests import zoo
from tests.gpu.fake_cuda import rehearse
from tests.gpu.stand_ins import cuda_kernels
from tests.models import BF16, Function, llama
from tests.ops.attention import samples
from tests.ops.attention.test_models import small_tiles
from tests.parity import assert_same, by_batch, check_parity, mapped, placed, step
from tests.runtime.tools import parallel, seeded_step
from tests.search.planning import LiveBytes

SWEEP = pytest.mark.sweep
MESHES = [(3,), (4,), (2, 2)]


def context(mesh):
    return ("context",) * mesh.ndim


def one_row(build, *args, **kwargs):
    model, inputs = build(*args, **kwargs)
    return model, mapped(inputs, lambda tensor: tensor[1:2].clone())


def require_split(autop):
    assert "context-parallel" in str(autop.optimize_placement())


def attending(name, queries, keys):
    """Two rows, and two queries to a key head."""
    q, k, v = (torch.randn(2, *shape, 8, requires_grad=True) for shape in ((2, queries), (1, keys), (1, keys)))

    def attend(q, k, v, pad, ids):
        mask = (samples.STRUCTURED | samples.DENSE)[name](pad, ids) if name not in ("causal", "open") else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=name == "causal", enable_gqa=True)

    return Function(attend), (q, k, v, samples.paddings(keys)[:2], samples.documents(2, keys, 3))


def _masks(mesh, cases):
    for case in cases:
        check_parity(mesh, attending, *case, seeds=(), roles=context(mesh), constrain=require_split)


@pytest.mark.parametrize("mesh", [(3,), *(pytest.param(mesh, marks=SWEEP) for mesh in MESHES[1:])], ids=str)
def test_every_mask_equals_torch(ranks, mesh):
    ranks.run(_masks, mesh, [(name, 101, 101) for name in (*samples.STRUCTURED, "a slope")])


@pytest.mark.quick
def test_lengths_need_not_divide_or_match(ranks):
    """Of five queries, the fourth rank has none."""
    sizes = [("causal", 5, 5), ("causal", 70, 45), ("causal", 45, 70), ("open", 5, 9), ("padded keys", 37, 70)]
    ranks.run(_masks, (4,), [*sizes, ("window", 9, 9)])


DECODERS = [name for name, build in zoo.MODELS.items() if getattr(build, "args", ())[:1] == ("CausalLM",)]


def _decoder(mesh, name):
    check_parity(mesh, one_row, zoo.build, name, seeds=(), roles=context(mesh))
    check_parity(mesh, one_row, zoo.build, name, seeds=(0,), optimal=False)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param(name, mesh, marks=[SWEEP] * ((name, mesh) != ("mistral", (2, 2))))
        for name in (*DECODERS, "t5")
        for mesh in MESHES
    ],
    ids=str,
)
def test_a_batch_of_one_equals_one_process(ranks, name, mesh):
    ranks.run(_decoder, mesh, name)


def _arriving_split(mesh):
    torch.manual_seed(0)
    model, inputs = one_row(samples.decoder, "packed window")
    expected = step(copy.deepcopy(model), inputs)
    with AutoParallel(model, lambda: inputs, mesh, roles=context(mesh)) as autop:
        autop.add_input_constraints([(Shard(1),)] * len(inputs.kwargs))
        require_split(autop)
        module = autop.apply_placement(autop.optimize_placement())
    assert_same(step(module, mapped(inputs, lambda tensor: placed(tensor, mesh, [Shard(1)]))), expected)


def test_inputs_may_arrive_split_by_sequence(ranks):
    ranks.run(_arriving_split, (3,))


def _pipelined(mesh):
    options = {"roles": ("pipeline", "context"), "microbatches": 2, "recompute": "full"}
    check_parity(mesh, samples.decoder, "padded", seeds=(0,), constrain=require_split, **options)


def test_it_composes_with_a_pipeline_and_recomputation(ranks):
    ranks.run(_pipelined, (2, 2))


def _dropping(mesh):
    """The output is linear in the values, so backward must drop what forward dropped for the two sums to agree."""
    torch.manual_seed(0)
    inputs = ForwardInputs(tuple(torch.randn(1, 1, 64, 8, requires_grad=True) for _ in range(3)))
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.5, is_causal=True).sum())
    module = parallel(model, inputs, mesh, roles=context(mesh), recompute="full")
    given = mapped(inputs, lambda tensor: by_batch(tensor, mesh)).args
    first, second = (module(*given).full_tensor() for _ in range(2))
    first.backward()
    assert first != second
    torch.testing.assert_close((given[2].grad.full_tensor() * inputs.args[2]).sum(), first)


def test_backward_drops_what_forward_dropped(ranks):
    ranks.run(_dropping, (3,))


def _compiled(mesh, backend):
    torch.manual_seed(0)
    model, inputs = one_row(samples.decoder, "packed", attention_dropout=0.2, num_hidden_layers=1)
    module = parallel(model, inputs, mesh, roles=context(mesh))
    compiled = torch.compile(module, backend=autoparallel_backend() if backend == "ours" else backend)
    assert_same(seeded_step(module, inputs, mesh, compiled), seeded_step(module, inputs, mesh))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("ours", marks=SWEEP)])
def test_it_compiles(ranks, backend):
    ranks.run(_compiled, (2,), backend, timeout=1200)


def _by_cudas_kernels(mesh, kind, kernel):
    torch.manual_seed(0)
    model, inputs = one_row(samples.decoder, kind) if kind else llama(1, 100, use_cache=False)
    expected = step(model, inputs)
    policy = None if kernel == "efficient" else BF16
    with cuda_kernels(kernel) as calls, small_tiles():
        module = parallel(model, inputs, mesh, mp_policy=policy, cluster="h100", roles=context(mesh))
        actual = seeded_step(module, inputs, mesh)
    widened = {key: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for key, x in actual.items()}
    assert_same(widened, expected, *[5e-2] * bool(policy))
    return calls[f"{kernel}_backward"]


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        pytest.param(kind, kernel, marks=[SWEEP] * ((kind, kernel) != ("", "flash")))
        for kind in ("", "padded", "packed window")
        for kernel in ("flash", "efficient", "cudnn")
    ],
)
def test_it_keeps_the_contracts_of_cudas_kernels(ranks, kind, kernel):
    assert max(ranks.run(_by_cudas_kernels, (3,), kind, kernel)) >= 2


def test_it_runs_on_fake_cuda_tensors(fake_cuda):
    (names,) = fake_cuda(rehearse, llama, (), "flash", [None], False, mp_policy=BF16, roles=("context", "context"))
    assert {"aten::_scaled_dot_product_flash_attention_backward", "aten::logaddexp"} <= names


class Scored(TorchDispatchMode):
    """How many scores the attention kernels compute in forward."""

    scores = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.scores += args[0].shape[:3].numel() * args[1].shape[2] / (2 if args[4:5] == (True,) else 1)
        return op(*args, **kwargs or {})


def _measured(mesh, kind):
    torch.manual_seed(0)
    model, inputs = one_row(samples.decoder, kind, 2048) if kind else llama(1, 2048, use_cache=False)
    with AutoParallel(model, lambda: inputs, mesh, roles=context(mesh), recompute="none") as autop:
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)
    given = mapped(inputs, lambda ids: by_batch(ids, mesh)).kwargs
    with LiveBytes() as live, Scored() as scored:
        module(**given).loss.backward()
    assert live.peak <= planned.peak_memory
    return scored.scores, live.peak


@pytest.mark.parametrize("kind", ["", "packed", pytest.param("window", marks=SWEEP)])
def test_ranks_do_equal_work_and_more_of_them_hold_less(ranks, kind):
    two, four = (np.array(ranks.run(_measured, (count,), kind)) for count in (2, 4))
    assert four[:, 0].max() <= 1.15 * four[:, 0].min() and two[:, 0].max() <= 1.15 * two[:, 0].min()
    assert four[:, 1].max() < 0.7 * two[:, 1].max()


@pytest.mark.parametrize(("length", "ranks"), [(1 << 20, 64), (1 << 17, 8), (10_007, 3)])
def test_loans_level_causal_work_and_leave_each_query_with_one_rank(length, ranks):
    chunk, tiles = -(-length // ranks), causal_tiles(1, length, length)
    held = tuple(range(length)[rank * chunk : (rank + 1) * chunk] for rank in range(ranks))
    moves = query_moves(tiles, held, 1.0)
    runs = [[kept(held[r], r, moves), *(move.queries for move in moves if move.receiver == r)] for r in range(ranks)]
    ordered = sorted((run for own in runs for run in own), key=lambda run: run.start)
    assert [run.start for run in ordered] + [length] == [0] + [run.stop for run in ordered]
    scores = [
        sum(len(t.queries) * len(t.keys) / (1 + (t.kind == TRIANGLE)) for run in own for t in clipped(tiles, run))
        for own in runs
    ]
    assert max(scores) < 1.06 * min(scores)


def test_a_long_sample_uses_more_devices_than_it_has_heads():
    with torch.device("meta"):
        model, inputs = llama(1, 1 << 18, hidden_size=512, num_attention_heads=4, use_cache=False)
    few, many = (plan(model, inputs, mesh, "h100", BF16) for mesh in ((4,), (8, 4)))
    assert many.step_time < few.step_time / 4 and "context-parallel" in str(many)
