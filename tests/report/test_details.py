import pytest
import torch
from torch import nn

import autoparallel
from autoparallel.plans.report.reading import Row
from tests import models
from tests.report.plans import HIDDEN, MEGATRON, WIDTH, plan_stack

WEIGHT_NBYTES = 4 * WIDTH * HIDDEN


def rows(plan):
    return {row.name: row.module for row in Row(plan.details["model"]).walk()}


def layouts(plan):
    return {name: module["decisions"][0]["layout"] for name, module in rows(plan).items() if module["decisions"]}


def test_megatron_with_fsdp_reads_as_such_and_is_folded(megatron):
    assert layouts(megatron) == {
        "blocks.0-3.up": "FSDP over dp, column-parallel over tp",
        "blocks.0-3.down": "FSDP over dp, row-parallel over tp",
    }
    assert rows(megatron)["blocks.0-3.up"]["parameter_nbytes"] == 4 * WEIGHT_NBYTES // 4


def test_a_block_that_differs_is_not_folded_with_the_rest():
    plan = plan_stack(batch=1 << 16, mesh=(4,), pins={"*.weight": ("S0",), "blocks.2.up.weight": ("R",)})
    assert layouts(plan)["blocks.2.up"] == "data-parallel over dp"
    assert layouts(plan)["blocks.0-1,3.up"] == "FSDP over dp"


def test_modules_and_activities_add_up_to_the_step(megatron):
    details = megatron.details
    root, seconds = details["model"], details["seconds"]
    assert sum(seconds.values()) == pytest.approx(megatron.step_time)
    assert root["compute_seconds"] + root["waiting_seconds"] == pytest.approx(megatron.step_time)
    assert root["collective_seconds"] == pytest.approx(sum(item["seconds"] for item in details["collectives"]))
    compute = details["timeline"][0]["samples"]
    assert compute.count("f") / len(compute) == pytest.approx(seconds["forward"] / megatron.step_time, abs=0.002)


def test_the_memory_curve_reaches_the_peak_and_no_further(megatron):
    assert max(map(sum, zip(*megatron.details["memory"].values(), strict=True))) == pytest.approx(1000, abs=3)


def test_utilisation_leaves_out_recomputation():
    plan = plan_stack(pins=MEGATRON, recompute="full")
    flops = 3 * 8 * 2 * 4096 * WIDTH * HIDDEN
    assert plan.details["utilisation"] == pytest.approx(flops / (4 * 67e12 * plan.step_time), abs=1e-3)
    assert plan.details["seconds"]["recomputation"] > 0
    assert "recomputes in 4 of 4" in str(plan)


def test_the_next_best_layout_costs_what_planning_with_it_pinned_costs():
    with torch.device("meta"):
        model, inputs = nn.Sequential(nn.Linear(WIDTH, HIDDEN, bias=False)), (torch.empty(8, WIDTH),)
    best = autoparallel.plan(model, inputs, (4,))
    pinned = autoparallel.plan(model, inputs, (4,), pins={"0.weight": ("R",)})
    assert layouts(best)["0"] == "row-parallel over dp"
    other = next(o for o in rows(best)["0"]["decisions"][0]["alternatives"] if o["layout"] == layouts(pinned)["0"])
    assert other["extra_seconds"] == pytest.approx(pinned.total_time - best.total_time, rel=0.2)
    assert other["extra_nbytes"] == pytest.approx(pinned.peak_memory - best.peak_memory, rel=0.35)


def test_attention_and_a_tied_head_are_described():
    plan = autoparallel.plan(*models.gpt2(), (2,))
    assert rows(plan)["transformer.h.0-1.attn"]["decisions"][0]["op"] == "attention"
    assert "mm with transformer.wte.weight" in plan.explain("lm_head.weight")


def test_the_same_inputs_give_the_same_plan_and_saving_changes_nothing(megatron, tmp_path):
    megatron.save(tmp_path / "plan.json")
    assert autoparallel.Plan.load(tmp_path / "plan.json") == megatron == plan_stack(pins=MEGATRON)
