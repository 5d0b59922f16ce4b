"""Small models that several tests share. Each builder returns (model, inputs)."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from autoparallel import ForwardInputs

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def causal_lm(model_type, batch=4, length=12, **config):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config)).train()
    ids = torch.randint(model.config.vocab_size, (batch, length))
    return model, ForwardInputs((), {"input_ids": ids, "labels": ids.clone()})


def llama(batch=4, length=12, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return causal_lm("llama", batch, length, **sizes | {"num_hidden_layers": 2, "vocab_size": 67} | changes)


def gpt2(batch=4, length=12, dropout=0.0, **changes):
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 32, "vocab_size": 67}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return causal_lm("gpt2", batch, length, bos_token_id=0, eos_token_id=0, **sizes | dropouts | changes)


def mlp(batch=8, width=12, hidden=20, bias=True):
    model = nn.Sequential(nn.Linear(width, hidden, bias), nn.GELU(), nn.Linear(hidden, width, bias))
    return model, (torch.randn(batch, width),)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Pinned(nn.Module):
    """`after(source(x))`, where the layer `source` is there to be pinned, and `after` too if it is a module."""

    def __init__(self, source, after):
        super().__init__()
        self.source, self.after = source, after

    def forward(self, x, *rest):
        return self.after(self.source(x), *rest)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, gain):
        return x + self.down(self.up(x).tanh()) * gain


class NearCopies(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Scaling() for _ in range(4))
        self.blocks[1].up.weight.requires_grad_(False)

    def forward(self, x):
        for block, gain in zip(self.blocks, (1.0, 1.0, 0.5, 1.0), strict=True):
            x = block(x, gain)
        return x
