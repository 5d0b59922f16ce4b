"""What skipping the padding gains: our Trainer against transformers' under DDP, on two CPU ranks.

random   A small Llama, on rows of log-normal length whose first half has no labels.
text     distilgpt2, on paragraphs of Python's language reference whose first half has no labels.
full     The small Llama, on rows of one length with every token labelled, so that there is nothing to skip.

All trainers take each step in turn, on the same rows, with AdamW and with dropout off. The first steps are not timed.
With GPUs there is a rank for each, in bf16, and the Llama has 0.9B parameters and rows four times as long. The
flattened batches then go to `flash_attention_2`, if that is installed.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers
import torch
import torch.distributed as dist
import transformers
from harness import chosen_parts, print_header, print_row
from trainer import MODEL, captures_of, paragraphs, seconds_of, step

from autoparallel.huggingface import Trainer

GPUS = torch.cuda.device_count()
ROWS, WARM_STEPS, STEPS, SIGMA = 8, 4, 8, 0.7
VOCABULARY, MEDIAN, LONGEST = (32768, 384, 2048) if GPUS else (8192, 96, 512)
Row = dict[str, list[int]]


def small_llama() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_hidden_layers": 6}
    if GPUS:
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_hidden_layers": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def pretrained() -> Any:
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **no_dropout)


def labelled(ids: list[int], prompt: float = 0.5) -> Row:
    first = int(len(ids) * prompt)
    return {"input_ids": ids, "labels": [-100] * first + ids[first:]}


def random_rows(sigma: float, prompt: float) -> list[Row]:
    generator = torch.Generator().manual_seed(0)
    lengths = (MEDIAN * (sigma * torch.randn(2 * ROWS * (WARM_STEPS + STEPS), generator=generator)).exp()).clamp(
        8, LONGEST
    )
    return [labelled(torch.randint(VOCABULARY, (int(n),), generator=generator).tolist(), prompt) for n in lengths]


def padding_collator() -> Any:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    return transformers.DataCollatorForSeq2Seq(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    )


def compare(
    build: Callable[[], Any], rows: Sequence[Row], others: Mapping[str, tuple[Any, Any, Mapping[str, Any]]]
) -> None:
    """`others` has each trainer's class, its collator if that does not pad, and its keywords."""
    padding, trainers = padding_collator(), {}
    options = {"save_strategy": "no", "ddp_find_unused_parameters": False, "disable_tqdm": True}
    options |= {"use_cpu": not GPUS, "bf16": bool(GPUS)}
    with tempfile.TemporaryDirectory() as folder:
        for name, (kind, collator, keywords) in {
            "AutoParallel": (Trainer, None, {"recompute": "auto"}),
            **others,
        }.items():
            args = transformers.TrainingArguments(folder, max_steps=1, per_device_train_batch_size=ROWS, **options)
            model = build()
            if collator and GPUS and transformers.utils.is_flash_attn_2_available():
                model.set_attn_implementation("flash_attention_2")
            trainers[name] = kind(model, args, collator or padding, rows, **keywords)
            trainers[name].remove_callback(transformers.PrinterCallback)
            trainers[name].train()
    ours, seconds, losses, tokens = trainers["AutoParallel"], Counter[str](), dict[str, Any](), torch.zeros(2)
    batches = zip(*(each.get_train_dataloader() for each in trainers.values()), strict=True)
    for number, batch in enumerate(itertools.islice(batches, WARM_STEPS + STEPS)):
        if number == WARM_STEPS:
            seconds, tokens, known = Counter(), torch.zeros(2), captures_of(ours)
        for (name, trainer), own in zip(trainers.items(), batch, strict=True):
            seconds[name] += seconds_of(lambda *given: losses.update({given[0]: step(*given[1:])}), name, trainer, own)
        tokens += torch.tensor([int(batch[0]["attention_mask"].sum()), batch[0]["attention_mask"].numel()])
    dist.all_reduce(tokens := tokens.to(ours.args.device))
    captures = captures_of(ours) - known
    if dist.get_rank() == 0:
        print(f"\n{1 - tokens[0] / tokens[1]:.0%} of the batches is padding. The timed steps made {captures} captures.")
        print_header("trainer", "tokens/s", "ours over it", "last loss")
        for name, total in seconds.items():
            print_row(name, f"{tokens[0] / total:.0f}", f"{total / seconds['AutoParallel']:.2f}", f"{losses[name]:.5f}")


STOCK = {
    "DDP": (transformers.Trainer, None, {}),
    "DDP, flattening": (transformers.Trainer, transformers.DataCollatorWithFlattening(), {}),
}


def random() -> None:
    compare(small_llama, random_rows(SIGMA, 0.5), STOCK)


def text() -> None:
    encode = transformers.AutoTokenizer.from_pretrained(MODEL)
    compare(pretrained, [labelled(encode(each)["input_ids"][:512]) for each in paragraphs()], STOCK)


def full() -> None:
    kept = Trainer, None, {"outputs": ["loss", "logits"]}
    compare(small_llama, random_rows(0, 0), {"AutoParallel, logits kept": kept, "DDP": STOCK["DDP"]})


def main() -> None:
    parts = chosen_parts(__doc__, random, text, full)
    if "RANK" not in os.environ:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={GPUS or 2}"]
        sys.exit(subprocess.call([*launch, *sys.argv]))
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for part in parts:
        part()


if __name__ == "__main__":
    main()
