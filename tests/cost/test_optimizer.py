"""The optimizer's state and the time of its update, worked out on paper."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from autoparallel import Plan, plan
from autoparallel.cost.cluster import PRESETS
from tests.search.planning import planner_for

H100 = PRESETS["h100"]
ROWS, COLUMNS = 2048, 1024
NUMEL = ROWS * COLUMNS


def planned(optimizer, mesh=(1,), cluster=H100, **options):
    model, rows = nn.Linear(COLUMNS, ROWS, device="meta"), torch.empty(64, COLUMNS, device="meta")
    return plan(model, rows, mesh, cluster, optimizer=optimizer, **options)


@pytest.mark.parametrize(
    ("optimizer", "nbytes"),
    [
        ("adam", 8 * (NUMEL + ROWS)),
        ("adamw8bit", 2 * (NUMEL + 4 * NUMEL // 256) + 8 * ROWS),  # a bias is too small to be quantised
        ("adafactor", 4 * (ROWS + COLUMNS) + 4 * ROWS),
        ("muon", 4 * NUMEL + 8 * ROWS),
        (None, 0),
    ],
)
def test_the_budget_counts_the_optimizers_own_state(optimizer, nbytes):
    assert planned(optimizer).details["peak_nbytes"]["optimizer"] == nbytes


def test_adam_passes_seven_times_over_the_weights_and_is_no_part_of_the_step(tmp_path):
    adam, without = planned("adam"), planned(None)
    assert adam.optimizer_time == pytest.approx(7 * 4 * (NUMEL + ROWS) / (3.35e12 * 0.88))
    assert (without.optimizer_time, without.step_time) == (0, adam.step_time)
    assert "Predicted optimizer update: 19.9 us" in str(adam)
    adam.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").optimizer_time == adam.optimizer_time


def test_muon_pays_for_the_products_of_five_iterations():
    slow = replace(H100, half_flops=1e9, matmul_efficiency=1.0)
    flops = 5 * (4 * COLUMNS**2 * ROWS + 2 * COLUMNS**3)
    assert planned("muon", cluster=slow).optimizer_time == pytest.approx(flops / 1e9, rel=0.05)


def test_muon_gains_nothing_from_more_ranks_than_matrices():
    slow = replace(H100, half_flops=1e9, clock_spread=0)
    alone, shared = (planned("muon", (ranks,), slow).optimizer_time for ranks in (1, 4))
    assert shared == pytest.approx(alone, rel=1e-3)


def test_the_solver_counts_the_update_of_each_layout():
    model, rows = nn.Linear(COLUMNS, ROWS, device="meta"), torch.empty(64, COLUMNS, device="meta")
    for codes, numel in ((("R",), NUMEL + ROWS), (("S0",), (NUMEL + ROWS) / 4)):
        pins = dict.fromkeys(("weight", "bias"), codes)
        planners = (planner_for(model, rows, (4,), settings={"optimizer": x}, pins=pins) for x in ("adam", None))
        adam, without = (planner.best().solution.cost for planner in planners)
        assert adam - without == pytest.approx(7 * 4 * numel / (3.35e12 * 0.88))
