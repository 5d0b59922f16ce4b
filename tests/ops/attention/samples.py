"""Masks as models write them, and stock models that are called with one."""

import torch

from autoparallel import ForwardInputs
from tests import models

HIDDEN = -torch.inf


def positions(pad):
    length = pad.shape[1]
    return torch.arange(length, device=pad.device)[:, None], torch.arange(length, device=pad.device)


def keys(x):
    return x[:, None, None, :]


def queries(x):
    return x[:, None, :, None]


def triangle(pad, dtype=torch.bool):
    return torch.ones(pad.shape[1], pad.shape[1], dtype=dtype, device=pad.device).tril()


def distance(pad):
    return torch.sub(*positions(pad))


# Each takes a boolean and an integer tensor of (rows, length).
STRUCTURED = {
    "padded keys": lambda pad, ids: keys(pad),
    "padded keys, expanded": lambda pad, ids: keys(pad.long()).expand(-1, 2, pad.shape[1], -1).bool(),
    "causal and padded": lambda pad, ids: triangle(pad) & keys(pad),
    "padded queries too": lambda pad, ids: (pad[:, :, None] & pad[:, None, :] & triangle(pad)).unsqueeze(1),
    "window": lambda pad, ids: triangle(pad).triu(-20),
    "window by distance": lambda pad, ids: (distance(pad) >= 0) & (distance(pad) < 37) & keys(pad),
    "window both ways": lambda pad, ids: (distance(pad).abs() <= 25) & keys(pad),
    "all but a window": lambda pad, ids: distance(pad).abs() > 40,
    "documents": lambda pad, ids: (queries(ids) == keys(ids)) & triangle(pad),
    "other documents": lambda pad, ids: queries(ids) != keys(ids),
    "a prefix": lambda pad, ids: triangle(pad) | keys(~pad),
    "the diagonal restored": lambda pad, ids: (triangle(pad) & keys(pad)) | (distance(pad) == 0),
    "lengths": lambda pad, ids: positions(pad)[1] < torch.minimum(queries(ids) * 30, queries(pad.cumsum(1))),
    "by head": lambda pad, ids: triangle(pad) & torch.stack([pad, ~pad], 1)[:, :, None],
    "not above": lambda pad, ids: ~(triangle(pad, torch.float32) == 0) & ~keys(pad == 0),
    "additive": lambda pad, ids: torch.where(triangle(pad) & keys(pad), 0.0, HIDDEN),
    "additive, summed": lambda pad, ids: (
        torch.full((pad.shape[1],) * 2, HIDDEN, device=pad.device).triu(1)
        + keys(torch.zeros(pad.shape, device=pad.device).masked_fill(~pad, HIDDEN))
    ),
}
DENSE = {
    "a finite penalty": lambda pad, ids: torch.where(triangle(pad) & keys(pad), 0.0, torch.finfo(torch.float32).min),
    "a slope": lambda pad, ids: torch.where(keys(pad), distance(pad) * 0.1, HIDDEN),
    "every third": lambda pad, ids: (distance(pad) % 3 == 0) & keys(pad),
    "fractions": lambda pad, ids: queries(ids / 2) >= keys(ids / 3),
    "a sum of both": lambda pad, ids: queries(ids) + keys(ids) < 4,
    "a cast that wraps": lambda pad, ids: (distance(pad) * 64).to(torch.uint8).bool() & keys(pad),
    "an integer triangle": lambda pad, ids: torch.logical_and(distance(pad).clamp(min=0), keys(pad)),
}


def paddings(length, seed=0):
    """Rows that are padded on the right, on the left, not at all, wholly, and here and there."""
    generator, at = torch.Generator().manual_seed(seed), torch.arange(length)
    right, left = torch.randint(1, length, (2,), generator=generator)
    return torch.stack([at < right, at >= left, at >= 0, at < 0, torch.rand(length, generator=generator) > 0.3])


def documents(rows, length, per_row, seed=0):
    """The number of each token's document."""
    starts = torch.rand(rows, length, generator=torch.Generator().manual_seed(seed)) < per_row / length
    return starts.cumsum(1)


def position_ids(ids):
    at = torch.arange(ids.shape[1]).expand_as(ids)
    return at - torch.searchsorted(ids.contiguous(), ids.contiguous())


def decoder(kind, length=100, **changes):
    """Under "window" and "packed window" it is a Mistral."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = sizes | {"num_hidden_layers": 2, "vocab_size": 67, "use_cache": False} | changes
    config |= {"sliding_window": length // 3} if "window" in kind else {}
    model, inputs = models.causal_lm("mistral" if "window" in kind else "llama", 4, length, **config)
    if "packed" in kind:
        extra = {"position_ids": position_ids(documents(4, length, 2))}
    else:
        extra = {"attention_mask": paddings(length)[:4].long()}
    return model, ForwardInputs((), {**inputs.kwargs, **extra})
