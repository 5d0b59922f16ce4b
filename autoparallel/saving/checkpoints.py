"""Save and resume a training run: a distributed checkpoint of its shards, and a manifest of all the rest."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoparallel.ranks.shards import Sharding
from autoparallel.runtime.module import current_state
from autoparallel.saving.weights import match_shapes
from autoparallel.state.entries import State
from autoparallel.storage.folders import publish, start_draft, whole_checkpoints
from autoparallel.storage.stored import listed

_MANIFEST, _FORMAT, _VERSION = "autoparallel.pt", "autoparallel-checkpoint", 1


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
        state.require_values()
        sharded, rest = _split_optimizer(optimizer, state) if optimizer else ({}, None)
    peers.require_same({"the step": step}, "steps")
    manifest = {"format": _FORMAT, "version": _VERSION, "optimizer": rest, "extra": extra}
    manifest["random"] = peers.gather(torch.get_rng_state())

    def start() -> Path:
        content = _serialised(manifest)
        draft = start_draft(Path(folder), step)
        with (draft / _MANIFEST).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return draft

    draft = peers.from_first(start)
    with peers.together():
        if not (draft / _MANIFEST).exists():
            raise FileNotFoundError(f"{folder} must be one folder that all ranks share.")
    _distributed(dcp.save, {"model": state.model.state_dict(), "optimizer": {"state": sharded}}, draft, state)
    return peers.from_first(lambda: publish(draft, keep))


def load_checkpoint(
    folder: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None, *, step: int | None = None
) -> Resumed | None:
    """Resume from the last whole checkpoint in `folder`, or from `step`, on any mesh. None if there is none yet."""
    state = current_state(module)
    peers = state.job.peers
    found = peers.from_first(lambda: _choose(Path(folder), step))
    if found is None:
        return None
    step, path = found
    with peers.together():
        manifest = _read_manifest(path / _MANIFEST)
        _check_model(path, state)
        if optimizer:
            _check_groups(optimizer, manifest["optimizer"], path, state)
        state.allocate(state.entries)
        sharded = _empty_states(manifest["optimizer"]["sharded"], state) if optimizer else {}
    weights = state.model.state_dict()
    _distributed(dcp.load, {"model": weights, "optimizer": {"state": sharded}}, path, state)
    with peers.together():
        state.model.load_state_dict(weights)
        if optimizer:
            _load_optimizer(optimizer, sharded, manifest["optimizer"], state)
    random, rank = manifest["random"], peers.ranks.index(torch.distributed.get_rank())
    if rank < len(random) or all(torch.equal(each, random[0]) for each in random):
        torch.set_rng_state(random[rank % len(random)])
    return Resumed(step, manifest["extra"])


def _distributed(function: Callable[..., Any], tensors: dict[str, Any], path: Path, state: State) -> None:
    try:
        function(tensors, checkpoint_id=path, process_group=state.job.peers.group or state.job.rank.groups[0])
    except CheckpointException as error:  # which is no Exception
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"Rank {rank} could not {function.__name__} {path}: {cause!r}") from error


def _choose(folder: Path, step: int | None) -> tuple[int, Path] | None:
    if (folder / _MANIFEST).exists():
        raise ValueError(f"{folder} is one checkpoint. Give the folder that holds it, and `step`.")
    paths = whole_checkpoints(folder)
    if step is not None and step not in paths:
        raise FileNotFoundError(f"{folder} has no checkpoint of step {step}; it has {list(paths)}.")
    return max(paths.items(), default=None) if step is None else (step, paths[step])


def _serialised(manifest: dict[str, Any]) -> bytes:
    """Tried at once, since a checkpoint that does not load would be found out too late."""
    try:
        torch.save(manifest, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError("`extra` and the optimizer may hold only tensors and plain Python values.") from error
    return buffer.getvalue()


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True)
        version = manifest["version"] if manifest["format"] == _FORMAT else None
    except Exception as error:  # torch.load fails in many ways on what is not its own
        raise ValueError(f"{path} is missing or damaged. Give an earlier `step`.") from error
    if version != _VERSION:
        raise ValueError(f"{path} has format version {version}, and this AutoParallel reads version {_VERSION}.")
    return manifest


def _check_model(path: Path, state: State) -> None:
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    shapes = {
        k.removeprefix("model."): v.size for k, v in stored.items() if k.startswith("model.") and hasattr(v, "size")
    }
    entries = state.saved_entries()
    found = match_shapes(entries, shapes, path)
    if missing := [entry.name for entry in entries if entry.name not in found]:
        raise ValueError(f"{path} is of another model: it lacks {listed(missing)}.")
    if unused := {name for name in shapes.keys() - state.model.state_dict() if "_extra_state" not in name}:
        raise ValueError(f"{path} is of another model: it also has {listed(unused)}.")


def _group_names(optimizer: Optimizer, state: State) -> list[list[str]]:
    names = {id(entry.tensor): entry.name for entry in state.entries}
    if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer holds parameters that are not the module's. Build it from module.parameters().")
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def _split_optimizer(optimizer: Optimizer, state: State) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its DTensors, and the rest with their shapes. Unlike torch's `get_state_dict`, this never takes a step."""
    groups, packed = _group_names(optimizer, state), optimizer.state_dict()
    names = [name for group in groups for name in group]
    states = {names[at]: values for at, values in packed["state"].items()}
    sharded = {name: {k: v for k, v in values.items() if isinstance(v, DTensor)} for name, values in states.items()}
    return sharded, {
        "class": type(optimizer).__name__,
        "groups": [group | {"params": each} for group, each in zip(packed["param_groups"], groups, strict=True)],
        "plain": {name: {k: v for k, v in values.items() if k not in sharded[name]} for name, values in states.items()},
        "sharded": {name: {k: (tuple(v.shape), v.dtype) for k, v in each.items()} for name, each in sharded.items()},
    }


def _check_groups(optimizer: Optimizer, saved: Mapping[str, Any] | None, path: Path, state: State) -> None:
    if saved is None or saved["class"] != type(optimizer).__name__:
        raise ValueError(f"{path} holds no state of {type(optimizer).__name__}. Load it without the optimizer.")
    if list(map(set, _group_names(optimizer, state))) != [set(group["params"]) for group in saved["groups"]]:
        raise ValueError(f"The optimizer's parameter groups differ from those in {path}.")


def _empty_states(described: Mapping[str, Any], state: State) -> dict[str, Any]:
    """Placed as their parameter is; those of another shape are replicated."""
    shardings = {entry.name: entry.sharding for entry in state.entries}

    def empty(like: Sharding, shape: tuple[int, ...], dtype: torch.dtype) -> DTensor:
        sharding = like if shape == like.shape else Sharding(shape, ("R",) * like.mesh.ndim, like.mesh)
        return sharding.wrap(torch.empty(sharding.local_shape, dtype=dtype, device=state.job.rank.device))

    return {name: {k: empty(shardings[name], *v) for k, v in values.items()} for name, values in described.items()}


def _load_optimizer(optimizer: Optimizer, sharded: dict[str, Any], saved: dict[str, Any], state: State) -> None:
    groups = [g | {"params": names} for g, names in zip(saved["groups"], _group_names(optimizer, state), strict=True)]
    states = {name: values | sharded[name] for name, values in saved["plain"].items()}
    optimizer.load_state_dict({"state": states, "param_groups": groups})
