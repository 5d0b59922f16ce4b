"""Supervised fine-tuning with LoRA, by TRL's trainer. The model learns to finish the paragraphs of Python's reference.

torchrun --standalone --nproc-per-node 2 examples/sft_lora.py --out runs/sft
"""

import trl
from common import paragraphs, parse, report
from datasets import Dataset
from peft import LoraConfig

from autoparallel.huggingface import parallel

SFTTrainer = parallel(trl.SFTTrainer)

model, settings = parse(__doc__)
rows = Dataset.from_dict({"text": paragraphs()}).train_test_split(7, seed=0)
args = trl.SFTConfig(**settings, learning_rate=2e-3, max_length=64)
lora = LoraConfig(task_type="CAUSAL_LM")
report(SFTTrainer(model, args, train_dataset=rows["train"], eval_dataset=rows["test"], peft_config=lora))
