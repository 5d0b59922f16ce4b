"""The model that `--lora` and `--quantize` describe, which is planned and never run."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from autoparallel.integrations.quantized.bnb import SCALES_PER_OUTER_SCALE
from autoparallel.integrations.quantized.layers import blank_layer
from autoparallel.integrations.quantized.rows import BNB_NF4, TORCHAO_INT8, Format

try:
    import peft
except ModuleNotFoundError:
    raise ValueError('--lora needs peft: pip install "peft>=0.20"') from None

_NF4_BLOCK = 64


def with_lora(model: Any, rank: int, quantize: str | None) -> nn.Module:
    """Freeze a model in bf16, and give fp32 adapters to each linear layer but the output layer.

    With `quantize`, those layers are in bitsandbytes' NF4 with quantised scales, as in QLoRA, or in torchao's int8.
    """
    if not isinstance(model, nn.Module):
        raise ValueError("--lora needs an nn.Module, and an exported program has no layers to add adapters to.")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    shapes = {path: shape for path, layer in model.named_modules() if layer is not head and (shape := _shape_of(layer))}
    if not shapes or "" in shapes:
        raise ValueError("--lora needs a model with linear layers inside it.")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16 if parameter.is_floating_point() else parameter.dtype)
    is_transposed = not isinstance(model.get_submodule(next(iter(shapes))), nn.Linear)
    config = peft.LoraConfig(r=rank, target_modules=list(shapes), fan_in_fan_out=is_transposed)
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data = parameter.data.float()
    for path, (rows, columns) in shapes.items():
        layer: Any = model.get_submodule(path)
        layer.kwargs = {}  # peft keeps the layer's own name there, which would keep equal blocks from being skipped
        if quantize:
            layer.base_layer = blank_layer(rows, _format(quantize, columns), layer.base_layer.bias is not None)
    return model


def _format(name: str, columns: int) -> Format:
    if name == "nf4":
        return Format(BNB_NF4, columns, _NF4_BLOCK, _NF4_BLOCK * SCALES_PER_OUTER_SCALE, torch.bfloat16)
    return Format(TORCHAO_INT8, columns, columns, 0, torch.bfloat16)


def _shape_of(layer: Any) -> tuple[int, int] | None:
    """Return the output and input features of a linear layer, or of transformers' Conv1D, which is one too."""
    if type(layer) is nn.Linear:
        return layer.out_features, layer.in_features
    return (layer.nf, layer.nx) if type(layer).__name__ == "Conv1D" else None
