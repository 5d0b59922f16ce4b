"""Fine-tune a pretrained model on the paragraphs of Python's language reference. Only one import is not the usual one.

torchrun --standalone --nproc-per-node 2 examples/finetune.py --out runs/full
torchrun --standalone --nproc-per-node 2 examples/finetune.py --out runs/lora --lora
torchrun --standalone --nproc-per-node 2 examples/finetune.py --out runs/fast --dtype bfloat16 --compile

Run it again after it was stopped, and it resumes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from common import paragraphs
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from autoparallel.huggingface import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--out", type=Path, required=True, help="the folder for checkpoints and the trained model")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--batch", type=int, default=4, help="rows per device")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
    parser.add_argument("--optim", default="adamw_torch_fused")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="of the computation (default: by the device)")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    args = TrainingArguments(
        str(options.out),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=options.batch,
        optim=options.optim,
        learning_rate=options.lr,
        save_steps=options.every,
        save_total_limit=2,
        logging_steps=1,
        bf16=options.dtype == "bfloat16" if options.dtype else torch.cuda.is_available(),
        torch_compile=options.compile,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    for layer in model.modules() if options.no_dropout else ():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    if options.lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    rows = [tokenizer(text, truncation=True, max_length=options.length) for text in paragraphs()]

    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, args, collator, train_dataset=rows[16:], eval_dataset=rows[:16])
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(options.out.glob("checkpoint-*/trainer_state.json")))
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model(str(options.out / "trained"))

    if trainer.is_world_process_zero():
        print(f"held out, before loss {before:.3f}\nheld out, after  loss {after:.3f}")
        prompt = tokenizer("A function definition", return_tensors="pt").to(model.device)
        print("Generated:", tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=20, use_cache=True)[0]))


if __name__ == "__main__":
    main()
