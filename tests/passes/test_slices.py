"""Tensors that are written slice by slice."""

import pytest
import torch
from torch import nn

from autoparallel import auto_parallel
from tests.ir.graphs import workload_of
from tests.parity import check_parity

# The columns that are written, in turn, and whether they make a concatenation.
WRITES = {
    "two": ([slice(2), slice(2, None)], True),
    "out of order": ([slice(-1, None), slice(3), slice(3, 5)], True),
    "one of them twice": ([slice(2), slice(2, 6), slice(2)], True),
    "a gap": ([slice(2), slice(3, None)], False),
    "an overlap": ([slice(4), slice(2, None)], False),
    "in steps": ([slice(0, 3), slice(3, None, 2)], False),
}


class Filled(nn.Linear):
    def __init__(self, name):
        super().__init__(6, 6)
        self.name = name

    def forward(self, x):
        y, filled = super().forward(x), x.new_ones(x.shape)
        sources = y, y[:1] * 2, y.double().sin()
        for columns, source in zip(WRITES[self.name][0], sources, strict=False):
            filled[:, columns] = source[:, columns]
        return filled * y


def filled(name):
    return Filled(name), (torch.randn(4, 6),)


@pytest.mark.parametrize("name", WRITES)
def test_slices_that_cover_it_are_concatenated(name):
    forward = {node.kind for node in workload_of(*filled(name)).graph.nodes if not node.backward}
    assert ("aten::cat" in forward) == WRITES[name][1]


def _all_equal(mesh):
    for name in WRITES:
        check_parity(mesh, filled, name, seeds=(0,))


def test_they_equal_one_process(ranks):
    ranks.run(_all_equal, (2,))


class Overwritten(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        filled = y * 2
        filled[:, :2], filled[:, 2:] = x[:, :2], x[:, 2:]
        return filled.sum(), y * y


def _gradient_of_the_overwritten(mesh):
    x = torch.ones(4, 6, requires_grad=True)
    module = auto_parallel(Overwritten(6, 6), mesh, x)
    module(x)[0].backward()
    return module.weight.grad.to_local().count_nonzero().item()


def test_what_is_overwritten_gets_zeros_and_not_none(ranks):
    assert ranks.run(_gradient_of_the_overwritten, (1,)) == [0]
