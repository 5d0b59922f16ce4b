"""Losses over a vocabulary, as people write them. Each takes the logits, the labels and the module."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from autoparallel.cost.cluster import PRESETS
from autoparallel.passes.chunked_loss import chunks, region

VOCABULARY = 29
# On it bytes count and calls do not, as at real sizes.
CLUSTER = replace(PRESETS["cpu"], collective_seconds=1e-12, node_hop_seconds=1e-12, launch_seconds=1e-12)


@contextlib.contextmanager
def small_heads():
    with mock.patch.object(region, "_LEAST_WIDTH", 0), mock.patch.object(chunks, "LEAST_NUMEL", (1, 1)):
        yield


def plain(logits, labels, module=None, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked(logits, labels, module):
    mask = (labels > 3).flatten()
    return (plain(logits, labels, reduction="none") * mask).sum() / mask.sum()


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def distilled(logits, labels, module):
    teacher = module.teacher(labels.clamp(min=0)).detach().softmax(-1)
    return F.kl_div((logits / 2).log_softmax(-1), teacher, reduction="batchmean")


def with_accuracy(logits, labels, module):
    return plain(logits, labels), (logits.argmax(-1) == labels).float().mean()


def clipped(logits, labels, module):
    class Clip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad.clamp(-0.002, 0.002))

    return plain(Clip.apply(logits), labels)


def hooked(logits, labels, module):
    logits.register_hook(lambda gradient: gradient + 0.01)
    return plain(logits, labels)


def two_terms(logits, labels, module):
    return plain(logits, labels), logits.logsumexp(-1).square().mean()


HOISTED = {
    "plain": plain,
    "smoothed": lambda logits, labels, module: plain(logits, labels, label_smoothing=0.1),
    "weighted": lambda logits, labels, module: plain(logits, labels, weight=module.weights),
    "shifted": lambda logits, labels, module: plain(logits[:, :-1], labels[:, 1:], reduction="sum") / 7,
    "capped": lambda logits, labels, module: plain((logits / 3).tanh() * 3, labels),
    "z-loss": lambda logits, labels, module: plain(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean(),
    "gathered": lambda logits, labels, module: -picked(logits, labels).mean(),
    "root": lambda logits, labels, module: plain(logits, labels).sqrt(),
    "masked": masked,
    "distilled": distilled,
    "with accuracy": with_accuracy,
}
# Their backward cannot run early, but can make the logits again.
REDONE = {
    "preference": lambda logits, labels, module: -F.logsigmoid(picked(logits, labels).sum(1).diff()).mean(),
    "for each token": lambda logits, labels, module: plain(logits, labels, reduction="none"),
    "two terms": two_terms,
    "clipped": clipped,
    "hooked": hooked,
}
WHOLE = {
    "returned": lambda logits, labels, module: (plain(logits, labels), logits),
    "over tokens": lambda logits, labels, module: logits.tanh().flatten(0, 1).log_softmax(0)[:, 0].sum(),
}


class Predictor(nn.Module):
    def __init__(self, loss, bias=False, tied=False, vocabulary=VOCABULARY):
        super().__init__()
        self.loss = (HOISTED | REDONE | WHOLE)[loss]
        self.embed, self.mix, self.head = nn.Embedding(vocabulary, 4), nn.Linear(4, 4), nn.Linear(4, vocabulary, bias)
        self.teacher = nn.Embedding(vocabulary, vocabulary).requires_grad_(False) if loss == "distilled" else None
        self.register_buffer("weights", torch.rand(vocabulary))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        return self.loss(self.head(self.mix(self.embed(ids)).tanh()), labels, self)


def predictor(loss, rows=7, length=9, **options):
    ids, labels = torch.randint(VOCABULARY, (2, rows, length))
    return Predictor(loss, **options), (ids, labels.masked_fill(labels % 5 == 0, -100))
