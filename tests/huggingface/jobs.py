"""Tiny fine-tuning jobs, which run in one process with the stock tools and on ranks with ours."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tests import zoo

RANKS = 2


def build(name="llama", lora=False):
    torch.manual_seed(0)
    model = zoo.build(name)[0]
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


def arguments(folder, ranks, kind=None, **changes):
    """Four rows a batch, on any number of ranks."""
    from accelerate.state import AcceleratorState
    from transformers import TrainingArguments

    AcceleratorState._reset_state()
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4 // ranks)
    usual = {"optim": "sgd", "learning_rate": 0.5, "num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no"}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return (kind or TrainingArguments)(str(folder), **sizes | usual | quiet | changes)


def history(trainer):
    kept = ("loss", "grad_norm", "eval_loss", "eval_accuracy", "mean_token_accuracy")
    return [{name: entry[name] for name in kept if name in entry} for entry in trainer.state.log_history]


def assert_same_history(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected) > 2
    assert actual == [pytest.approx(entry, rel=tolerance) for entry in expected]
