"""Small models for float8, and a reference for `float8=True` that shares no code with it."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from autoparallel.cli.checks.parallel import FREE_LINKS

# Arithmetic is so slow here that float8 pays at a test's sizes.
CLUSTER = replace(FREE_LINKS, half_flops=1e8, float_flops=1e8, float8_speed=2.0, memory_bandwidth=1e15)
VOCABULARY = 48


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.gate(x).tanh() * self.up(x))


class Tagger(nn.Module):
    def __init__(self, width=32, hidden=80, layers=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, hidden) for _ in range(layers)))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.blocks(self.embed(ids))).flatten(0, 1).float(), labels.flatten())


def batch(rows=4, length=8):
    ids, labels = torch.randint(VOCABULARY, (2, rows, length))
    return ids.clone(), labels.masked_fill(torch.arange(length) >= torch.randint(2, length, (rows, 1)), -100)


def converted(model, recipe, gathers=False):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), pad_inner_dim=True)
    config = replace(config, enable_fsdp_float8_all_gather=gathers)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "head" not in name)


def rounded(x, dtype):
    """Return the nearest float8 values under the least power of two that holds them all."""
    scale = 2.0 ** math.ceil(math.log2(max(float(x.abs().max()), 1e-12) / torch.finfo(dtype).max))
    return ((x.float() / scale).to(dtype).float() * scale).to(x.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = (rounded(each, torch.float8_e4m3fn) for each in (x, weight))
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), gradient = ctx.saved_tensors, rounded(gradient, torch.float8_e5m2)
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


class RoundingLinear(nn.Linear):
    def forward(self, x):
        return _Product.apply(x, self.weight) + (0 if self.bias is None else self.bias)


def with_rounding(model):
    """Make every linear layer but the head round its operands as `float8=True` is documented to."""
    for name, module in model.named_modules():
        if type(module) is nn.Linear and "head" not in name:
            module.__class__ = RoundingLinear
    return model
