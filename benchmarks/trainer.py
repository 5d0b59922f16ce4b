"""Our Trainer against transformers' under DDP and with `fully_shard`, on two CPU ranks.

They fine-tune distilgpt2 on the rows of examples/finetune.py, with AdamW, on the same batches. Each step is taken by
all in turn, so that a change in the machine's speed meets them alike. Steps that capture a new size are counted apart.

python benchmarks/trainer.py [STEPS]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from harness import print_header, print_row
from torch.distributed.fsdp import fully_shard

from autoparallel.huggingface import Trainer
from autoparallel.runtime.module import runner_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from finetune import paragraphs

MODEL, ROWS, LENGTH = "distilbert/distilgpt2", 4, 128


class Sharded(transformers.Trainer):
    """accelerate has FSDP only on GPUs, so this applies `fully_shard` itself, and leaves out DDP."""

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        for block in model.transformer.h:
            fully_shard(block)
        super().__init__(fully_shard(model), *args, **kwargs)
        self.accelerator.prepare_model = lambda model, **_: model


class Turns(transformers.TrainerCallback):
    """Lets the next trainer's thread run after each step, and times the steps."""

    def __init__(self, own: threading.Semaphore, following: threading.Semaphore) -> None:
        self.own, self.following = own, following
        self.seconds: list[float] = []
        self.captures: list[int] = []

    def run(self, trainer: Any) -> None:
        self.own.acquire()
        self.trainer, self.began = trainer, time.perf_counter()
        trainer.train()
        self.following.release()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        dist.barrier()
        self.seconds.append(time.perf_counter() - self.began)
        is_ours = isinstance(self.trainer, Trainer)
        self.captures.append(len(runner_of(self.trainer.model).captures) if is_ours else 0)
        self.following.release()
        self.own.acquire()
        self.began = time.perf_counter()


def compare(steps: int, folder: str) -> None:
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(text, truncation=True, max_length=LENGTH) for text in paragraphs()][: 2 * ROWS * steps]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    kinds = {"AutoParallel": Trainer, "DDP": transformers.Trainer, "fully_shard": Sharded}
    gates = [threading.Semaphore(0) for _ in kinds]
    turns = [Turns(gate, following) for gate, following in zip(gates, gates[1:] + gates[:1], strict=True)]
    threads = []
    for kind, turn in zip(kinds.values(), turns, strict=True):
        options = {"save_strategy": "no", "train_sampling_strategy": "sequential", "ddp_find_unused_parameters": False}
        args = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=ROWS, use_cpu=True, disable_tqdm=True, **options
        )
        trainer = kind(transformers.AutoModelForCausalLM.from_pretrained(MODEL), args, collator, rows, callbacks=[turn])
        trainer.remove_callback(transformers.PrinterCallback)
        threads.append(threading.Thread(target=turn.run, args=(trainer,), daemon=True))
        threads[-1].start()
    gates[0].release()
    for thread in threads:
        thread.join()
    if dist.get_rank() == 0:
        report(dict(zip(kinds, turns, strict=True)), [len(row.input_ids) for row in rows])


def report(turns: dict[str, Turns], lengths: list[int]) -> None:
    captures = turns["AutoParallel"].captures
    steady = [at for at in range(2, len(captures)) if captures[at] == captures[at - 1]]
    tokens = sum(sum(lengths[2 * ROWS * at :][: 2 * ROWS]) for at in steady)
    rates = {name: tokens / sum(turn.seconds[at] for at in steady) for name, turn in turns.items()}
    print(f"{len(steady)} of {len(captures)} steps are steady, and {captures[-1]} sizes were captured.")
    print_header("trainer", "first step s", "steady tokens/s", "ours over it", "all steps s")
    for name, turn in turns.items():
        ratio = rates["AutoParallel"] / rates[name]
        print_row(name, f"{turn.seconds[0]:.1f}", f"{rates[name]:.0f}", f"{ratio:.2f}", f"{sum(turn.seconds):.0f}")


def main() -> None:
    if "RANK" not in os.environ:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        sys.exit(subprocess.call([*launch, *sys.argv]))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        compare(int(sys.argv[1]) if sys.argv[1:] else 30, folder)


if __name__ == "__main__":
    main()
