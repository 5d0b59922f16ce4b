"""The copies of a block share what is emitted and compiled, and blocks that differ never do."""

from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from autoparallel import AutoParallel, auto_parallel
from tests.parity import as_inputs, assert_same, by_batch, mapped, step
from tests.runtime.tools import parallel, seeded_step


class Block(nn.Module):
    def __init__(self, scale=1.0, rate=0.0):
        super().__init__()
        self.up, self.down, self.scale, self.rate = nn.Linear(6, 10), nn.Linear(10, 6), scale, rate

    def forward(self, x):
        return x + self.scale * nn.functional.dropout(self.down(self.up(x).tanh()), self.rate)


def stack(scales, rate=0.0):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(scale, rate) for scale in scales)), (torch.randn(8, 6),)


def compiled_graphs(mesh, scales):
    (model, inputs), graphs = stack(scales), []
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        autop.pin("*.weight", ("S0",))
        module = autop.apply_placement(replace(autop.optimize_placement(), bucket_nbytes=0))
    compiled = torch.compile(module, backend=aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph))
    given = mapped(as_inputs(inputs), lambda x: by_batch(x, mesh))
    found = {name.replace("_orig_mod.", ""): value for name, value in step(compiled, given).items()}
    assert_same(found, step(model, as_inputs(inputs)))
    return len(graphs)


def _graphs_by_depth(mesh):
    return [compiled_graphs(mesh, scales) for scales in ([0.5] * 5, [0.5] * 16, [0.5] * 3 + [0.25] + [0.5] * 3)]


def test_depth_adds_no_compiled_graph_and_another_attribute_does(ranks):
    for shallow, deep, unlike in ranks.run(_graphs_by_depth, (2,)):
        assert 0 < shallow == deep < unlike


def _any_plan(mesh, seed):
    model, inputs = stack([0.5, 0.5, 0.5, -1.0, 0.5, 0.5])
    given = mapped(as_inputs(inputs), lambda x: by_batch(x, mesh))
    assert_same(step(parallel(model, inputs, mesh, seed), given), step(model, as_inputs(inputs)))


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), 1, 2])
def test_shared_pieces_give_the_models_numbers(ranks, seed):
    ranks.run(_any_plan, (2, 2), seed)


class Masks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return x + 0 * self.second(self.first(x)) + nn.functional.dropout(self.gain.expand_as(x))


def _draws(mesh):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Masks() for _ in range(6))), torch.zeros(4, 64)
    module = auto_parallel(model, mesh, (x,), recompute="full")
    out = module(by_batch(x, mesh))
    out.sum().backward()
    # Copies that drew the same mask would give only none or all of the six.
    assert len(out.full_tensor().unique()) > 4
    assert torch.equal(sum(block.gain.grad.full_tensor() for block in module), out.full_tensor().sum(0))
    model, inputs = stack([0.5] * 5, rate=0.3)
    module = parallel(model, inputs, mesh, recompute="full")
    expected = seeded_step(module, inputs, mesh)
    assert_same(seeded_step(module, inputs, mesh, torch.compile(module, backend="aot_eager")), expected)


def test_each_copy_draws_its_own_numbers_and_recomputes_the_same(ranks):
    ranks.run(_draws, (2,))


def _names_the_copy(mesh):
    blocks, inputs = stack([0.5] * 5)
    module = auto_parallel(nn.Sequential(OrderedDict(blocks=blocks)), mesh, inputs)
    with torch.profiler.profile() as profile:
        module(torch.ones(4, 6))
    return {event.cpu_parent.name for event in profile.events() if event.name == "aten::addmm"}


def test_a_profile_names_each_copy(ranks):
    assert ranks.run(_names_the_copy, (2,))[0] == {f"blocks.{at}.{name}" for at in range(5) for name in ("up", "down")}
