import copy
import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import autoparallel
from autoparallel import Plan
from autoparallel.cli import main
from autoparallel.plans.report.diff import compare
from autoparallel.plans.report.html import render
from autoparallel.units import format_count, format_seconds
from tests.paths import STORED
from tests.report.plans import MEGATRON, plan_stack


def test_a_plan_of_format_version_1_opens():
    plan = Plan.load(STORED)
    assert (plan.mesh_shape, plan.parameters["blocks.3.up.weight"].placements) == ((2, 2), ("S1", "S0"))
    assert "blocks.0-3: 4 x Block" in str(plan)
    assert "pinned to (Shard(1), Shard(0))" in plan.explain("up")
    assert "column-parallel over tp" in render(plan)


def test_a_plan_without_details_opens_and_prints_its_figures(tmp_path):
    fields = json.loads(STORED.read_text())
    del fields["details"]
    (tmp_path / "plan.json").write_text(json.dumps(fields))
    assert "Fits: predicted peak 2.0 GiB" in str(Plan.load(tmp_path / "plan.json"))


def test_the_summary_labels_its_predictions(megatron):
    text = str(megatron)
    assert "Stack, 537M parameters, on 4 x h100 (dp=2 x tp=2)" in text
    assert "Fits: predicted peak" in text
    assert f"Predicted step: {format_seconds(megatron.step_time)}" in text
    assert f"{format_count(4096 / megatron.step_time)} samples/s" in text
    assert "plain FSDP: " in text


def test_the_summary_of_many_unlike_blocks_fits_one_screen():
    with torch.device("meta"):
        blocks = [nn.Sequential(nn.Linear(8, 8 + at // 2), nn.Linear(8 + at // 2, 8)) for at in range(24)]
        text = str(autoparallel.plan(nn.Sequential(*blocks), (torch.empty(4, 8),), (1,)))
    assert "more rows" in text
    assert len(text.splitlines()) < 35


@pytest.mark.parametrize("name", ["blocks.2.up", "blocks.2.up.weight", "up", "blocks.*.up.weight", "blocks.0-3.up"])
def test_explain_finds_a_module_by_any_of_its_names(megatron, name):
    text = megatron.explain(name)
    assert text.startswith("blocks.0-3.up: 4 x Linear")
    assert "Next best, in all 4 copies" in text
    assert "down" not in text


def test_explain_covers_the_modules_inside_a_block(megatron):
    assert all(f"blocks.0-3.{name}:" in megatron.explain("blocks.1") for name in ("up", "down"))


def test_explain_says_when_memory_is_the_reason():
    plan = Plan.load(STORED)
    decision = plan.details["model"]["children"][0]["children"][0]["children"][0]["decisions"][0]
    decision["alternatives"][0] |= {"extra_seconds": -1e-4, "extra_nbytes": plan.memory_budget}
    assert "faster layouts listed are over the memory budget" in plan.explain("up")


def test_diff_names_what_changed_and_nothing_else(megatron):
    other = plan_stack(pins=MEGATRON | {"down.weight": ("R", "S1")}, cluster="a100")
    text = compare(megatron, other, ("a", "b"))
    assert "  blocks.0-3.down.weight\n    A: (Shard(0), Shard(1))\n    B: (Replicate(), Shard(1))" in text
    assert "  blocks.0-3.down\n    A: FSDP over dp, row-parallel over tp\n    B: data-parallel over dp" in text
    assert "4 x a100" in text
    assert f"{other.step_time / megatron.step_time - 1:+.1%}" in text
    assert "up.weight" not in text


def test_names_stay_text_in_the_terminal(capfd, tmp_path):
    model = nn.Sequential()
    model.add_module("[bold]a[/b]\x1b[2J", nn.Linear(4, 4))
    autoparallel.plan(model, (torch.ones(4, 4),), (2,)).save(tmp_path / "plan.json")
    assert main(["explain", str(tmp_path / "plan.json"), "[bold]a[/b]\x1b[2J"]) == 0
    assert "[bold]a[/b]\\x1b[2J: Linear" in capfd.readouterr().out


def places(value, path=()):
    """The path of every value, and of only the first item of a list."""
    yield path
    items = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, item in items:
        yield from places(item, (*path, key))


def test_damaged_details_never_give_a_traceback():
    whole, refused = Plan.load(STORED), 0
    for *parents, last in {path[-2:]: path for path in places(whole.details) if path}.values():
        for damage in (None, 0, -1, 1e-320, float("nan"), 10**400, "", "\N{SUPERSCRIPT TWO}", [], {}):
            plan = replace(whole, details=copy.deepcopy(whole.details))
            holder = plan.details
            for key in parents:
                holder = holder[key]
            holder[last] = damage
            if "details are damaged" in str(plan):
                refused += 1
            else:
                plan.explain("*"), compare(whole, plan, ("a", "b")), render(plan)
    assert refused
