"""What Inductor may do on a GPU: not time the kernels that replicas run, and not replay what the host decides."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.distributed.tensor import Replicate, Shard

from autoparallel import AutoParallel
from tests.parity import placed
from tests.runtime.tools import parallel

pytestmark = pytest.mark.quick


def times_kernels():
    """Whether Inductor would now pick, by timing them, among kernels that round differently."""
    timed = config.triton.autotune_pointwise or config.dynamic_scale_rblock or config.shape_padding
    return timed and not getattr(config, "deterministic", False)


def _timed_in_forward(mesh, is_repeated, compiles_itself, options=None):
    """Inductor stops where it would generate code."""
    model, x, seen = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4, bias=False)), torch.randn(64, 8), []
    layout = (Replicate() if is_repeated else Shard(0),)

    def generate(graph, *_, **__):
        seen.append(times_kernels())
        raise NotImplementedError("no code")

    roles = None if is_repeated else ("data",)
    with AutoParallel(model, lambda: (x,), mesh, cluster="h100", compile=compiles_itself, roles=roles) as autop:
        autop.add_input_constraints([layout])
        autop.add_output_constraints([layout])
        module = autop.apply_placement()
    with mock.patch("torch._inductor.compile_fx.fx_codegen_and_compile", generate), pytest.raises(Exception) as caught:
        (module if compiles_itself else torch.compile(module, options=options))(placed(x, mesh, layout))
    return seen[0] if seen else str(caught.value)


@pytest.mark.parametrize(("is_repeated", "compiles_itself"), [(True, True), (True, False), (False, True)])
def test_kernels_are_not_picked_by_timing_where_ranks_repeat_forward_work(ranks, is_repeated, compiles_itself):
    assert ranks.run(_timed_in_forward, (2,), is_repeated, compiles_itself) == [not is_repeated] * 2


def test_asking_for_timed_kernels_cannot_part_the_replicas(ranks):
    for found in ranks.run(_timed_in_forward, (2,), True, False, {"coordinate_descent_tuning": True}):
        assert found is False if hasattr(config, "deterministic") else "Compile in the default mode" in found


def _captured(mesh):
    module = torch.compile(parallel(nn.Dropout(), (torch.ones(8, 4),), mesh), backend="aot_eager")
    module(torch.ones(4, 4))
    with (
        mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True),
        pytest.raises(RuntimeError, match="Compile without CUDA graphs"),
    ):
        module(torch.ones(4, 4))


def test_what_reads_the_device_or_reseeds_stays_out_of_cuda_graphs(ranks):
    """Inductor goes by a tag, where torch has it. A capture that takes the op all the same is refused."""
    if hasattr(torch.Tag, "cudagraph_unsafe"):
        assert torch.Tag.cudagraph_unsafe in torch.ops.autoparallel.opaque.default.tags
    ranks.run(_captured, (2,))
