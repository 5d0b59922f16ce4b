"""Our Trainer against transformers' under DDP and with `fully_shard`, on two CPU ranks.

They fine-tune distilgpt2 on the rows of examples/finetune.py, with AdamW, on the same batches. Each step is taken by
all in turn, so that a change in the machine's speed meets them alike. A step that captures a new size is not steady.

python benchmarks/trainer.py [STEPS]
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from harness import print_header, print_row
from torch.distributed.fsdp import fully_shard

from autoparallel.huggingface import Trainer
from autoparallel.runtime.regions.model import in_place_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from common import paragraphs

MODEL, ROWS, LENGTH = "distilbert/distilgpt2", 4, 128


class Sharded(transformers.Trainer):
    """accelerate has FSDP only on GPUs, so this applies `fully_shard` itself, and leaves out DDP."""

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        for block in model.transformer.h:
            fully_shard(block)
        super().__init__(fully_shard(model), *args, **kwargs)
        self.accelerator.prepare_model = lambda model, **_: model


def step(trainer: Any, batch: Any) -> float:
    """Take a step as `Trainer.train` does, and return this rank's loss."""
    model = trainer.model_wrapped
    _, count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
    loss = trainer.training_step(model, batch, count)
    trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
    trainer.optimizer.step()
    model.zero_grad()
    return float(loss)


def seconds_of(function: Callable[..., Any], *args: Any) -> float:
    dist.barrier()
    began = time.perf_counter()
    function(*args)
    dist.barrier()
    return time.perf_counter() - began


def captures_of(trainer: Any) -> int:
    runtime = in_place_of(trainer.model)
    count = torch.tensor(sum(region.graphs.count for region in runtime.regions.values()) if runtime else 0)
    count = count.to(trainer.args.device)
    dist.all_reduce(count)
    return int(count)


class FirstStep(transformers.TrainerCallback):
    """Notes when the first step ends."""

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ended = time.perf_counter()


def compare(steps: int, folder: str) -> None:
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(text, truncation=True, max_length=LENGTH) for text in paragraphs()]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainers, first = {}, {}
    for name, kind in {"AutoParallel": Trainer, "DDP": transformers.Trainer, "fully_shard": Sharded}.items():
        options = {"save_strategy": "no", "ddp_find_unused_parameters": False, "use_cpu": True, "disable_tqdm": True}
        args = transformers.TrainingArguments(folder, max_steps=1, per_device_train_batch_size=ROWS, **options)
        trainers[name] = kind(transformers.AutoModelForCausalLM.from_pretrained(MODEL), args, collator, rows)
        trainers[name].remove_callback(transformers.PrinterCallback)
        trainers[name].add_callback(watch := FirstStep())
        dist.barrier()
        began = time.perf_counter()
        trainers[name].train()
        first[name] = watch.ended - began

    ours, total, steady, tokens = trainers["AutoParallel"], Counter(), Counter(), 0
    for batch in itertools.islice(ours.get_train_dataloader(), steps):
        known, count = captures_of(ours), batch["attention_mask"].sum()
        seconds = {name: seconds_of(step, trainer, batch) for name, trainer in trainers.items()}
        dist.all_reduce(count)
        total.update(seconds)
        if captures_of(ours) == known:
            steady.update(seconds)
            tokens += int(count)
    count = captures_of(ours)
    if dist.get_rank() == 0:
        print(f"The ranks made {count} captures in all.")
        print_header("trainer", "to the first step s", "steady tokens/s", "ours over it", f"{steps} more steps s")
        for name, seconds in steady.items():
            ratio = seconds / steady["AutoParallel"]
            print_row(name, f"{first[name]:.1f}", f"{tokens / seconds:.0f}", f"{ratio:.2f}", f"{total[name]:.0f}")


def main() -> None:
    if "RANK" not in os.environ:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        sys.exit(subprocess.call([*launch, *sys.argv]))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        compare(int(sys.argv[1]) if sys.argv[1:] else 30, folder)


if __name__ == "__main__":
    main()
