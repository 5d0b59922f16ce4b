"""The manual's snippets run, and its links lead somewhere."""

import os
import re

import pytest

import autoparallel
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_public_name_is_in_the_api_page():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in autoparallel.__all__ if f"`{name}`" not in text] == []
