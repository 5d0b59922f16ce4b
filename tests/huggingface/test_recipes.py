"""The manual's recipes for other training libraries train and save what their references do."""

import re

import pytest
import torch
import torch.distributed as dist

from autoparallel import ForwardInputs, auto_parallel
from autoparallel.integrations.versions import SUPPORTED
from tests.huggingface import jobs
from tests.huggingface.jobs import arguments, build, collate, rows
from tests.parity import assert_same, whole
from tests.paths import ROOT

PAGE = (ROOT / "docs" / "fine-tuning.md").read_text(encoding="utf-8")


def recipe(title, **given):
    """Runs the first snippet under a heading, and returns its variables."""
    snippet = re.search(rf"^#+ {title}\n.*?^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]
    exec(compile(snippet, title, "exec"), given)
    return given


def _batches(rank):
    return [collate(rows(8)[at + 2 * rank :][:2]) for at in (0, 4)]


def assert_trained(module, optimizer, is_joined):
    """The reference is one process on the joined batch, or else the mean over the ranks' batches."""
    model = build()
    expected = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)
    for step, by_rank in enumerate(zip(_batches(0), _batches(1), strict=True)):
        batches = [collate(rows(8)[4 * step :][:4])] if is_joined else by_rank
        torch.stack([model(**batch).loss for batch in batches]).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        expected.step()
        expected.zero_grad()
    assert_same({name: whole(x) for name, x in module.state_dict().items()}, model.state_dict())
    for ours, theirs in zip(module.parameters(), model.parameters(), strict=True):
        assert_same(optimizer.state[ours], expected.state[theirs], 1e-3)


def _loop(title, folder):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    for batches in (_batches(dist.get_rank()), []):
        run = recipe(title, model=build(), batches=batches, folder=str(folder), longest=collate(rows(4)))
        assert_trained(run["module"], run["optimizer"], title == "A plain loop")


@pytest.mark.parametrize("title", ["A plain loop", "accelerate", "Fabric"])
def test_a_loop_trains_saves_and_resumes(launch, title, tmp_path):
    launch(_loop, title, tmp_path / "run")


def _stock_accelerator():
    import accelerate

    accelerate.state.AcceleratorState._reset_state()
    accelerator, mesh = accelerate.Accelerator(cpu=True), torch.distributed.init_device_mesh("cpu", (2,))
    pad = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    module = auto_parallel(build(), mesh, ForwardInputs(kwargs=collate(rows(4))), pad=pad)
    with pytest.raises(TypeError, match="cannot be wrapped in DistributedDataParallel"):
        accelerator.prepare_model(module)
    module = accelerator.prepare_model(module, evaluation_mode=True)
    optimizer = accelerator.prepare(torch.optim.AdamW(module.parameters(), lr=1e-3, eps=1e-6))
    for batch in _batches(dist.get_rank()):
        accelerator.backward(module(**batch).loss)
        accelerator.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_trained(module, optimizer, is_joined=True)


def test_a_module_from_auto_parallel_trains_under_the_stock_accelerator(launch):
    launch(_stock_accelerator)


def _sft(folder):
    import datasets
    import trl

    from autoparallel.huggingface import Trainer

    def given():
        args = arguments(folder, trl.SFTConfig, max_steps=2, **jobs.NO_CHECKPOINTS)
        data = datasets.Dataset.from_dict({"text": jobs.texts(7)})
        return {"model": build(), "args": args, "train_dataset": data, "processing_class": jobs.tokenizer()}

    class Mixed(trl.SFTTrainer, Trainer):
        pass

    stock, mixed = trl.SFTTrainer(**given()), Mixed(**given())
    stock.train(), mixed.train()
    for trainer in (recipe("Trainer", **given())["trainer"], mixed):
        jobs.assert_same_history(jobs.history(trainer), jobs.history(stock))


@pytest.mark.sweep
def test_both_ways_to_shard_a_subclass_equal_it(launch, tmp_path):
    launch(_sft, tmp_path)


@pytest.mark.parametrize("library", ["transformers", "accelerate", "peft", "trl", "sentence-transformers"])
def test_the_page_names_the_supported_releases(library):
    assert f"{library} {' to '.join(SUPPORTED[library])}" in " ".join(PAGE.lower().split())
