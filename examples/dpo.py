"""Direct preference optimisation, by TRL's trainer. The model learns to prefer a text to its words in reverse.

torchrun --standalone --nproc-per-node 2 examples/dpo.py --out runs/dpo
"""

import trl
from common import paragraphs, parse, report
from datasets import Dataset

from autoparallel.huggingface import parallel

DPOTrainer = parallel(trl.DPOTrainer)  # it shards the reference model too


def pair(text: str) -> dict[str, str]:
    prompt, rest = text.split()[:4], text.split()[4:16]
    return {"prompt": " ".join(prompt), "chosen": " ".join(["", *rest]), "rejected": " ".join(["", *rest[::-1]])}


model, settings = parse(__doc__)
rows = Dataset.from_list([pair(text) for text in paragraphs() if len(text.split()) > 16]).train_test_split(7, seed=0)
args = trl.DPOConfig(**settings, learning_rate=2e-5)
report(DPOTrainer(model, args=args, train_dataset=rows["train"], eval_dataset=rows["test"]))
