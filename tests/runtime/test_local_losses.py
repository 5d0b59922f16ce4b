"""A loss that each rank takes on its own outputs trains on the average of those losses."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

from autoparallel import auto_parallel, eager
from autoparallel.search import rows
from tests.module.telling import Net, gradients
from tests.parity import assert_same, by_batch


def own_rows(x, mesh):
    return by_batch(x, mesh).to_local().detach()


def _mean(mesh, count, is_eager):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(count, 8)
    module, own = auto_parallel(model, mesh, x.requires_grad_()), own_rows(x, mesh).requires_grad_()
    with eager(module) if is_eager else contextlib.nullcontext():
        module(own).square().mean().backward()
    (expected,) = torch.autograd.grad(model(own).square().mean(), own)
    model(x).square().mean().backward()
    assert_same(gradients(module) | {"input": own.grad}, gradients(model) | {"input": expected})


@pytest.mark.parametrize(
    ("shape", "count", "is_eager"),
    [pytest.param((2,), 4, False, marks=pytest.mark.quick), ((2, 2), 5, False), ((3,), 2, False), ((2, 2), 5, True)],
)
def test_a_local_mean_gives_the_gradients_of_one_process(ranks, shape, count, is_eager):
    ranks.run(_mean, shape, count, is_eager)


def _beside_a_loss(mesh):
    torch.manual_seed(0)
    model, x = Net(lambda self, x: ((y := self.head(self.first(x))).sin().mean(), y)), torch.randn(5, 8)
    with mock.patch.object(rows, "_DEFERRED_NBYTES", 0):
        module = auto_parallel(model, mesh, x, pins={"head": ("S1",)})
    for each, given in ((module, own_rows(x, mesh)), (model, x)):
        loss, y = each(given)
        (loss + y.square().mean()).backward()
    assert_same(gradients(module), gradients(model))


def test_a_replicated_loss_counts_once_beside_an_output_that_is_fetched_later(ranks):
    ranks.run(_beside_a_loss, (2,))


def _in_a_row(mesh, has_loss, first_options, second_options):
    torch.manual_seed(0)
    first, x = Net(), torch.randn(5, 8)
    second = Net((lambda self, x: self.head(self.first(x).tanh()).square().mean()) if has_loss else None)
    modules = nn.ModuleList(
        [
            auto_parallel(first, mesh, x, **first_options),
            auto_parallel(second, mesh, x.clone().requires_grad_(), **second_options),
        ]
    )
    for (one, other), given in ((modules, own_rows(x, mesh)), ((first, second), x)):
        hidden = one(given)
        y = other(hidden.relu() + hidden)
        (y if has_loss else (y + hidden * (not first_options)).square().mean()).backward()
    assert_same(gradients(modules), gradients(nn.ModuleList([first, second])))


@pytest.mark.parametrize(
    ("has_loss", "first", "second"),
    [
        (False, {}, {}),
        (True, {}, {}),
        (True, {}, {"microbatches": 2}),
        (True, {}, {"local_loss": "sum"}),
        (False, {"local_loss": "sum"}, {}),
    ],
    ids=str,
)
def test_two_parallel_modules_in_a_row_are_right(ranks, has_loss, first, second):
    ranks.run(_in_a_row, (2,), has_loss, first, second)


def _summed(mesh):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(5, 8)
    module = auto_parallel(copy.deepcopy(model), mesh, x, local_loss="sum")
    for each, given in ((module, own_rows(x, mesh)), (model, x)):
        each(given).square().sum().backward()
    assert_same(gradients(module), gradients(model))
    with pytest.raises(ValueError, match='local_loss must be "mean" or "sum"'):
        auto_parallel(model, mesh, x, local_loss="average")


def test_local_losses_may_be_added(ranks):
    ranks.run(_summed, (2,))
