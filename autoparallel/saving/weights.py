"""Between a parallel module's shards and the whole weights of the original model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from autoparallel.runtime.module import current_state
from autoparallel.state.entries import Entry
from autoparallel.storage.conversions import converted
from autoparallel.storage.stored import listed, open_all


def full_state_dict(module: nn.Module, *, every_rank: bool = False) -> dict[str, Any]:
    """A state dict on the CPU that the original model loads. Every rank calls this; only the first gets the dict."""
    state = current_state(module)
    return state.gathered(every_rank or state.job.peers.is_first)


def match_shapes(entries: Sequence[Entry], shapes: Mapping[str, Sequence[int]], source: object) -> dict[str, str]:
    """For each entry that `source` holds, the name under which it does. Raises if the shape there is another."""
    found = {}
    for entry in entries:
        for name in reversed([name for name in entry.names if name in shapes]):
            found[entry.name] = name
            if tuple(shapes[name]) != entry.sharding.shape:
                raise ValueError(
                    f"{name} has shape {tuple(shapes[name])} in {source}, but {entry.sharding.shape} in the model."
                )
    return found


def load_safetensors(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    rename: Callable[[str], str | None] | None = None,
    strict: bool = True,
) -> None:
    """Each rank reads its own shards from a safetensors file, an index of several, a folder, or the hub.

    `rename` gives the model's name for a name in the files, or None to skip it. Without `strict`, what the files lack
    is left as it is.
    """
    state = current_state(module)
    entries = state.saved_entries()
    with ExitStack() as files:
        with state.job.peers.together():
            named = {rename(old) if rename else old: each for old, each in open_all(path, files).items()}
            stored = converted(state.model, {name: each for name, each in named.items() if name is not None})
            found = match_shapes(entries, {name: each.shape for name, each in stored.items()}, path)
            missing = [entry.name for entry in entries if entry.name not in found]
            unused = stored.keys() - {name for entry in state.entries for name in entry.names}
            if missing and (strict or not found):
                hint = f" It has {listed(unused)}, which the model has not; `rename` maps names." if unused else ""
                raise ValueError(f"{path} lacks {listed(missing)}.{hint}")
        if unused and state.job.peers.is_first:
            warnings.warn(f"{path} has {listed(unused)}, which the model has not.", stacklevel=2)
        with state.job.peers.together(), torch.no_grad():
            state.allocate(state.entries)
            for entry in entries:
                if entry.name in found and entry.shard.numel():
                    entry.shard.copy_(stored[found[entry.name]].read(entry.sharding.piece))
