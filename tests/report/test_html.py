import html
import json
import os
import re
import shutil
import subprocess
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn

import autoparallel
from autoparallel.plans.report.html import render
from tests.cli.targets import centre_without_rule
from tests.models import Function

NAME = '<img src=x onerror="alert(1)">{{7*7}}</svg>'
MEASURE = """<script>
const box = (selector) => document.querySelector(selector).getBoundingClientRect();
const shown = (selector) => [...document.querySelectorAll(selector)].filter((node) => node.checkVisibility());
const before = shown(".reasons").length;
document.querySelector("details:not([open]) > summary").click();
document.title = JSON.stringify({
  text: document.body.innerText,
  images: document.images.length,
  overflow: document.documentElement.scrollWidth - innerWidth,
  opened: shown(".reasons").length - before,
  peakOverBudget: box("#memory polygon").height / (box(".plot").bottom - box(".budget").top),
  lanes: shown(".lane").map((lane) => lane.querySelectorAll("rect").length),
});
</script>"""


def in_chromium(page, tmp_path, width):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    (tmp_path / "page.html").write_text(page + MEASURE, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    command += [f"--window-size={width},900", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


def test_the_page_needs_nothing_else(megatron):
    assert not re.search(r"<script|src=|href=(?!\"data:)|url\(|@import", render(megatron))


def test_the_charts_are_to_scale_and_a_module_opens(tmp_path, megatron):
    seen = in_chromium(render(replace(megatron, memory_budget=2 * megatron.peak_memory)), tmp_path, 1240)
    assert seen["peakOverBudget"] == pytest.approx(0.5, abs=0.02)
    assert len(seen["lanes"]) == 3
    assert all(seen["lanes"])
    assert seen["opened"] == 1
    for text in ("Next best", "column-parallel over tp", "Plain FSDP", "every op has a sharding rule"):
        assert text in seen["text"]


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
def test_names_stay_text_and_a_narrow_window_holds_the_page(tmp_path):
    model = nn.Sequential(OrderedDict({NAME: nn.Sequential(nn.Linear(4, 4), Function(centre_without_rule))}))
    seen = in_chromium(render(autoparallel.plan(model, (torch.ones(4, 4),), (2,))), tmp_path, 500)
    assert seen["images"] == 0
    assert re.search(f"centre_without_rule . 2, first in {re.escape(NAME)}", seen["text"])
    assert seen["overflow"] <= 0
