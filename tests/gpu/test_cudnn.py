"""Attention avoids the sizes that cuDNN refuses or gets wrong, and gives it few sizes to build plans for."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autoparallel.ops.attention import tiles
from autoparallel.ops.attention.attend import MaskedAttention
from autoparallel.ops.attention.formula import TRUE, Comparison, Flag, Mask, all_of
from compat import kernels
from tests.gpu.stand_ins import cuda_kernels
from tests.models import BF16
from tests.ops.attention import samples
from tests.ops.attention.test_context import attending, context
from tests.ops.attention.test_models import small_tiles
from tests.parity import as_inputs, assert_same, relative_error, step
from tests.runtime.tools import parallel, seeded_step

CPU = torch.device("cpu")
PACKED = all_of(Comparison("le", 0, 1), Comparison("ge", 0, 1))


def operands(queries, keys, rows=1, score=0.0):
    """Queries, keys, values and a gradient, with every score near `score`."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(rows, 1, size, 16, generator=generator) for size in (queries, keys, keys, queries))
    q[..., 0], k[..., 0] = 4, score
    return [x.bfloat16() for x in (q, k, v, grad)]


def assert_right(results, q, k, v, grad, mask):
    """The first feature is left out, since it only shifts the scores and magnifies rounding."""
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*leaves, mask if mask is None or mask.dtype == torch.bool else mask.double())
    for actual, expected in zip(results, [out, *torch.autograd.grad(out, leaves, grad.double())], strict=False):
        assert relative_error(actual[..., 1:].double(), expected[..., 1:], 1e-3) < 5e-2


def attend(q, k, v, grad, mask, kernel=None):
    out, state = kernels.attention(q, k, v, mask, 0.0, False, None, kernel)
    return out, *kernels.attention_backward(grad, q, k, v, mask, out, state, 0.0, False, None, False)[:3]


def test_the_stand_in_has_the_faults_of_cudnn():
    with cuda_kernels("cudnn"):
        _, dq, dk, _ = attend(*operands(192, 192, score=-120), torch.ones(1, 1, 192, 192).bool(), "cudnn")
        assert dq.isnan().all() and dk.isfinite().all()
        assert attend(*operands(1, 128, score=-120), None, "cudnn")[2].isnan().all()
        with pytest.raises(AssertionError, match="no single key"):
            attend(*operands(8, 1), None, "cudnn")


@pytest.mark.quick
@pytest.mark.parametrize(("queries", "keys"), [(192, 192), (832, 832), (100, 320), (1, 128), (128, 128), (200, 200)])
@pytest.mark.parametrize("mask", [None, torch.bool, torch.bfloat16])
@pytest.mark.parametrize("score", [0, -120])
def test_low_scores_and_queries_that_see_no_key_give_no_nan(queries, keys, mask, score):
    given, seen = operands(queries, keys, score=score), torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(-3)
    seen[..., -1, :] = True
    bias = {None: None, torch.bool: seen, torch.bfloat16: torch.where(seen, 0, -torch.inf).bfloat16()}[mask]
    with cuda_kernels("cudnn") as calls:
        assert_right(attend(*given, bias), *given, bias)
    assert calls["cudnn_backward"] == (queries in (128, 200))


def in_tiles(masked, vectors, q, k, v, grad):
    tiling = masked.tiling(q, k, v, CPU, "")
    out, state = masked.forward(q, k, v, vectors, tiling)
    mask = Mask(masked.with_causal, vectors, q.shape[2], k.shape[2], CPU).evaluate()
    assert_right([out, *masked.backward(grad, q, k, v, vectors, out, state)], q, k, v, grad, mask)


@pytest.mark.parametrize("length", [129, 257, 320])
@pytest.mark.parametrize("formula", [Comparison("gt", offset=-64), Flag(0), PACKED], ids=["window", "padded", "packed"])
def test_each_tile_gets_a_kernel_that_takes_its_sizes(formula, length):
    """The last square of the grid has one key, or leaves half of cuDNN's last block empty."""
    ids = samples.documents(2, length, 2)
    vectors = [samples.keys(ids), samples.queries(ids)] if formula == PACKED else [samples.keys(ids < ids.max())]
    with cuda_kernels("cudnn"), mock.patch.object(tiles, "TENSOR_CORES", tiles.Pace(32, 0.05, 0, 0)):
        in_tiles(MaskedAttention(formula, True, 0.0, None), vectors, *operands(length, length, 2, score=-120))


def _split_by_queries(mesh, length):
    torch.manual_seed(0)
    model, inputs = attending("causal", length, length)
    expected = step(model, as_inputs(inputs))
    with cuda_kernels("cudnn") as calls, small_tiles():
        module = parallel(model, inputs, mesh, mp_policy=BF16, cluster="h100", roles=context(mesh))
        found = seeded_step(module, inputs, mesh)
    compared = [name for name in expected if name.startswith("grad") and expected[name] is not None]
    assert_same({name: found[name] for name in compared}, {name: expected[name] for name in compared}, 5e-2)
    return calls["cudnn"]


def test_a_loan_of_one_query_gets_a_kernel_that_takes_it(ranks):
    assert max(ranks.run(_split_by_queries, (4,), 10)) > 0


@pytest.mark.parametrize("formula", [Flag(0), PACKED], ids=["padded", "packed"])
def test_masks_that_change_with_each_batch_give_cudnn_few_shapes(formula):
    """The grid has 64 squares a side, as at 32,768 tokens."""
    length, masked = 256, MaskedAttention(formula, True, 0.0, None)
    with cuda_kernels("cudnn") as calls, mock.patch.object(tiles, "TENSOR_CORES", tiles.Pace(4, 0.35, 100, 10)):
        for seed in range(40):
            ids = samples.documents(1, length, 2, seed)
            vectors = [samples.keys(ids), samples.queries(ids)] if formula == PACKED else [samples.keys(ids == 0)]
            in_tiles(masked, vectors, *operands(length, length))
    assert len(calls.cudnn_shapes) <= (16 if formula == PACKED else 31) and calls["cudnn"] >= 40


def test_a_mask_that_never_changes_keeps_its_tiles_whole():
    masked, (q, k, v, _) = MaskedAttention(TRUE, True, 0.0, None), operands(4096, 4096)
    chosen = [tiles.Tile(tiles.TRIANGLE, range(1000), range(1000))]
    with cuda_kernels("cudnn"):
        tiling = masked.tiling(q, k, v, CPU, "")
    assert list(tiling.calls(chosen, masked.with_causal)) == [(chosen[0], "cudnn")]
