"""QLoRA: adapters on a frozen model in 4 bits, which is quantised as it loads, so that no rank ever holds it whole.

torchrun --standalone --nproc-per-node 2 examples/qlora.py --out runs/qlora
"""

import torch
from common import paragraphs, parse, report
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

from autoparallel.huggingface import Trainer, quantize_on_load

name, settings = parse(__doc__)
dtype = torch.bfloat16 if settings["bf16"] else torch.float32
nf4 = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype)
model = get_peft_model(quantize_on_load(model, nf4), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
rows = [tokenizer(text, truncation=True, max_length=64) for text in paragraphs()]
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
args = TrainingArguments(**settings, learning_rate=1e-3)
report(Trainer(model, args, collator, train_dataset=rows[7:], eval_dataset=rows[:7], weights=name))
