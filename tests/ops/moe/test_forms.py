"""Experts are recognised by what they compute, and then equal one process wherever their tokens go."""

import functools
from unittest import mock

import pytest
import torch

from autoparallel.ir.kinds import GROUPED_PRODUCTS
from autoparallel.ops.moe import routing
from autoparallel.ops.moe.kinds import EXPERTS, EXPERTS_BACKWARD
from tests.ir.graphs import workload_of
from tests.ops.moe.forms import NOT_ROUTED, ROUTED, mixture
from tests.parity import check_parity

SWEEP = pytest.mark.sweep


def require_sent(autop):
    assert "expert-parallel" in str(autop.optimize_placement())


def in_rounds():
    return mock.patch.object(routing, "ROUND_NBYTES", 1)


@pytest.mark.quick
@pytest.mark.parametrize("form", ROUTED | NOT_ROUTED)
@pytest.mark.parametrize("k", [1, 2])
def test_only_what_is_provably_routed_becomes_one_op(form, k):
    graph = workload_of(*mixture(form, k=k)).graph
    assert len(graph.of_kind(EXPERTS)) == len(graph.of_kind(EXPERTS_BACKWARD)) == (form in ROUTED)
    assert form not in ROUTED or not any(map(graph.of_kind, GROUPED_PRODUCTS))


def _sent(mesh, form, seeds=(0, 1), **sizes):
    build = functools.partial(mixture, form, **sizes)
    with in_rounds():
        check_parity(mesh, build, seeds=(), roles=("expert",) * mesh.ndim, constrain=require_sent)
    check_parity(mesh, build, seeds=seeds, optimal=False)


@pytest.mark.parametrize(
    ("form", "mesh"),
    [
        pytest.param(
            form, mesh, marks=[SWEEP] * (mesh != (3,)) + [pytest.mark.quick] * (mesh == (3,) and form == "inverted")
        )
        for form in ROUTED
        for mesh in ((3,), (4,), (2, 2))
    ],
    ids=str,
)
def test_each_form_equals_one_process(ranks, form, mesh):
    ranks.run(_sent, mesh, form, experts=5)


@pytest.mark.parametrize("form", NOT_ROUTED)
def test_what_is_not_routed_still_equals_one_process(ranks, form):
    ranks.run(check_parity, (2,), mixture, form, seeds=(0,))


EDGES = {
    "one expert gets every token": {"k": 1, "favourite": 2},
    "a rank has no expert": {"experts": 3},
    "a rank has no token": {"rows": 3, "length": 1},
    "a rank has neither": {"experts": 3, "rows": 3, "length": 1, "k": 1, "favourite": 0},
    "eight choices": {"experts": 10, "k": 8},
}


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize(
    ("form", "mesh"),
    [
        pytest.param(form, mesh, marks=[SWEEP] * ((form, mesh) != ("inverted", (4,))))
        for form in ROUTED
        for mesh in ((4,), (2, 2))
    ],
    ids=str,
)
def test_any_routing_is_right(ranks, form, mesh, edge):
    ranks.run(_sent, mesh, form, seeds=(), **EDGES[edge])


def _transposed(mesh):
    from torch.distributed.device_mesh import DeviceMesh

    _sent(DeviceMesh("cpu", torch.tensor([[0, 2], [1, 3]])), "gathered", seeds=(), experts=7)


def test_experts_may_lie_in_another_order_than_the_ranks(ranks):
    ranks.run(_transposed, (2, 2))


def _in_microbatches(mesh, form):
    options = {"roles": ("pipeline", "expert"), "microbatches": 2, "constrain": require_sent}
    check_parity(mesh, functools.partial(mixture, form, rows=5), seeds=(0, 1), **options)


@pytest.mark.parametrize("form", [pytest.param(form, marks=[SWEEP] * (form != "one_hot")) for form in ROUTED])
def test_each_form_has_exact_microbatches_in_a_pipeline(ranks, form):
    ranks.run(_in_microbatches, (2, 2), form)
