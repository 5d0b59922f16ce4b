"""Small models whose frozen layers the libraries themselves have quantised."""

import copy
import importlib.util
import warnings

import pytest
import torch
from torch import nn

KINDS = ["bnb_nf4", "bnb_int8", "torchao_nf4", "torchao_int8"]
VOCABULARY = 67
TARGETS = ["q_proj", "v_proj", "down_proj"]


def kinds(in_ci):
    return [pytest.param(kind, marks=[pytest.mark.sweep] * (kind not in in_ci) + needs(kind)) for kind in KINDS]


def needs(kind):
    is_absent = kind.startswith("torchao") and not importlib.util.find_spec("torchao")
    return [pytest.mark.skip("torchao does not support this torch")] * is_absent


def quantized(layer, kind, **options):
    """Return the library's own layer for an `nn.Linear`. One on `meta` stays there."""
    device, sizes = layer.weight.device, (layer.in_features, layer.out_features, layer.bias is not None)
    if kind.startswith("torchao"):
        pytest.importorskip("torchao")
        from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

        if kind == "torchao_nf4":
            layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 16, 2), requires_grad=False)
        else:
            quantize_(layer, Int8WeightOnlyConfig(**options))
        return layer.requires_grad_(False)
    import bitsandbytes as bnb

    if kind == "bnb_int8":
        new = bnb.nn.Linear8bitLt(*sizes, device=device, **{"has_fp16_weights": False, "threshold": 2.0} | options)
    else:
        new = bnb.nn.Linear4bit(*sizes, quant_type=kind.removeprefix("bnb_"), device=device, **options)
        new.support_avx512bf16_for_cpu = False  # or evaluating would switch it for good to a kernel with no backward
    new.weight.data, new.bias = layer.weight.detach().clone(), layer.bias
    return new.to(device).requires_grad_(False)


def config():
    """No number of rows divides by 3, and rows of 48 or 80 cut through the blocks of 64."""
    from transformers import LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 80, "head_dim": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    return LlamaConfig(vocab_size=VOCABULARY, mlp_bias=True, use_cache=False, **sizes, **heads)


def llama(device="cpu"):
    from transformers import LlamaForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM(config())


def quantized_llama(kind, device="cpu"):
    model = llama(device)
    for path, layer in list(model.model.named_modules()):
        if type(layer) is nn.Linear:
            model.model.set_submodule(path, quantized(layer, kind))
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = kind == "bnb_nf4", kind == "bnb_int8"
    return model


def qlora(kind, device="cpu", **options):
    from peft import LoraConfig, get_peft_model

    model = quantized_llama(kind, device)
    options = {"init_lora_weights": False, "r": 2} | options
    with warnings.catch_warnings(action="ignore"):  # of what merging would need
        return get_peft_model(model, LoraConfig(target_modules=TARGETS, task_type="CAUSAL_LM", **options))


def batch(seed, lengths=(11, 4, 7)):
    ids = torch.randint(VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def plain_tensors(state_dict):
    """Return a copy of a state dict with each of torchao's tensors replaced by those that it consists of."""
    found = {}
    for key, value in state_dict.items():
        names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else None
        found |= {f"{key} {name}": getattr(value, name) for name in names} if names else {key: value}
    return copy.deepcopy(found)


def assert_same_state(actual, expected, **tolerances):
    actual, expected = plain_tensors(actual), plain_tensors(expected)
    torch.testing.assert_close(actual, expected, **tolerances or {"rtol": 0, "atol": 0})
