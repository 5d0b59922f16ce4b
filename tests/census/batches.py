"""The batches of the census. Ranks differ in their rows and lengths, and so do the steps."""

import torch
import torch.nn.functional as F

from tests.census.models import FIRST_WORD, VOCABULARY

# For each step and rank, the length of each row. The longest of the first two steps differ, but share a size bucket.
STEPS = [([19, 11], [14, 22]), ([21, 20], [17, 5]), ([9, 18], [20])]
SAMPLE = [32] * 4


def fills(model):
    config = model.config.get_text_config()
    return {"input_ids": getattr(config, "pad_token_id", None) or 0, "attention_mask": 0, "labels": -100}


def batch(model, task, lengths):
    """Return rows of random tokens, padded on the right as a collator would."""
    generator = torch.Generator().manual_seed(sum(lengths))

    def tokens(lengths, fill):
        ids = torch.randint(FIRST_WORD, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return ids.masked_fill(~real, fill), real

    ids, real = tokens(lengths, fills(model)["input_ids"])
    has_decoder = task == "seq2seq" and model.config.is_encoder_decoder
    labels, _ = tokens([(length + 1) // 2 for length in lengths] if has_decoder else lengths, -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def joined(model, batches):
    """Return the ranks' batches as one, padded to the longest."""
    whole = {}
    for name, fill in fills(model).items():
        parts = [each[name] for each in batches]
        longest = max(part.shape[1] for part in parts)
        whole[name] = torch.cat([F.pad(part, (0, longest - part.shape[1]), value=fill) for part in parts])
    return whole
