"""Stock models under their masks, on real ranks."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoparallel import AutoParallel, ForwardInputs, autoparallel_backend, plan
from autoparallel.ops.attention import tiles
from tests.gpu.fake_cuda import rehearse
from tests.gpu.stand_ins import cuda_kernels
from tests.models import BF16, llama
from tests.ops.attention.samples import decoder
from tests.parity import assert_same, by_batch, check_parity, mapped, step
from tests.runtime.tools import parallel, seeded_step
from tests.search.planning import LiveBytes

KINDS = ["padded", "window", "packed", "packed window"]
SWEEP = pytest.mark.sweep


def small_tiles():
    """A GPU's, for sequences of a hundred tokens."""
    pace = tiles.Pace(16, 0.05, 0, 0)
    return mock.patch.multiple(tiles, TENSOR_CORES=pace, GPU=pace)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        pytest.param("packed window", (2,), marks=pytest.mark.quick),
        ("padded", (3,)),
        *(pytest.param(kind, (2, 2), marks=SWEEP) for kind in KINDS),
    ],
    ids=str,
)
def test_they_equal_one_process(ranks, kind, mesh):
    ranks.run(check_parity, mesh, decoder, kind, seeds=(0, 1, 2) if len(mesh) > 1 else (0,))


def _by_cudas_kernels(mesh, kind, kernel):
    torch.manual_seed(0)
    model, inputs = decoder(kind)
    expected = step(model, inputs)
    policy = None if kernel == "efficient" else BF16
    with cuda_kernels(kernel) as calls, small_tiles():
        actual = seeded_step(parallel(model, inputs, mesh, 1, mp_policy=policy, cluster="h100"), inputs, mesh)
    widened = {key: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for key, x in actual.items()}
    assert_same(widened, expected, *[5e-2] * bool(policy))
    return calls[f"{kernel}_backward"] + calls["varlen_backward"]  # flash takes packed rows as one call


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        pytest.param(kind, kernel, marks=[SWEEP] * ((kind, kernel) != ("padded", "cudnn")))
        for kind in KINDS
        for kernel in ("flash", "efficient", "cudnn")
    ],
)
def test_tiles_keep_the_contracts_of_cudas_kernels(ranks, kind, kernel):
    assert max(ranks.run(_by_cudas_kernels, (2,), kind, kernel)) >= 2


def _compiled(mesh, backend):
    torch.manual_seed(0)
    model, inputs = decoder("packed", attention_dropout=0.2, num_hidden_layers=3)
    module = parallel(model, inputs, mesh, recompute="full" if backend == "ours" else "none")
    compiled = torch.compile(module, backend=autoparallel_backend() if backend == "ours" else backend)
    for rolled in range(2):  # the second batch has other tiles
        inputs.kwargs["position_ids"].copy_(inputs.kwargs["position_ids"].roll(17 * rolled, 1))
        assert_same(seeded_step(module, inputs, mesh, compiled), seeded_step(module, inputs, mesh))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("ours", marks=SWEEP)])
def test_a_compiled_step_takes_the_tiles_of_each_batch(ranks, backend):
    ranks.run(_compiled, (2,), backend, timeout=1200)


class Largest(TorchDispatchMode):
    """The most elements that the last two dimensions of any tensor have."""

    numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.numel = max(self.numel, x.shape[-2:].numel() if x.ndim > 2 else 0)
        return result


def _measured(mesh, kind, length):
    model, inputs = decoder(kind, length, num_hidden_layers=1)
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)
    local = mapped(inputs, lambda ids: by_batch(ids, mesh).to_local()).kwargs
    with LiveBytes() as live, Largest() as largest:
        module(**local).loss.backward()
    return largest.numel, live.peak / planned.peak_memory


@pytest.mark.parametrize("kind", ["padded", "packed window"])
def test_no_step_makes_a_whole_mask(ranks, kind):
    ((numel, share),) = ranks.run(_measured, (1,), kind, 1024)
    assert numel <= 1024**2 / 4 and share <= 1


def _rehearsed(*args, **options):
    with small_tiles():
        return rehearse(*args, **options)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=SWEEP)])
def test_tiles_run_on_fake_cuda_tensors(fake_cuda, compiled):
    (names,) = fake_cuda(_rehearsed, decoder, ("padded",), "flash", [0], compiled, mp_policy=BF16)
    fused = {f"aten::_scaled_dot_product_{kernel}_attention_backward" for kernel in ("flash", "efficient")}
    assert {"autoparallel::opaque"} <= names if compiled else fused <= names


def test_llama_at_32k_tokens_is_predicted_near_its_unmasked_time_and_memory():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model, inputs = llama(8, 1 << 15, use_cache=False, **sizes)

    def planned(*names):
        extra = {name: inputs.kwargs["labels"].clone() for name in names}
        return plan(model, ForwardInputs((), inputs.kwargs | extra), (8,), "h100", BF16)

    plain = planned()
    for masked in (planned("attention_mask"), planned("position_ids")):
        assert plain.step_time < masked.step_time < 1.15 * plain.step_time
        assert masked.peak_memory < 1.15 * plain.peak_memory
