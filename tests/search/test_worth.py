"""Recomputation by the bytes that it frees against the seconds that it takes."""

import itertools

import torch
from torch import nn

from autoparallel.options import MIN_CUT_RECOMPUTATION
from autoparallel.search.request import precision
from tests.models import BF16, llama
from tests.search.planning import planner_for


class Bottleneck(nn.Module):
    """`wide` makes many bytes from a short sum, and `deep` few from a long one."""

    def __init__(self):
        super().__init__()
        self.deep, self.wide = nn.Linear(4096, 64, bias=False), nn.Linear(64, 4096, bias=False)

    def forward(self, x):
        return x + self.wide(self.deep(x).sin()).sin()


def redone_by_level(planner):
    return [
        {node.module.rpartition(".")[2] for node in run if node.kind == "aten::mm"}
        for run, _ in planner.recomputation.needs
    ]


def test_a_product_that_frees_more_for_its_time_is_recomputed_first():
    with torch.device("meta"):
        model, x = nn.Sequential(*(Bottleneck() for _ in range(4))), torch.empty(8192, 4096)
    levels = redone_by_level(planner_for(model, x, (1,)))
    assert [each for each, _ in itertools.groupby(levels)] == [set(), {"wide"}, {"wide", "deep"}]


def large(**settings):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 8}
    with torch.device("meta"):
        model, inputs = llama(4, 4096, use_cache=False, **sizes)
    budget = settings.pop("budget", None)
    return planner_for(model, inputs, (1,), settings=precision(BF16) | settings, budget_nbytes=budget).best()


def test_it_beats_the_fixed_levels_under_the_same_budget():
    budget = int(0.8 * large().simulation.peak_memory)
    ours, fixed = (large(budget=budget, without=without).simulation for without in ((), (MIN_CUT_RECOMPUTATION,)))
    assert ours.peak_memory <= budget and ours.step_time < fixed.step_time


def test_fusion_makes_a_step_shorter_and_light_ops_cheaper_to_recompute():
    eager, compiled = (large(compile=compiles).simulation for compiles in (False, True))
    assert 0.7 * eager.step_time < compiled.step_time < 0.95 * eager.step_time
    budget = int(0.85 * eager.peak_memory)
    slowed = [large(compile=compiles, budget=budget).simulation.step_time for compiles in (False, True)]
    assert slowed[1] - compiled.step_time < slowed[0] - eager.step_time
