"""An op from outside the package, with its rule, its cost and its expansion into collectives.

CONTRIBUTING.md walks through this file.
"""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import autoparallel

WIDTHS = set()  # of the shards that the expansion has run on


@torch.library.custom_op("outside::center", mutates_args=())
def center(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


center.register_fake(torch.empty_like)
center.register_autograd(lambda ctx, gradient: center(gradient))


def center_across_ranks(shard, x):
    WIDTHS.update([] if x.is_meta else [x.shape[-1]])
    return x - shard.all_reduce(x.sum(-1, keepdim=True)) / shard.whole_size("d")


def seconds(cluster, x):
    return 1e-3 * x.numel()  # far slower than any real kernel, so that it stands out in the plan


def register(expand=center_across_ranks):
    autoparallel.register_rule(
        center, "... d -> ... d", linear_in_each=[0], across="d", expand=expand, cost=seconds, check=[torch.randn(4, 6)]
    )


class Model(nn.Linear):
    def forward(self, x):
        return center(super().forward(x)).tanh()


def train(mesh):
    register()
    torch.manual_seed(0)
    model, x = Model(4, 7), torch.randn(1, 4)
    everywhere = distribute_tensor(x, mesh, [Replicate()])
    module = autoparallel.auto_parallel(model, mesh, everywhere, out_shardings=(Shard(1),))
    ours, theirs = module(everywhere).full_tensor(), model(x)
    for output in (ours, theirs):
        output.square().sum().backward()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(module.weight.grad.full_tensor(), model.weight.grad)
    return WIDTHS


@pytest.mark.quick
def test_it_runs_on_uneven_shards_and_equals_one_process(ranks):
    assert ranks.run(train, (2,)) == [{4, 1, 2, 3}, {1, 2, 3}]  # the check splits 6 columns, and the plan 7


def test_the_plan_has_its_cost_and_its_collectives():
    register()
    plan = autoparallel.plan(Model(4, 1000), torch.randn(1, 4), (4,))
    assert plan.step_time == pytest.approx(2 * 1e-3 * 1000 / 4, rel=0.01)  # forward and backward, on a quarter each
    reductions = next(each for each in plan.details["collectives"] if each["kind"] == "all-reduce")
    assert (reductions["calls"], reductions["nbytes"]) == (2, 2 * 4)


def test_an_expansion_that_forgets_to_communicate_is_refused():
    with pytest.raises(ValueError, match="is wrong when"):
        register(lambda shard, x: center(x))
