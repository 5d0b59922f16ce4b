"""Elementwise ops that write over a dead temporary."""

import pytest
import torch
from torch import nn

from tests.parity import as_inputs, assert_same, check_parity
from tests.runtime.tools import parallel, seeded_step
from tests.search.planning import LiveBytes

pytestmark = pytest.mark.quick


class Chain(nn.Linear):
    def __init__(self, function):
        super().__init__(6, 6)
        self.function = function

    def forward(self, x):
        return self.function(x @ self.weight, x)


def read_through_a_view(y, x):
    turned = y.t()
    return (y * 2).t() + turned


def returned_too(y, x):
    return y, -y


CHAINS = {
    "a view is read later": read_through_a_view,
    "both operands": lambda y, x: (y + y.t()) * 2,
    "broadcast": lambda y, x: (y[:1].expand(6, 6) + x).tanh(),
    "narrower": lambda y, x: (y.sum(0) * 2) * x,
    "wider dtype": lambda y, x: (y * 2) + x.double(),
    "kept for backward": lambda y, x: (y.exp() * 3) * (y + 1),
    "scaled addend": lambda y, x: torch.add(x, y * 2, alpha=3) - y,
    "returned": returned_too,
    "the input": lambda y, x: (x * 2).sigmoid() + y,
}


def chain(name):
    return Chain(CHAINS[name]), (torch.randn(6, 6, requires_grad=True),)


def _chains(mesh):
    for name in CHAINS:
        check_parity(mesh, chain, name, seeds=(0,))


@pytest.mark.parametrize("mesh", [(1,), (2,)], ids=str)
def test_nothing_that_is_read_later_is_written_over(ranks, mesh):
    ranks.run(_chains, mesh)


def _peak(mesh):
    x = torch.randn(1000, 6)
    module = parallel(Chain(lambda y, x: (-(y * 2 + 1) / 3).relu()), as_inputs((x,)), mesh)
    with torch.no_grad():
        module(x)
        with LiveBytes() as live:
            live.add(x)
            module(x)
    return live.peak / x.nbytes


def test_a_chain_takes_one_allocation(ranks):
    assert ranks.run(_peak, (1,))[0] < 2.1


def activations(y, x):
    for function in (nn.functional.silu, nn.functional.gelu, torch.relu, torch.tanh, torch.sigmoid, torch.exp):
        y = function(y * 2) / 3
    return -(y + 1).sqrt() - (y * 2).rsqrt()


def _compiled(mesh):
    torch.manual_seed(0)
    inputs = as_inputs((torch.randn(6, 6),))
    module = parallel(Chain(activations), inputs, mesh)
    compiled = torch.compile(module, backend="aot_eager")
    assert_same(seeded_step(module, inputs, mesh, compiled), seeded_step(module, inputs, mesh))


def test_a_compiled_step_equals_one_that_overwrites(ranks):
    ranks.run(_compiled, (1,))
