"""Write and read one checkpoint: a distributed checkpoint of the DTensors, side files, a manifest and checksums."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoparallel.checkpoint import optimizer_state, version_1
from autoparallel.checkpoint.checksums import CHECKSUMS, damaged, require_file, verify_checksums, write_checksums
from autoparallel.checkpoint.folders import publish, start_draft
from autoparallel.checkpoint.side_files import (
    Item,
    Separated,
    SideFile,
    read_side_file,
    require_plain,
    separate,
    write_durably,
    write_side_file,
)
from autoparallel.checkpoint.stored import listed
from autoparallel.checkpoint.weights import require_shapes
from autoparallel.runtime.ranks.replicas import Replicated, require_alike
from autoparallel.runtime.state.entries import State
from autoparallel.runtime.state.values import tensors_within

MANIFEST = "autoparallel.pt"
_FORMAT, _VERSION = "autoparallel-checkpoint", 2
_OPTIMIZER, _EXTRA_STATE = "optimizer", "extra_state"  # the side files


def write_checkpoint(
    folder: Path, step: int, state: State, optimizer: Optimizer | None, extra: Any, keep: int | None
) -> Path:
    """Write `folder/step-N`, and return that path. Every rank calls this."""
    peers = state.job.peers
    with peers.together():
        state.require_values()
        model = state.model.state_dict()
        if peers.is_first:
            _require_whole(extra)
    plain = [Replicated(e.name, e.shard, e.sharding.codes) for e in state.saved_entries() if e.is_plain]
    require_alike(plain, state.job, "To keep a value for each rank, return it from get_extra_state.")
    sides = _separate_sides(model, state, optimizer)
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "layout": _layout(state),
        "optimizer": optimizer and {"class": type(optimizer).__name__},
        "side_files": {name: side.differing for name, side in sides.items()},
        "extra": extra,
        "random": peers.gather(torch.get_rng_state()),
    }

    def start() -> Path:
        draft = start_draft(folder, step)
        write_durably(manifest, draft / MANIFEST)
        return draft

    draft = peers.from_first(start)
    with peers.together():
        if not (draft / MANIFEST).exists():
            raise FileNotFoundError(f"{folder} must be one folder that all ranks share.")
        for name, side in sides.items():
            write_side_file(draft, name, side, state)
    # The model's extra state goes there too, since `dcp.load` asks for every key of a state dict.
    tensors = {key: tensor for side in sides.values() for key, tensor in side.tensors.items()}
    _distributed(dcp.save, {"model": model, **tensors}, draft, state)
    write_checksums(draft, peers)
    return peers.from_first(lambda: publish(draft, keep))


def _require_whole(extra: Any) -> None:
    require_plain(extra, "`extra`")
    if any(not p.is_replicate() for x in tensors_within(extra) if isinstance(x, DTensor) for p in x.placements):
        raise TypeError(
            "`extra` is the first rank's alone, but it holds a DTensor of which that rank has only a part. Pass its "
            "full_tensor(), or give another parallel module a checkpoint of its own."
        )


def _separate_sides(model: Mapping[str, Any], state: State, optimizer: Optimizer | None) -> dict[str, Separated]:
    peers, sides = state.job.peers, {}
    with peers.together():
        saved = state.saved()
        rest = {key: value for key, value in model.items() if key not in saved}
        named = optimizer_state.named_state(optimizer, state) if optimizer else {}
    peers.require_same({"the optimizer": type(optimizer).__name__, "the extra state": list(rest)}, "state to save")
    if rest:
        sides[_EXTRA_STATE] = separate(rest, [Item(f"{_EXTRA_STATE}.{k}", v) for k, v in rest.items()], state)
    if optimizer:
        sides[_OPTIMIZER] = separate(named, optimizer_state.items_of(named, state), state)
        with peers.together():
            require_plain(sides[_OPTIMIZER].file.value, "The optimizer's state")
    return sides


def _layout(state: State) -> dict[str, Any]:
    return {"mesh": tuple(state.job.mesh.shape), "placements": state.storage()}


def read_checkpoint(path: Path, state: State, optimizer: Optimizer | None) -> Any:
    """Load one checkpoint, and return its `extra`. Every rank calls this, and nothing changes until all is checked."""
    peers = state.job.peers
    manifest, metadata = _open_verified(path, state)
    is_old, has_same_layout = manifest["version"] == 1, manifest.get("layout") == _layout(state)
    with peers.together():
        sides = _read_sides(path, manifest, metadata, state, optimizer)
        saved, paths = state.saved(), version_1.model_paths(metadata)
        stored_rest = sides[_EXTRA_STATE].value.keys() if _EXTRA_STATE in sides else ()
        _require_same_model(path, metadata, {each[0] for each in paths.values()} | set(stored_rest), state)
    with peers.together():
        state.allocate(state.entries)
        model = state.model.state_dict()
        tensors = {key: x for side in sides.values() for key, x in side.allocate(state, has_same_layout).items()}
        old_paths = {key: each for key, each in paths.items() if is_old and each[0] not in saved}
        targets = {key: model[key] for key in saved}
        targets |= {k.removeprefix("model."): version_1.empty_leaf(metadata.state_dict_metadata[k]) for k in old_paths}
    _distributed(dcp.load, {"model": targets, **tensors}, path, state)
    with peers.together():
        if old_paths:
            leaves = {each: targets[key.removeprefix("model.")] for key, each in old_paths.items()}
            model.update(version_1.unflattened(leaves, model))
        if _EXTRA_STATE in sides:
            model.update(sides[_EXTRA_STATE].filled(tensors))
        state.model.load_state_dict(model)
        if optimizer:
            optimizer_state.load_named_state(optimizer, sides[_OPTIMIZER].filled(tensors), state)
    random = manifest["random"]
    if peers.index < len(random) or all(torch.equal(each, random[0]) for each in random):
        torch.set_rng_state(random[peers.index % len(random)])
    return manifest["extra"]


def _open_verified(path: Path, state: State) -> tuple[dict[str, Any], dcp.Metadata]:
    peers = state.job.peers
    with peers.together():
        manifest = _read_manifest(path / MANIFEST)
    has_checksums = peers.from_first(lambda: manifest["version"] > 1 or (path / CHECKSUMS).exists())
    if has_checksums:
        verify_checksums(path, peers)
    with peers.together():
        file = require_file(path / ".metadata")
        try:
            metadata = dcp.FileSystemReader(path).read_metadata()
            version_1.model_paths(metadata)
        except Exception as error:  # unpickling fails in many ways
            raise damaged(file, "it cannot be read") from error
        if not has_checksums:
            version_1.verify_archives(path / MANIFEST, metadata, peers)
    return manifest, metadata


def _read_manifest(path: Path) -> dict[str, Any]:
    require_file(path)
    try:
        manifest = torch.load(path, map_location="cpu", weights_only=True)
        version = manifest["version"] if manifest["format"] == _FORMAT else None
    except Exception as error:  # torch.load fails in many ways on what is not its own
        raise damaged(path, "it cannot be read") from error
    if version not in range(1, _VERSION + 1):
        raise ValueError(f"{path} has format version {version}, and this release reads up to version {_VERSION}.")
    return manifest


def _read_sides(
    path: Path, manifest: Mapping[str, Any], metadata: dcp.Metadata, state: State, optimizer: Optimizer | None
) -> dict[str, SideFile]:
    if optimizer and (manifest["optimizer"] or {}).get("class") != type(optimizer).__name__:
        raise ValueError(f"{path} holds no state of {type(optimizer).__name__}. Load it without the optimizer.")
    sides = {}
    if optimizer and manifest["version"] == 1:
        sides[_OPTIMIZER] = version_1.optimizer_file(manifest["optimizer"], metadata, path)
    for name, differing in manifest.get("side_files", {}).items():
        if name == _OPTIMIZER and not optimizer:
            continue
        if differing and manifest["layout"] != _layout(state):
            raise ValueError(
                f"Each rank has its own {differing} in {path}, so it loads only on a mesh of shape "
                f"{manifest['layout']['mesh']} with the same placements. Apply the plan that it was saved under"
                f"{', or load it without the optimizer' * (name == _OPTIMIZER)}. State that is kept in DTensors loads "
                "under any plan."
            )
        sides[name] = read_side_file(path, name, bool(differing), state, weights_only=name == _OPTIMIZER)
    if optimizer:
        optimizer_state.require_same_groups(optimizer, sides[_OPTIMIZER].value, path, state)
    return sides


def _require_same_model(path: Path, metadata: dcp.Metadata, stored_keys: Set[str], state: State) -> None:
    stored = metadata.state_dict_metadata.items()
    shapes = {k.removeprefix("model."): v.size for k, v in stored if k.startswith("model.") and hasattr(v, "size")}
    require_shapes(state.saved(), shapes, path)
    own_keys = {key for key, value in state.model.state_dict().items() if not (isinstance(value, dict) and not value)}
    if missing := own_keys - stored_keys:  # version 1 kept no trace of an empty dict
        raise ValueError(f"{path} is of another model: it lacks {listed(missing)}.")
    if unused := stored_keys - state.model.state_dict().keys():
        raise ValueError(f"{path} is of another model: it also has {listed(unused)}.")


def _distributed(function: Callable[..., Any], tensors: dict[str, Any], path: Path, state: State) -> None:
    try:
        function(tensors, checkpoint_id=path, process_group=state.job.peers.group or state.job.rank.groups[0])
    except CheckpointException as error:  # which is no Exception
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"Rank {rank} could not {function.__name__} {path}: {cause!r}") from error
