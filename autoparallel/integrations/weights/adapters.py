"""Merge peft's adapters into sharded weights. Its own code runs, on the whole weights of one layer at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoparallel.integrations.quantized.layers import packed_layers
from autoparallel.runtime.state.entries import State
from compat.eager.modules import place_of


@contextlib.contextmanager
def merging(state: State) -> Iterator[None]:
    """Make peft's layers merge and unmerge on whole weights in this block. Every rank enters it."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    state.refresh()
    state.require_values()
    with contextlib.ExitStack() as stack:
        for layer in state.model.modules():
            for name in ("merge", "unmerge") if isinstance(layer, BaseTunerLayer) else ():
                vars(layer)[name] = functools.partial(_on_whole, state, layer, getattr(layer, name))
                stack.callback(vars(layer).pop, name)
        yield
    state.reread()


def _on_whole(state: State, layer: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if packed_layers(layer):
        raise RuntimeError(
            "An adapter cannot be merged into quantised weights while they are sharded. Save it with save_pretrained, "
            "and merge it into a model that is whole."
        )
    entries = {id(entry.tensor): entry for entry in state.entries}
    own = [(place_of(layer, name), entries[id(x)], x) for name, x in layer.named_parameters() if id(x) in entries]
    with torch.no_grad():
        for (table, key), entry, sharded in own:
            table[key] = nn.Parameter(state.whole(entry), sharded.requires_grad)
        try:
            return method(*args, **kwargs)
        finally:
            for (table, key), entry, sharded in own:
                whole, table[key] = table[key], sharded
                entry.shard.copy_(whole[entry.sharding.piece])
