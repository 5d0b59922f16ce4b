"""Train a vision-language model to name colours, on rows with 0 to 2 images. It joins a new tower to a language model.

torchrun --standalone --nproc-per-node 2 examples/finetune_vision.py --out runs/vision
"""

from typing import Any

import torch
import transformers
from common import parse, report

from autoparallel.huggingface import Trainer

COLOURS, SIDE, PATCH = ("red", "green", "blue"), 32, 16
TOKENS = (SIDE // PATCH) ** 2  # for each image

name, settings = parse(__doc__)
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<image>"]})
language = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
language.resize_token_embeddings(len(tokenizer), mean_resizing=False)
tower = transformers.CLIPVisionConfig(
    hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=SIDE, patch_size=PATCH
)
image = tokenizer.convert_tokens_to_ids("<image>")
language.config.tie_word_embeddings = False  # Llava would look for a name that not every model has
config = transformers.LlavaConfig(vision_config=tower, text_config=language.config, image_token_index=image)
model = transformers.LlavaForConditionalGeneration(config)
model.model.language_model.load_state_dict(language.base_model.state_dict())
model.lm_head.load_state_dict(language.get_output_embeddings().state_dict())


def collate(rows: list[list[int]]) -> dict[str, Any]:
    """A row lists the colours of its images. A batch with no image has no `pixel_values`."""
    answers = [" and ".join(COLOURS[each] for each in row) or "nothing" for row in rows]
    texts = [f"{'<image>' * TOKENS * len(row)}I see {answer}." for row, answer in zip(rows, answers, strict=True)]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    ids, shown = batch["input_ids"], [each for row in rows for each in row]
    batch["labels"] = ids.masked_fill((ids == image) | (ids == tokenizer.pad_token_id), -100)
    if shown:
        batch["pixel_values"] = torch.eye(3)[shown, :, None, None].repeat(1, 1, SIDE, SIDE)
    return batch


rows = [torch.randint(3, (count,)).tolist() for count in torch.randint(3, (500,)).tolist()]
args = transformers.TrainingArguments(**settings, learning_rate=2e-4)
report(Trainer(model, args, collate, train_dataset=rows[7:], eval_dataset=rows[:7]))
