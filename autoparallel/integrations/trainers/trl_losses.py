"""Show the graph of a TRL model's backbone which hidden states the loss reads, so that it can skip the padding.

TRL takes its losses from the last hidden states, in code that is not captured, and uses only those at labelled
positions. Here the backbone zeroes the others, which changes none of TRL's numbers and lets the usual proof pass.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

_IGNORED = -100
# The forwards that TRL gives a model, each with the keyword that turns it on, if it has one.
_FORWARDS = {"_fused_forward": "fused_lm_head", "_chunked_ce_forward": None}


@contextlib.contextmanager
def reading_labelled_positions(model: Any) -> Iterator[None]:
    """Make a model that TRL has patched pass the labelled positions to its backbone. Any other stays as it is."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    code = getattr(getattr(base, "_original_forward", base.forward), "__code__", None)
    backbone = getattr(base, "base_model", base)
    if code is None or code.co_name not in _FORWARDS or "forward" in vars(backbone):
        yield
        return
    hook = functools.partial(_pass_positions, _FORWARDS[code.co_name])
    with model.register_forward_pre_hook(hook, with_kwargs=True):
        backbone.forward = types.MethodType(_forward, backbone)
        try:
            yield
        finally:
            del backbone.forward


def _pass_positions(switch: str | None, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    labels, shifted = kwargs.get("labels"), kwargs.get("shift_labels")
    if (switch and not kwargs.get(switch)) or (labels is None and shifted is None):
        return None
    shifted = F.pad(labels[:, 1:], (0, 1), value=_IGNORED) if shifted is None else shifted  # type: ignore[index]
    return args, kwargs | {"unread_positions": shifted == _IGNORED}


def _forward(self: nn.Module, *args: Any, unread_positions: Tensor | None = None, **kwargs: Any) -> Any:
    outputs = type(self).forward(self, *args, **kwargs)
    # With virtual tokens, the positions are not the labels'.
    if unread_positions is not None and outputs.last_hidden_state.shape[:2] == unread_positions.shape:
        outputs.last_hidden_state = outputs.last_hidden_state.masked_fill(unread_positions[..., None], 0)
    return outputs
