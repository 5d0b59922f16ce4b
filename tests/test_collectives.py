"""Regions sharded by hand equal the same code on one device, gradients included."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

from autoparallel import CaptureError, plan, with_sharding_constraint
from autoparallel import collectives as c
from examples import moe_all_to_all
from tests.parity import TOLERANCE, check_parity
from tests.search.planning import planner_for

S0, S1, R, P = Shard(0), Shard(1), Replicate(), Partial()


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return c.all_reduce(c.all_reduce(gradient, "dp"), "tp")


def routed_by_count(x, w):
    """Rows go to the rank that their sign names, in numbers known only at run time, and come back in order."""
    ranks = c.axis_size("tp")
    goal = (x[:, 0] > 0).long() % ranks
    order = goal.argsort(stable=True)
    counts = (goal[:, None] == torch.arange(ranks)).sum(0)
    sent, received = counts.tolist(), c.all_to_all(counts, None, None, "tp").tolist()
    computed = (c.all_to_all(x[order], received, sent, "tp") @ w).tanh()
    return c.all_to_all(computed, sent, received, "tp")[order.argsort()]


def with_positions(x, w):
    rows = torch.arange(len(x)) + c.axis_index("dp") * len(x)
    return (x @ w) * rows[:, None]


REGIONS = {
    "replicated weight": c.local_map(lambda x, w: (x @ w).tanh(), (S0, S0), ((S0, S0), (R, R))),
    "declared gradient": c.local_map(lambda x, w: x @ w, (S0, S0), ((S0, S0), (R, R)), ((S0, S0), (P, P))),
    "own backward": c.local_map(lambda x, w: x @ _SumGradients.apply(w), (S0, S0), ((S0, S0), (R, R)), (None, (R, R))),
    "repeated work": c.local_map(lambda x, w: (x @ w).tanh(), (S0, R), ((S0, R), (R, R))),
    "pending result": c.local_map(lambda x, w: x @ w, (S0, P), ((S0, S1), (R, S0))),
    "all_reduce": c.local_map(lambda x, w: c.all_reduce(x @ w, "tp").tanh(), (S0, R), ((S0, S1), (R, S0))),
    "reduce_scatter": c.local_map(lambda x, w: c.reduce_scatter(x @ w, 1, "tp").tanh(), (S0, S1), ((S0, S1), (R, S0))),
    "all_gather": c.local_map(lambda x, w: x @ c.all_gather(w, 1, "dp"), (S0, R), ((S0, R), (S1, R))),
    "all_to_all": c.local_map(routed_by_count, (S0, S0), ((S0, S0), (R, R))),
    "axis_index": c.local_map(with_positions, (S0, R), ((S0, R), (R, R))),
    "constraint": lambda x, w: with_sharding_constraint(with_sharding_constraint(x, (S1, S0)) @ w, (P, S1)),
}
QUICK = ("all_reduce", "all_to_all")


class Region(nn.Module):
    def __init__(self, region):
        super().__init__()
        self.first, self.w, self.region = nn.Linear(6, 6), nn.Parameter(torch.randn(6, 4)), region

    def forward(self, x):
        return self.region(self.first(x), self.w).sin()


def region_model(name):
    return Region(REGIONS[name]), (torch.randn(8, 6, requires_grad=True),)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n in QUICK)) for n in REGIONS])
def test_a_region_equals_one_process(ranks, name):
    assert max(ranks.run(check_parity, (2, 2), region_model, name, seeds=(0, 1))) <= TOLERANCE


def test_the_example_of_experts_equals_one_process(ranks):
    assert max(ranks.run(check_parity, (2, 2), moe_all_to_all.build)) <= TOLERANCE


def test_a_constraint_fixes_the_layout_of_a_tensor_and_its_gradient():
    model = Region(lambda x, w: with_sharding_constraint(x, (S1, S0)) @ w)
    placed = planner_for(model, (torch.randn(8, 6),), (2, 2)).best().placed
    layouts = [placed.layout(node.result) for node in placed.graph.of_kind("autoparallel::constrain")]
    assert [[split.dim for split in layout] for layout in layouts] == [[1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (c.local_map(lambda x, w: x @ w, (S0, R), ((S1, S1), (R, R))), "needs even shards"),
        (c.local_map(lambda x, w: x @ w, (S0, R), ((S0, R),)), "number 2, but there are placements for 1"),
        (c.local_map(lambda x, w: c.all_reduce(x, "pp"), (S0, R), ((S0, R), (R, R))), "no axis 'pp'"),
        (c.local_map(lambda x, w: c.all_to_all(x, [5, -1], None, "tp"), (S0, R), ((S0, R), (R, R))), "negative"),
        (lambda x, w: c.all_reduce(x, "tp"), "belong inside local_map"),
        (lambda x, w: c.local_map(lambda y: y @ w, (S0, R), ((S0, R),))(x), "'w' is computed inside local_map"),
    ],
)
def test_a_misused_region_is_refused(region, message):
    with pytest.raises((ValueError, CaptureError), match=message):
        plan(Region(region), (torch.randn(8, 6),), (2, 2))
