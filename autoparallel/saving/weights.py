"""Between a parallel module's shards and the whole weights of the original model."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoparallel.runtime.module import current_state
from autoparallel.state.entries import Entry


def full_state_dict(module: nn.Module, *, every_rank: bool = False) -> dict[str, Any]:
    """A state dict on the CPU that the original model loads. Every rank calls this; only the first gets the dict."""
    state = current_state(module)
    return state.gathered(every_rank or state.job.peers.is_first)


def match_shapes(entries: Sequence[Entry], shapes: Mapping[str, Sequence[int]], source: Path) -> dict[str, str]:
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


def listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def load_safetensors(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    rename: Callable[[str], str | None] | None = None,
    strict: bool = True,
) -> None:
    """Each rank reads its own shards from a safetensors file, an index of several, or a folder that has either.

    `rename` gives the model's name for a name in the files, or None to skip it. Without `strict`, what the files lack
    is left as it is.
    """
    state = current_state(module)
    entries = state.saved_entries()
    with ExitStack() as files:
        with state.job.peers.together():
            stored = _open_all(Path(path), files)
            sources = {new: old for old in stored if (new := rename(old) if rename else old) is not None}
            shapes = {name: stored[old].get_slice(old).get_shape() for name, old in sources.items()}
            found = match_shapes(entries, shapes, Path(path))
            missing = [entry.name for entry in entries if entry.name not in found]
            unused = sources.keys() - {name for entry in state.entries for name in entry.names}
            if missing and (strict or not found):
                hint = f" It has {listed(unused)}, which the model has not; `rename` maps names." if unused else ""
                raise ValueError(f"{path} lacks {listed(missing)}.{hint}")
        if unused and state.job.peers.is_first:
            warnings.warn(f"{path} has {listed(unused)}, which the model has not.", stacklevel=2)
        with state.job.peers.together(), torch.no_grad():
            state.allocate(state.entries)
            for entry in entries:
                if entry.name in found and entry.shard.numel():
                    name, piece = sources[found[entry.name]], entry.sharding.piece
                    entry.shard.copy_(stored[name].get_slice(name)[piece] if piece else stored[name].get_tensor(name))


def _open_all(path: Path, stack: ExitStack) -> dict[str, Any]:
    """The open file of each tensor."""
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ImportError("load_safetensors needs the safetensors package: pip install safetensors") from None
    stored: dict[str, Any] = {}
    for each in _files(path):
        try:
            file = stack.enter_context(safe_open(each, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{each} is not a whole safetensors file: {error}") from None
        stored |= dict.fromkeys(file.keys(), file)
    return stored


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            names = listed([each.name for each in found]) or "neither"
            raise FileNotFoundError(f"{path} must hold one safetensors file or one index, but has {names}.")
        (path,) = found
    if path.suffix != ".json":
        return [path]
    try:
        return [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a safetensors index: it needs a weight_map from names to files.") from None
