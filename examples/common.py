"""The text, the options and the report that the examples of fine-tuning share."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch


def paragraphs() -> list[str]:
    """Return the longer paragraphs of Python's language reference."""
    found = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return [text for text in dict.fromkeys(found) if len(text) > 100]


def parse(description: str | None) -> tuple[str, dict[str, Any]]:
    """Return the model's name, and the trainer's settings."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--out", required=True, help="the folder for the trained model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="rows per device")
    options, has_gpu = parser.parse_args(), torch.cuda.is_available()
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), options.batch)
    run = {"output_dir": options.out, "max_steps": options.steps, "logging_steps": 1, "save_strategy": "no"}
    return options.model, sizes | run | {"bf16": has_gpu, "use_cpu": not has_gpu, "disable_tqdm": True}


def report(trainer: Any, metric: str = "eval_loss") -> None:
    """Train and save, and print a metric on the held-out rows before and after."""
    before = trainer.evaluate()[metric]
    trainer.train()
    after = trainer.evaluate()[metric]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"held out, {metric} went from {before:.3f} to {after:.3f}")
