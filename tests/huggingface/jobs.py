"""Tiny fine-tuning jobs, which run on the same ranks with a stock trainer under DDP and with ours."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence

from autoparallel import plan_of
from autoparallel.runtime.regions.model import in_place_of
from tests import zoo
from tests.quantized.models import plain_tensors


def build(name="llama", lora=False):
    torch.manual_seed(0)
    model = zoo.build(name)[0] if name != "llama" else zoo.text("CausalLM", name, num_hidden_layers=1)[0]
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    return model


def rows(count, seed=0, classes=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 9, (count,), generator=generator).tolist()
    found = [torch.randint(3, zoo.VOCABULARY, (length,), generator=generator) for length in lengths]
    return [{"input_ids": ids, "labels": ids[0] % 2 if classes else ids} for ids in found]


def collate(features):
    ids, labels = ([row[name] for row in features] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True, 1),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], True),
        "labels": pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels),
    }


def next_token_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


def tokenizer(**special):
    """Its words are the numbers below the vocabulary's size."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}w": number for number in range(zoo.VOCABULARY)}, "w3w"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "w0w", "pad_token": "w1w", "eos_token": "w2w", **special}
    return PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=["input_ids", "attention_mask"], **special)


def texts(count, seed=0):
    return [" ".join(f"w{min(number, 60)}w" for number in row["input_ids"].tolist()) + " " for row in rows(count, seed)]


def arguments(folder, kind=None, **changes):
    """Two rows on each rank. Adam's epsilon is large, so that it does not blow up a gradient's rounding errors."""
    from accelerate.state import AcceleratorState
    from transformers import TrainingArguments

    AcceleratorState._reset_state()
    usual = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 2)
    usual |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_steps": 4, "logging_steps": 1, "bf16": False}
    usual |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    usual |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss", "greater_is_better": True}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_find_unused_parameters": True}
    return (kind or TrainingArguments)(str(folder), **usual | quiet | changes)


NO_CHECKPOINTS = {"eval_strategy": "no", "save_strategy": "no", "load_best_model_at_end": False}
_TIMES = "runtime", "per_second", "_time", "profiling"


def history(trainer):
    """Return all that was logged, but for times."""
    logs = trainer.state.log_history
    return [{name: x for name, x in each.items() if not any(word in name for word in _TIMES)} for each in logs]


def assert_same_history(actual, expected, tolerance=2e-4):
    assert len(actual) == len(expected) > 2
    for ours, stock in zip(actual, expected, strict=True):
        assert ours == pytest.approx(stock, rel=tolerance, abs=tolerance / 10, nan_ok=True), (ours, stock)


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)


def on_first(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def stock(cls):
    return cls


def ours(cls, **options):
    from autoparallel.huggingface import parallel

    return parallel(cls, **options)


def trained(make, wrap, folder, resume=None, check=None):
    """Return the logs and the weights of the trainer that `make(wrap, folder)` gives."""
    from transformers import PrinterCallback

    trainer, sharded = make(wrap, folder), []
    trainer.remove_callback(PrinterCallback)
    step = trainer.training_step
    trainer.training_step = lambda *args: (sharded.append(in_place_of(trainer.model)), step(*args))[1]
    trainer.train(resume and str(resume))
    assert sharded and all(sharded) == (wrap is not stock)
    assert not any(isinstance(each, DTensor) for each in trainer.model.parameters())
    if check and wrap is not stock:
        check(trainer, sharded[-1])
    return history(trainer), plain_tensors(trainer.model.state_dict())


def assert_same_run(actual, expected, tolerance=2e-4):
    assert_same_history(actual[0], expected[0], tolerance)
    assert_close(actual[1], expected[1], tolerance)


def files_of(folder):
    """Return the tensors that a checkpoint holds, and the names of its files."""
    found = {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("*.safetensors")}
    names = {path.name for path in folder.iterdir()} - {"checksums.json"}
    return found | {"optimizer": torch.load(folder / "optimizer.pt")["state"]}, names


def check_training(make, folder, tolerance=2e-4, check=None):
    """Ours logs and learns what the stock trainer does under DDP."""
    expected = trained(make, stock, folder / "stock")
    assert_same_run(trained(make, ours, folder / "ours", check=check), expected, tolerance)


def check_life(make, folder, check=None):
    """It also saves the same files, and each resumes from the other's checkpoint alike."""
    check_training(make, folder, check=check)
    dist.barrier()
    (actual, names), (expected, stock_names) = (files_of(folder / each / "checkpoint-2") for each in ("ours", "stock"))
    assert_close(actual, expected)
    assert names == stock_names
    on_first(lambda: [shutil.rmtree(folder / each / "checkpoint-4") for each in ("ours", "stock")])
    expected = trained(make, stock, folder / "ours", folder / "ours/checkpoint-2")
    dist.barrier()
    assert_same_run(trained(make, ours, folder / "stock", folder / "stock/checkpoint-2"), expected)


def is_planned(trainer, runtime):
    assert plan_of(trainer.model).step_time > 0
    assert any(region.calls for region in runtime.regions.values()), [x.reasons for x in runtime.regions.values()]


def on_ranks(names, in_ci):
    """Return parameters for each name on two and three ranks. `in_ci` gives the ranks of those that CI runs."""
    cases = [(name, ranks) for name in names for ranks in (2, 3)]
    return [pytest.param(*case, marks=[] if in_ci.get(case[0]) == case[1] else [pytest.mark.sweep]) for case in cases]
