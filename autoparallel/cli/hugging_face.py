"""A Hugging Face language model, built from its config alone."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from autoparallel.cli.options import config_file
from autoparallel.limits import check_config
from autoparallel.plans.report.failures import describe_error
from autoparallel.search.request import ForwardInputs

try:
    import transformers
except ModuleNotFoundError:
    raise ValueError('A Hugging Face model needs transformers: pip install "transformers>=5"') from None


def build(name: str, batch: int, seq: int, device: str) -> tuple[Any, ForwardInputs]:
    """Return a model in training mode with fresh fp32 weights, and sample inputs on which it returns its loss."""
    config = _config(name)
    text = config.get_text_config()
    config.use_cache = text.use_cache = False
    with torch.device(device):
        model = _auto_class(name, config).from_config(config, dtype=torch.float32).train()
        ids, labels = (torch.randint(text.vocab_size, (batch, seq)) for _ in range(2))
    positions = getattr(text, "max_position_embeddings", None) or seq
    if 0 < positions < seq and not getattr(text, "rope_parameters", None):  # rotary positions have no table to outrun
        raise ValueError(f"{name} has {positions} positions, fewer than --seq {seq}.")
    return model, ForwardInputs((), {"input_ids": ids, "labels": labels})


def _config(name: str) -> Any:
    try:
        if not os.path.exists(name):
            check_config(transformers.PreTrainedConfig.get_config_dict(name)[0], name)
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        fields = json.loads(config_file(name).read_bytes())
        with tempfile.TemporaryDirectory() as folder:  # transformers reads only UTF-8 without a byte order mark
            Path(folder, "config.json").write_text(json.dumps(fields))
            if "model_type" not in fields:
                raise ValueError('it lacks "model_type".')
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"Cannot read a Hugging Face config from {name!r}: {describe_error(error)}") from error


def _auto_class(name: str, config: Any) -> Any:
    kind, declared = type(config), " ".join(config.architectures or ())
    masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if masked and "CausalLM" not in declared and "LMHead" not in declared:
        return transformers.AutoModelForMaskedLM
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise ValueError(
        f"{name} is a {config.model_type} model, which takes more than token ids. "
        "Give a module:function that returns (model, args)."
    )
