"""The manual builds, its snippets run, and its links lead somewhere."""

import ast
import doctest
import importlib
import os
import re
import subprocess
import sys

import pytest

from autoparallel.options import OPTIONS
from tests.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = "fine-tuning.md"  # tests/huggingface runs those
# What a page's snippets take for granted.
PRELUDES = {
    "training.md": """
import torch
from transformers import LlamaForCausalLM
from tests.models import llama
torch.manual_seed(0)
model, sample_inputs = llama(num_hidden_layers=1)
config, ids, steps = model.config, sample_inputs.kwargs["input_ids"][:2], 2
""",
}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_page(mesh, page, folder):
    """A page's snippets are one program."""
    namespace, before = {"__name__": "snippets", "mesh": mesh}, os.getcwd()
    os.chdir(folder)
    try:
        for snippet in [PRELUDES.get(page.name, ""), *snippets(page)]:
            exec(compile(snippet, page.name, "exec"), namespace)
    finally:
        os.chdir(before)
    return len(snippets(page))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page) and page.name != RECIPES], ids=lambda page: page.name
)
def test_snippets_run_on_four_ranks(ranks, page, tmp_path):
    assert min(ranks.run(run_page, (2, 2), page, tmp_path)) > 0


@pytest.mark.parametrize("module", ["compat.capture.entry", "compat.capture.joint", "compat.errors"])
def test_docstring_examples_that_need_no_ranks_print_what_they_show(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def public_names(module):
    """Return a module's `__all__`. It is read from the source, because importing the trainers' libraries is slow."""
    path = ROOT.joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    return ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)[1])


def test_the_manual_builds_and_its_reference_has_every_public_name_and_option(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr

    page = (tmp_path / "reference" / "index.html").read_text(encoding="utf-8")
    _, *parts = re.split(r'<h3 id="([\w.]+)"', page)
    entries = dict(zip(parts[::2], parts[1::2], strict=True))
    top = public_names("autoparallel")
    expected = {f"autoparallel.{name}" for name in top}
    for module in ("collectives", "huggingface", "accelerate", "lightning"):
        expected |= {f"autoparallel.{module}.{x}" for x in public_names(f"autoparallel.{module}") if x not in top}
    assert entries.keys() == expected

    for name in ("parallelize", "auto_parallel", "AutoParallel", "plan"):
        entry = entries[f"autoparallel.{name}"]
        assert [option for option in OPTIONS if f"<code>{option}</code>" not in entry] == [], name
        assert OPTIONS["time_limit"].doc in entry, name
