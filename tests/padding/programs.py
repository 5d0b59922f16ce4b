"""Random sequence models, made of steps that padding leaves alone and of steps that it changes."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, VOCABULARY, POSITIONS = 6, 9, 40
PAD = {"ids": 0, "mask": 0, "labels": -100}
LOWEST = torch.finfo(torch.float64).min


def causal(h):
    positions = torch.arange(h.shape[1])
    return positions[None] <= positions[:, None]


def scores(m, h):
    return m.mix(h) @ h.mT / WIDTH


def fused(h, **options):
    return F.scaled_dot_product_attention(h[:, None], h[:, None].sin(), h[:, None].cos(), **options)[:, 0]


def masked_mean(h, mask, least=0.0):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).double().clamp(min=least)


def shifted_in_place(h):
    shifted = torch.zeros_like(h)
    shifted[:, 1:] = h[:, :-1]
    shifted[:, 0] = 0.5
    return shifted


class CountsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.shape[1])


class CentresInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient - gradient.mean(0, keepdim=True))


class AddsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient + 0.01)


# Each takes the model, the hidden states and the mask, and returns new hidden states.
HARMLESS = {
    "linear": lambda m, h, k: m.mix(h),
    "gelu": lambda m, h, k: F.gelu(h) + h.tanh(),
    "layer norm": lambda m, h, k: m.norm(h),
    "rms norm": lambda m, h, k: h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "flattened": lambda m, h, k: m.mix(h.flatten(0, 1)).view(h.shape),
    "time first": lambda m, h, k: m.mix(h.transpose(0, 1)).transpose(0, 1),
    "positions": lambda m, h, k: h + m.positions(torch.arange(h.shape[1])),
    "sliced table": lambda m, h, k: h + m.positions.weight[: h.shape[1]],
    "counted positions": lambda m, h, k: h + m.positions(k.cumsum(1) * k),
    "masked": lambda m, h, k: h * k[..., None],
    "previous token": lambda m, h, k: h + F.pad(h, (0, 0, 1, 0))[:, :-1],
    "shifted in place": lambda m, h, k: h + shifted_in_place(h),
    "first token": lambda m, h, k: h + h[:, :1] * h[:, 0, None],
    "clamped masked mean": lambda m, h, k: h + masked_mean(h, k, 1.0)[:, None],
    "causal attention": lambda m, h, k: fused(h, is_causal=True),
    "masked attention": lambda m, h, k: fused(h, attn_mask=k.bool()[:, None, None]),
    "triangle": lambda m, h, k: scores(m, h).tril() @ h,
}
OTHERS = {
    "causal softmax": lambda m, h, k: scores(m, h).masked_fill(~causal(h), -torch.inf).softmax(-1) @ h,
    "lowest": lambda m, h, k: (scores(m, h) + (1 - k[:, None].double()) * LOWEST).softmax(-1) @ h,
    "causal lowest": lambda m, h, k: (
        (scores(m, h) + (~(causal(h) & k.bool()[:, None])).double() * LOWEST).softmax(-1) @ h
    ),
    "both sides": lambda m, h, k: scores(m, h).masked_fill(k[:, None] * k[..., None] == 0, -1e9).softmax(-1) @ h,
    "added bias": lambda m, h, k: fused(h, attn_mask=torch.where(k.bool(), 0, LOWEST * h.new_ones(()))[:, None, None]),
    "small penalty": lambda m, h, k: (scores(m, h) - 5 * (1 - k[:, None])).softmax(-1) @ h,
    "open attention": lambda m, h, k: fused(h),
    "masked mean": lambda m, h, k: h + masked_mean(h, k)[:, None],
    "mean": lambda m, h, k: h - h.mean(1, keepdim=True),
    "sum": lambda m, h, k: h + h.sum(1, keepdim=True).tanh(),
    "maximum": lambda m, h, k: h + h.amax(1, keepdim=True),
    "masked maximum": lambda m, h, k: h + h.masked_fill(k[..., None] == 0, -1e9).max(1, keepdim=True).values,
    "softmax pooling": lambda m, h, k: h + (h.softmax(1) * h).sum(1, keepdim=True),
    "batch mean": lambda m, h, k: h - h.mean(0),
    "next row": lambda m, h, k: h + h.roll(1, 0),
    "first row": lambda m, h, k: h + h[0],
    "row numbers": lambda m, h, k: h + torch.arange(h.shape[0])[:, None, None],
    "last position": lambda m, h, k: h + h[:, h.shape[1] - 1, None],
    "last by its mask": lambda m, h, k: h + h[torch.arange(h.shape[0]), k.sum(1) - 1][:, None],
    "last by gather": lambda m, h, k: h + h.gather(1, (k.sum(1) - 1)[:, None, None].expand(-1, 1, WIDTH)),
    "last by argmax": lambda m, h, k: (
        h + h[torch.arange(h.shape[0]), (torch.arange(k.shape[1]) * k).argmax(1)][:, None]
    ),
    "middle": lambda m, h, k: h + h[:, h.shape[1] // 2, None],
    "next token": lambda m, h, k: h + F.pad(h, (0, 0, 0, 1))[:, 1:],
    "next masked token": lambda m, h, k: h + F.pad(h * k[..., None], (0, 0, 0, 1))[:, 1:],
    "joined behind": lambda m, h, k: h + torch.cat([h, h[:, :1]], 1)[:, 1:],
    "rolled": lambda m, h, k: h + h.roll(1, 1),
    "running sum": lambda m, h, k: h.cumsum(1).tanh(),
    "convolution": lambda m, h, k: m.convolution(h.mT).mT,
    "fourier": lambda m, h, k: torch.fft.fft(h, dim=1).real.tanh(),
    "upper triangle": lambda m, h, k: scores(m, h).triu() @ h,
    "end of the table": lambda m, h, k: h + m.positions.weight[-h.shape[1] :],
    "over the length": lambda m, h, k: h / h.shape[1] ** 0.5,
    "over the rows": lambda m, h, k: h * (1 / h.shape[0]),
    "a ramp": lambda m, h, k: h + torch.linspace(0, 1, h.shape[1])[:, None],
    "counted ones": lambda m, h, k: h / torch.ones_like(k).sum(1)[:, None, None],
    "countdown": lambda m, h, k: h + torch.arange(h.shape[1]).flip(0)[:, None] / 9,
    "odd lengths": lambda m, h, k: h * 2 if h.shape[1] % 2 else h,
    "short rows": lambda m, h, k: h.sin() if h.shape[1] < 7 else h,
    "one row": lambda m, h, k: h.cos() if h.shape[0] == 1 else h,
    "a loop": lambda m, h, k: h * 0.9 ** len(range(h.shape[1])),
    "unit length": lambda m, h, k: F.normalize(h, dim=-1),
    "root": lambda m, h, k: (h.square() * (k[..., None] + (k.sum(1) > 0)[:, None, None])).add(0).sqrt(),
    "logarithm": lambda m, h, k: h * k.sum(1).double().log1p().log()[:, None, None],
    "counts in backward": lambda m, h, k: CountsInBackward.apply(h),
    "centres in backward": lambda m, h, k: CentresInBackward.apply(h),
    "adds in backward": lambda m, h, k: AddsInBackward.apply(h),
}
STEPS = HARMLESS | OTHERS
LOSSES = {
    "tokens": lambda y, k, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten()),
    "next tokens": lambda y, k, labels: F.cross_entropy(
        y[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum"
    ),
    "weighted": lambda y, k, labels: (y.square().sum(-1) * k).sum() / k.sum(),
    "outside": lambda y, k, labels: None,
    "every position": lambda y, k, labels: y.square().mean(),
    "by row": lambda y, k, labels: ((y.sin().sum(-1) * k).sum(1) / k.sum(1)).sum(),
    "other ignore index": lambda y, k, labels: F.cross_entropy(y.mT, labels.clamp(min=1), ignore_index=0),
}


class Sequences(nn.Module):
    def __init__(self, steps, loss="tokens"):
        super().__init__()
        self.steps, self.loss = steps, loss
        self.embed, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.mix, self.norm, self.head = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.double()

    def forward(self, ids, mask, labels):
        h = self.embed(ids)
        for step in self.steps:
            h = STEPS[step](self, h, mask)
        y = self.head(h)
        return y, LOSSES[self.loss](y, mask, labels)


def random_model(seed):
    choices = random.Random(seed)
    steps = [choices.choice(list(OTHERS if choices.random() < 0.3 else HARMLESS)) for _ in range(choices.randint(1, 4))]
    return Sequences(steps, choices.choices(list(LOSSES), [4, 2, 2, 2, 1, 1, 1])[0])


def random_batch(rows, length, generator, is_left=False):
    """As a collator pads it, on either side. The first row is whole."""
    lengths = torch.randint(1, length + 1, (rows,), generator=generator).index_fill(0, torch.arange(rows)[:1], length)
    mask = torch.arange(length) < lengths[:, None]
    mask = mask.flip(1) if is_left else mask
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator) * mask
    return {"ids": ids, "mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
