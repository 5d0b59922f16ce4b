"""Products that run beside the collectives of tensor parallelism."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from autoparallel import Plan, plan
from autoparallel.cli.checks.parallel import FREE_LINKS
from autoparallel.options import ASYNC_TP
from autoparallel.passes import async_tp
from autoparallel.schedule.collectives import Wait
from autoparallel.search.request import precision
from tests import zoo
from tests.gpu.fake_cuda import rehearse
from tests.models import BF16, llama
from tests.parity import assert_same, check_parity
from tests.runtime.tools import parallel, seeded_step
from tests.search.planning import planner_for

# Links so slow, and launches so quick, that chunks pay at a test's sizes.
CLUSTER = replace(FREE_LINKS, node_bandwidth=1e9, memory_bandwidth=1e15, element_rate=1e15, overlaps=True)


@contextlib.contextmanager
def narrow_chunks():
    with (
        mock.patch.multiple(async_tp, LEAST_CHUNK_NBYTES=1, LEAST_CHUNK_WIDTH=1),
        mock.patch.object(async_tp, "multiply_in_chunks", side_effect=async_tp.multiply_in_chunks) as run,
    ):
        yield run


def _in_chunks(mesh, name, roles, options):
    with narrow_chunks() as run:
        check_parity(mesh, zoo.build, name, seeds=(0, 2), roles=roles, cluster=CLUSTER, **options)
    return run.call_count


@pytest.mark.parametrize(
    ("name", "mesh", "roles", "options"),
    [
        pytest.param("gpt2", (3,), ("tensor",), {"recompute": "full"}, marks=pytest.mark.quick),
        ("llama", (2, 2), ("pipeline", "tensor"), {"microbatches": 2}),
        *(
            pytest.param(name, (2, 2), ("fsdp", "tensor"), {}, marks=pytest.mark.sweep)
            for name in ("t5", "bert", "vit")
        ),
    ],
    ids=str,
)
def test_they_equal_one_process(ranks, name, mesh, roles, options):
    assert min(ranks.run(_in_chunks, mesh, name, roles, options)) > 0


def _compiled(mesh):
    torch.manual_seed(0)
    model, inputs = llama(num_hidden_layers=1)
    with narrow_chunks() as run:
        module = parallel(model, inputs, mesh, roles=("tensor",), cluster=CLUSTER)
        compiled = torch.compile(module, backend="aot_eager")
        assert_same(seeded_step(module, inputs, mesh, compiled), seeded_step(module, inputs, mesh))
    return run.call_count


def test_a_compiled_step_has_them_too(ranks):
    assert min(ranks.run(_compiled, (2,))) >= 2


def _rehearsed():
    with narrow_chunks() as run:
        rehearse(llama, (), "flash", [0], mp_policy=BF16, roles=("fsdp", "tensor"))
    return run.call_count


def test_they_run_on_fake_cuda_tensors(fake_cuda):
    assert fake_cuda(_rehearsed) > 0


def large():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        return llama(2, 8192, use_cache=False, **sizes)


def test_they_hide_most_of_the_reductions_and_weights_gradients_fill_backwards_waits():
    settings = {"roles": ("tensor",), "recompute": "none", **precision(BF16)}
    ours, plain = (
        planner_for(*large(), (8,), settings=settings | {"without": without}).best().simulation
        for without in ((), (ASYNC_TP,))
    )
    waited = [sum(e.end - e.start for e in each.events if isinstance(e.instruction, Wait)) for each in (ours, plain)]
    assert any(isinstance(instr, async_tp.AsyncProduct) for instr in ours.instructions)
    assert waited[0] < 0.6 * waited[1] and ours.step_time < 0.95 * plain.step_time
    pairs = itertools.pairwise(event.instruction for event in ours.events[ours.forward_instructions :])
    assert sum(first.node.kind == "aten::mm" and isinstance(second, Wait) for first, second in pairs) >= 4


def test_a_plan_keeps_them_only_where_collectives_run_beside_compute(tmp_path):
    on_gpus, on_cpus = (plan(*large(), (8,), name, memory_budget="1TiB", roles=("tensor",)) for name in ("h100", "cpu"))
    on_gpus.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").overlaps_products and not on_cpus.overlaps_products
