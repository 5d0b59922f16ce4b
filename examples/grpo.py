"""Reinforcement learning, by TRL's GRPO trainer. The model is rewarded for long words.

torchrun --standalone --nproc-per-node 2 examples/grpo.py --out runs/grpo
"""

import trl
from common import paragraphs, parse, report
from datasets import Dataset

from autoparallel.huggingface import parallel

GRPOTrainer = parallel(trl.GRPOTrainer)


def word_length(completions: list[str], **_: object) -> list[float]:
    return [len("".join(text.split())) / max(len(text.split()), 1) for text in completions]


model, settings = parse(__doc__)
rows = Dataset.from_dict({"prompt": [" ".join(text.split()[:5]) for text in paragraphs()]}).train_test_split(7, seed=0)
args = trl.GRPOConfig(**settings, learning_rate=5e-5, num_generations=2, max_completion_length=12)
report(GRPOTrainer(model, word_length, args, rows["train"], rows["test"]), "eval_reward")
