"""Equal blocks have one body, and leaving most of them out changes no prediction."""

import numpy as np
import pytest
import torch
from torch import nn

from autoparallel.ir.bodies import Bodies
from autoparallel.search.profile import Profile
from tests import models
from tests.ir.graphs import workload_of
from tests.search.planning import planner_for


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(2048, 4096), nn.Linear(4096, 2048), scale
        self.register_buffer("shift", torch.zeros(2048))

    def forward(self, x, context):
        return (x + self.down(self.up(x + self.shift).relu()) * self.scale + context).tanh()


class Stack(nn.Module):
    def __init__(self, scales, skips=False):
        super().__init__()
        self.first, self.blocks, self.skips = nn.Linear(2048, 2048), nn.ModuleList(map(Block, scales)), skips

    def forward(self, x):
        states = [context := self.first(x)]
        for block in self.blocks:
            states.append(block(states[-1], context))
        return (torch.stack(states) if self.skips else states[-1]).square().mean()


def stack(scales, skips=False):
    with torch.device("meta"):
        return Stack(scales, skips), (torch.empty(8192, 2048),)


def llama():
    with torch.device("meta"):
        return models.llama(16, 2048, num_hidden_layers=20, hidden_size=2048, intermediate_size=4096, use_cache=False)


def opt():
    """Each block's backward takes a view of the block before it."""
    with torch.device("meta"):
        return models.causal_lm(
            "opt",
            16,
            2048,
            num_hidden_layers=20,
            hidden_size=2048,
            word_embed_proj_dim=2048,
            num_attention_heads=16,
            use_cache=False,
        )


@pytest.mark.parametrize(
    ("scales", "skips", "periods"),
    [
        ([1.5] * 12, False, [1]),
        ([1.5, 2.5] * 9, False, [2]),
        ([1.5] * 10 + [2.5] * 10, False, [1, 1]),
        (range(12), False, []),
        ([1.5] * 12, True, []),
    ],
    ids=["equal", "alternating", "two stretches", "scaled by depth", "read from afar"],
)
def test_only_blocks_that_run_the_same_ops_repeat(scales, skips, periods):
    assert [repeat.period for repeat in workload_of(*stack(scales, skips)).bodies.repeats()] == periods


@pytest.mark.parametrize(
    "build",
    [llama, opt, lambda: stack([1.5] * 20), lambda: stack([1.5, 2.5] * 10)],
    ids=["llama", "opt", "equal", "alternating"],
)
def test_the_shortened_graph_predicts_what_the_whole_does(build, monkeypatch):
    planner = planner_for(*build(), (2, 4), parameter_share=(None, None))
    candidates, workload, levels = (
        planner.best().solution.candidates,
        planner.workload,
        len(planner.recomputation.levels),
    )
    cases = [
        planner.place(candidates, planner.recomputation.recomputed(level, workload), prefetch)
        for level, prefetch in ((0, True), (10, True), (levels // 2, True), (levels - 1, False))
    ]
    short = [planner.simulate(placed) for placed in cases]
    assert all(len(each.instructions) < 0.8 * len(each.order) for each in (short[0], short[-1]))
    costs = planner.problem.measure(candidates)[0]
    monkeypatch.setattr(Bodies, "repeats", lambda *_: ())
    for ours, placed in zip(short, cases, strict=True):
        whole = planner.simulate(placed)
        assert np.array_equal(ours.memory, whole.memory)
        assert [event.end for event in ours.events] == pytest.approx([event.end for event in whole.events])
        assert [event.end for event in ours.transfers] == pytest.approx([event.end for event in whole.transfers])
        expected = Profile(whole).by_module()
        assert all(own == pytest.approx(expected[path]) for path, own in Profile(ours).by_module().items())
    unshortened = planner_for(*build(), (2, 4), parameter_share=(None, None))
    assert unshortened.problem.measure(candidates)[0] == pytest.approx(costs)
