"""The manual's recipes for other training libraries train and save what one process does."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.huggingface.jobs import RANKS, arguments, assert_same_history, build, collate, history, rows
from tests.parity import assert_same, whole
from tests.paths import ROOT

PAGE = (ROOT / "docs" / "fine-tuning.md").read_text(encoding="utf-8")


def recipe(title, **given):
    """Runs the first snippet under a heading, and returns its variables."""
    snippet = re.search(rf"^#+ {title}\n.*?^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]
    exec(compile(snippet, title, "exec"), given)
    return given


def loop_inputs(mesh, folder):
    data = rows(8)
    batches = [collate(data[at + 2 * mesh.get_rank() :][:2]) for at in (0, 4)]
    return {"model": build(), "batches": batches, "folder": str(folder), "longest": collate(rows(4))}


def reference():
    model, data = build(), rows(8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)
    for at in (0, 4):
        model(**collate(data[at:][:4])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def assert_trained(module, optimizer):
    model, expected = reference()
    assert_same({name: whole(x) for name, x in module.state_dict().items()}, model.state_dict())
    for ours, theirs in zip(module.parameters(), model.parameters(), strict=True):
        assert_same(optimizer.state[ours], expected.state[theirs], 1e-3)


def _loop(mesh, title, folder):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    for resumed in ({}, {"batches": []}):
        run = recipe(title, **loop_inputs(mesh, folder) | resumed)
        assert_trained(run["module"], run["optimizer"])


@pytest.mark.parametrize("title", ["A plain loop", "accelerate", "Fabric"])
def test_a_loop_trains_saves_and_resumes(launched, title, tmp_path):
    launched.run(_loop, (RANKS,), title, tmp_path / "run")


def _sft(mesh, folder, **changes):
    import datasets
    import trl
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(67)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="0", pad_token="1", eos_token="2")
    data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows(13)])
    saves = {"optim": "adamw_torch", "learning_rate": 1e-2, "adam_epsilon": 1e-4, "save_strategy": "epoch"}
    args = arguments(folder, RANKS if mesh else 1, trl.SFTConfig, bf16=False, **saves | changes)
    given = {"model": build(), "args": args, "train_dataset": data, "processing_class": tokenizer}
    if mesh:
        return history(recipe("TRL", **given)["trainer"])
    trainer = trl.SFTTrainer(**given)
    trainer.train()
    return history(trainer)


def test_sft_equals_trls_in_one_process(launched, tmp_path):
    expected = _sft(None, tmp_path / "stock")
    assert_same_history(launched.run(_sft, (RANKS,), tmp_path / "ours")[0], expected)
    for name, load in (("model.safetensors", load_file), ("optimizer.pt", lambda file: torch.load(file)["state"])):
        ours, stock = (load(tmp_path / each / "checkpoint-4" / name) for each in ("ours", "stock"))
        torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-3)
