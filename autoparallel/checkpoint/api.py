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
    """Save a training checkpoint as `folder/step-N`, completely or not at all. Every rank calls this.

    It holds the weights, the model's extra state, the optimizer's state, each rank's CPU generator and `extra`.

    Args:
        folder: The folder of the run's checkpoints, which all ranks must share.
        step: The number of the step, from 0. It must be later than every step in `folder`.
        module: What `parallelize`, `auto_parallel` or `apply_placement` returned.
        optimizer: An optimizer of the module's parameters, whose state is saved too.
        extra: The first rank's own state, such as a scheduler's: whole tensors and plain Python values.
        keep: How many of the latest checkpoints to keep once this one is complete. By default none is deleted.

    Returns:
        The path of the new checkpoint.

    Raises:
        ValueError: If `step` or `keep` is invalid, the ranks differ in `step`, or `folder` has this or a later step.
        TypeError: If `extra` holds a sharded DTensor, or it or the optimizer's state holds other objects than tensors
            and plain Python values.
        OSError: If the ranks do not share `folder`, or a file cannot be written.

    Example:
        >>> autoparallel.save_checkpoint("runs/a", step, module, optimizer, extra=scheduler.state_dict(), keep=2)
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
    """Resume from a checkpoint that `save_checkpoint` wrote, under any plan and on any mesh. Every rank calls this.

    Every file is checked against its checksums before anything is changed. State that differs between the ranks and is
    no DTensor loads only on the same mesh shape with the same placements.

    Args:
        folder: The folder of the run's checkpoints.
        module: The parallel module to load into. It may still be on `meta`.
        optimizer: The optimizer to load into, of the same class and with the same parameter groups as the saved one.
        step: The step to load. The default is the last complete checkpoint.

    Returns:
        A named tuple of the checkpoint's `step` and `extra`, or None if `folder` has no checkpoint yet.

    Raises:
        ValueError: On every rank, naming the file, if one is damaged. Also if the checkpoint is of another model or
            optimizer.
        FileNotFoundError: If `step` is given, and `folder` has no checkpoint of it.

    Example:
        >>> resumed = autoparallel.load_checkpoint("runs/a", module, optimizer)
        >>> first_step = resumed.step + 1 if resumed else 1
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
    """Gather a state dict on the CPU that the original model can load. Every rank calls this.

    Args:
        module: What `parallelize`, `auto_parallel` or `apply_placement` returned.
        every_rank: Whether every rank gets the state dict, and not only the first.

    Returns:
        The state dict with whole tensors, or an empty dict on the ranks that do not get it.

    Raises:
        RuntimeError: If the model was built on `meta`, and a tensor has no values yet.

    Example:
        >>> state_dict = autoparallel.full_state_dict(module)
        >>> if state_dict:
        ...     torch.save(state_dict, "model.pt")
    """
    state = current_state(module)
    return gather_state_dict(state, every_rank or state.job.peers.is_first)


def load_safetensors(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    rename: Callable[[str], str | None] | None = None,
    strict: bool = True,
) -> None:
    """Load safetensors weights into a parallel module. Every rank calls this, and reads only its own shards.

    A transformers model gets that library's own conversions, such as stacking experts. Nothing is changed until all
    names, shapes and dtypes are checked. A tensor in the files that the model lacks causes a warning.

    Args:
        module: The parallel module to load into. It may still be on `meta`.
        path: A safetensors file, an index of several, a folder with either, or a model's name on the Hugging Face hub.
        rename: Returns the model's name for a name in the files, or None to skip that tensor.
        strict: Whether to raise if the files lack one of the model's tensors. Otherwise that one is left as it is.

    Raises:
        ValueError: If a tensor is missing or has another shape, the weights are quantised, tied tensors have different
            values, or two tensors would get one name.
        FileNotFoundError: If `path` leads to no weights.
        ImportError: If the `safetensors` package is not installed.

    Example:
        >>> autoparallel.load_safetensors(module, "weights/", rename=lambda name: name.removeprefix("backbone."))
    """
    load_weights(current_state(module), path, rename, strict)
