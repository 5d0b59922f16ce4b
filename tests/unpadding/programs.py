"""Seeded random models of tokens. Some of their parts ignore the padding, and others look as if they did."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WORDS, LONGEST = 16, 23, 16


class Leaky(torch.autograd.Function):
    """Gives every token a gradient, even one that nothing reads."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 + 1e-2 * ctx.saved_tensors[0]


class Rolled(torch.autograd.Function):
    """Hands each token's gradient to its neighbour."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.roll(1, 1)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 2)


def _distance(real):
    positions = torch.arange(real.shape[1], device=real.device)
    return positions[:, None] - positions


MASKS = {
    "causal": lambda real: real[:, None, None] & (_distance(real) >= 0),
    "keys": lambda real: real[:, None, None].expand(-1, 1, real.shape[1], -1),
    "both sides": lambda real: real[:, None, None] & real[:, None, :, None],
    "window": lambda real: real[:, None, None] & (_distance(real) >= 0) & (_distance(real) < 3),
    "band": lambda real: real[:, None, None] & (_distance(real).abs() <= 2),
    "or itself": lambda real: real[:, None, None] | (_distance(real) == 0),
    "no padding": lambda real: (_distance(real) >= 0)[None, None],
    "documents": lambda real: (~real).cumsum(1)[:, None, None] == (~real).cumsum(1)[:, None, :, None],
}


class Attention(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.mask, self.way = (
            draw.choice(list(MASKS)),
            draw.choice(["kernel"] * 4 + ["bias", "own bias", "added", "filled", "weak"]),
        )
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, real):
        q, k, v = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        seen = MASKS[self.mask](real)
        penalty = (~seen).to(x.dtype) * (-3.0 if self.way == "weak" else torch.finfo(x.dtype).min)
        if self.way == "own bias":
            mixed = F.scaled_dot_product_attention(q, k, v, q[..., :2] @ v[..., :2].mT + penalty.clamp(min=-1e4))
        elif self.way in ("kernel", "bias"):
            mixed = F.scaled_dot_product_attention(q, k, v, seen if self.way == "kernel" else penalty.clamp(min=-1e4))
        else:
            scores = q @ k.mT / 3
            mixed = (scores.masked_fill(~seen, -1e9) if self.way == "filled" else scores + penalty).softmax(3) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


LAYERS = {
    "gelu": lambda x, real: F.gelu(x),
    "norm": lambda x, real: F.layer_norm(x, [WIDTH]),
    "unit": lambda x, real: x / x.norm(dim=2, keepdim=True),
    "halves": lambda x, real: torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], 2),
    "pairs": lambda x, real: torch.stack([x[..., 1::2], x[..., ::2]], 3).flatten(2),
    "one feature": lambda x, real: x * x[..., 0, None].sigmoid(),
    "by position": lambda x, real: x * torch.arange(x.shape[1], device=x.device).cos()[:, None],
    "by row": lambda x, real: x / (1 + real.sum(1))[:, None, None],
    "length first": lambda x, real: x.transpose(0, 1).flatten(0, 1).tanh().unflatten(0, (-1, len(x))).transpose(0, 1),
    "masked": lambda x, real: x * real[..., None],
    "masked sums": lambda x, real: (x * real[..., None]).cumsum(1) / 4,
    "sums": lambda x, real: x.cumsum(1) / 4,
    "mean": lambda x, real: x - x.mean(1, keepdim=True),
    "over rows": lambda x, real: x + x.flip(0),
    "previous": lambda x, real: F.pad(x[:, :-1], (0, 0, 1, 0)),
    "prefix": lambda x, real: torch.cat([torch.ones_like(x[:, :2]), x], 1).sin()[:, 2:],
    "first": lambda x, real: x + x[:, :1],
    "detached": lambda x, real: x + (x.square() - x).detach(),
    "leaky": lambda x, real: Leaky.apply(x),
    "rolled": lambda x, real: Rolled.apply(x),
    "clipped": lambda x, real: Clipped.apply(x),
}


class Layer(nn.Linear):
    def __init__(self, draw):
        super().__init__(WIDTH, WIDTH)
        self.name = draw.choice(list(LAYERS))

    def forward(self, x, real):
        return x + LAYERS[self.name](super().forward(x), real)


def _pooled(features, labels):
    return F.cross_entropy(features, labels.amax(1).clamp(min=0))


def _weighted(logits, labels):
    each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view(labels.shape)
    return (each.sum(1) / (1 + (labels >= 0).sum(1))).mean()


def _gathered(logits, real, labels):
    picked = logits.log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels >= 0)).sum() / 10


LOSSES = {
    "tokens": lambda y, real, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten(), reduction="sum") / 10,
    "shifted": lambda y, real, labels: F.cross_entropy(y[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    "late": lambda y, real, labels: F.cross_entropy(y[:, 1:].flatten(0, 1), labels[:, 1:].flatten()),
    "smoothed": lambda y, real, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten(), label_smoothing=0.1),
    "classes second": lambda y, real, labels: F.cross_entropy(y.transpose(1, 2), labels),
    "by row": lambda y, real, labels: _weighted(y, labels),
    "gathered": _gathered,
    "with a penalty": lambda y, real, labels: _weighted(y, labels) + y.square().mean(),
    "first": lambda y, real, labels: _pooled(y[:, 0], labels),
    "last": lambda y, real, labels: _pooled(y[torch.arange(len(y)), real.sum(1) - 1], labels),
    "mean": lambda y, real, labels: _pooled((y * real[..., None]).sum(1) / (1 + real.sum(1, keepdim=True)), labels),
}


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.positions = nn.Embedding(LONGEST, WIDTH) if draw.random() < 0.5 else None
        self.layers = nn.ModuleList(draw.choice([Attention, Layer])(draw) for _ in range(draw.randint(1, 4)))
        self.loss = draw.choice(list(LOSSES))

    def forward(self, ids, mask, labels):
        x, real = self.words(ids), mask.bool()
        if self.positions:
            x = x + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.layers:
            x = layer(x, real)
        logits = self.head(x)
        return {"loss": LOSSES[self.loss](logits, real, labels), "logits": logits}


def batch(rows, length):
    """Rows are padded on the right or the left, have holes or are empty, and the padding may have labels."""
    positions, kind = torch.arange(length), torch.randint(8, (rows, 1))
    lengths = torch.randint(1, length + 1, (rows, 1))
    real = torch.where(kind < 4, positions < lengths, positions >= length - lengths)
    real = torch.where(kind == 6, torch.rand(rows, length) < 0.6, real) & (kind != 7)
    is_labelled = (torch.rand(rows, length) < 0.6) & (real | (torch.rand(rows, 1) < 0.15))
    is_labelled[0, 1] = True
    ids = torch.randint(WORDS, (rows, length))
    return {"ids": ids, "mask": real.long(), "labels": ids.roll(1, 0).masked_fill(~is_labelled, -100)}
