"""Between a parallel module's shards and the whole weights of the original model."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from autoparallel.runtime.module import current_state
from autoparallel.storage.weights import load_weights
from autoparallel.storage.wholes import gather_state_dict


def full_state_dict(module: nn.Module, *, every_rank: bool = False) -> dict[str, Any]:
    """A state dict on the CPU that the original model loads. Every rank calls this; only the first gets the dict."""
    state = current_state(module)
    return gather_state_dict(state, every_rank or state.job.peers.is_first)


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
    load_weights(current_state(module), path, rename, strict)
