"""The public functions that save and load checkpoints and weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from autoparallel.checkpoint.checkpoints import MANIFEST, read_checkpoint, write_checkpoint
from autoparallel.checkpoint.folders import whole_checkpoints
from autoparallel.checkpoint.weights import load_weights
from autoparallel.checkpoint.wholes import gather_state_dict
from autoparallel.runtime.module import current_state


class Resumed(NamedTuple):
    step: int
    extra: Any


def save_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    module: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    keep: int | None = None,
) -> Path:
    """Write `folder/step-N`, whole or not at all, and then delete all but the last `keep`. Every rank calls this.

    `extra` is the first rank's own state, such as a scheduler's: tensors and plain Python values.
    """
    state = current_state(module)
    peers = state.job.peers
    with peers.together():
        if type(step) is not int or step < 0 or not (keep is None or (type(keep) is int and keep > 0)):
            raise ValueError(f"step must be a whole number from 0, and keep from 1, not {step!r} and {keep!r}.")
    peers.require_same({"the step": step}, "steps")
    return write_checkpoint(Path(folder), step, state, optimizer, extra, keep)


def load_checkpoint(
    folder: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None, *, step: int | None = None
) -> Resumed | None:
    """Resume from the last whole checkpoint in `folder`, or from `step`, on any mesh. None if there is none yet.

    Every rank calls this. If a file is damaged, every rank raises a ValueError that names it, and nothing is changed.
    """
    state = current_state(module)
    found = state.job.peers.from_first(lambda: _choose(Path(folder), step))
    return found and Resumed(found[0], read_checkpoint(found[1], state, optimizer))


def _choose(folder: Path, step: int | None) -> tuple[int, Path] | None:
    if (folder / MANIFEST).exists():
        raise ValueError(f"{folder} is one checkpoint. Give the folder that holds it, and `step`.")
    paths = whole_checkpoints(folder)
    if step is not None and step not in paths:
        raise FileNotFoundError(f"{folder} has no checkpoint of step {step}; it has {list(paths)}.")
    return max(paths.items(), default=None) if step is None else (step, paths[step])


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
