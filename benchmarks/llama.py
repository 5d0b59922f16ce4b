"""Stock Hugging Face Llamas for the benchmarks."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import LlamaConfig, LlamaForCausalLM

from autoparallel import ForwardInputs

SEQUENCE = 8192
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
_COMMON = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": SEQUENCE}
SIZES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
}


def llama(size: str, device: str = "meta", **changes: Any) -> LlamaForCausalLM:
    with torch.device(device):
        return LlamaForCausalLM(LlamaConfig(**{"use_cache": False} | _COMMON | SIZES[size] | changes)).train()


def tokens(batch: int, sequence: int = SEQUENCE) -> ForwardInputs:
    ids, labels = (torch.empty(batch, sequence, dtype=torch.long, device="meta") for _ in range(2))
    return ForwardInputs((), {"input_ids": ids, "labels": labels})
