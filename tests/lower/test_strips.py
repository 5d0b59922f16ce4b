"""Products that run beside the collectives of tensor parallelism."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from autoparallel import Plan, plan
from autoparallel.checks.parallel import FREE_LINKS
from autoparallel.lower.strips import ProductInStrips
from autoparallel.planner.request import precision
from autoparallel.planner.settings import OVERLAPPED_PRODUCTS
from autoparallel.schedule import strips
from tests import zoo
from tests.gpu.fake_cuda import rehearse
from tests.models import BF16, llama
from tests.parity import assert_same, check_parity
from tests.planner.planning import planner_for
from tests.runtime.tools import parallel, seeded_step

# Links so slow, and launches so quick, that strips pay at a test's sizes.
CLUSTER = replace(FREE_LINKS, node_bandwidth=1e9, memory_bandwidth=1e15, element_rate=1e15, overlaps=True)


@contextlib.contextmanager
def narrow_strips():
    with (
        mock.patch.multiple(strips, LEAST_STRIP_NBYTES=1, LEAST_STRIP_WIDTH=1),
        mock.patch.object(ProductInStrips, "run", autospec=True, side_effect=ProductInStrips.run) as run,
    ):
        yield run


def _in_strips(mesh, name, roles, options):
    with narrow_strips() as run:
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
    assert min(ranks.run(_in_strips, mesh, name, roles, options)) > 0


def _compiled(mesh):
    torch.manual_seed(0)
    model, inputs = llama(num_hidden_layers=1)
    with narrow_strips() as run:
        module = parallel(model, inputs, mesh, roles=("tensor",), cluster=CLUSTER)
        compiled = torch.compile(module, backend="aot_eager")
        assert_same(seeded_step(module, inputs, mesh, compiled), seeded_step(module, inputs, mesh))
    return run.call_count


def test_a_compiled_step_has_them_too(ranks):
    assert min(ranks.run(_compiled, (2,))) >= 2


def _rehearsed():
    with narrow_strips() as run:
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
        for without in ((), (OVERLAPPED_PRODUCTS,))
    )
    waited = [sum(e.end - e.start for e in each.events if e.step.kind == "wait") for each in (ours, plain)]
    assert ours.has_strips and waited[0] < 0.6 * waited[1] and ours.step_time < 0.95 * plain.step_time
    pairs = itertools.pairwise(event.step for event in ours.events[ours.forward_steps :])
    assert sum(first.node.kind == "aten::mm" and second.kind == "wait" for first, second in pairs) >= 4


def test_a_plan_keeps_them_only_where_collectives_run_beside_compute(tmp_path):
    on_gpus, on_cpus = (plan(*large(), (8,), name, memory_budget="1TiB", roles=("tensor",)) for name in ("h100", "cpu"))
    on_gpus.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").overlaps_products and not on_cpus.overlaps_products
