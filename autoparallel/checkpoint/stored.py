"""Tensors in safetensors files, of which only the pieces that are asked for are read."""

from __future__ import annotations

import functools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Piece = tuple[slice, ...]
_ADAPTER = "adapter_model.safetensors"
_HUB_NAME = re.compile(r"([\w][\w.-]*/)?\w[\w.-]*(?<!\.safetensors)(?<!\.json)")


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, whose pieces are read on demand. `torch.stack` and `torch.cat` of these give another."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Piece], Tensor]

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Stored:
        if func not in (torch.stack, torch.cat):
            return NotImplemented
        parts, dim = args[0], args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
        shape = tuple(func([torch.empty(part.shape, device="meta") for part in parts], dim).shape)
        read = functools.partial(_stacked if func is torch.stack else _joined, parts, dim % len(shape))
        return Stored(shape, narrowest(parts), read)


def narrowest(parts: Iterable[Stored]) -> torch.dtype:
    """Return the dtype of the part that is most likely to be quantised."""
    return min((part.dtype for part in parts), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))


def by_name(pairs: Iterable[tuple[str, Stored]]) -> dict[str, Stored]:
    """Return the pairs as a dict, and raise where that would drop a tensor."""
    found: dict[str, Stored] = {}
    for name, each in pairs:
        if found.setdefault(name, each) is not each:
            raise ValueError(f"Two tensors in the files would both be loaded as {name}. Remove or skip one of them.")
    return found


def _stacked(parts: Sequence[Stored], dim: int, piece: Piece) -> Tensor:
    return torch.stack([part.read(piece[:dim] + piece[dim + 1 :]) for part in parts[piece[dim]]], dim)


def _joined(parts: Sequence[Stored], dim: int, piece: Piece) -> Tensor:
    found, offset = [], 0
    for part in parts:
        own = slice(max(piece[dim].start - offset, 0), min(piece[dim].stop - offset, part.shape[dim]))
        if own.start < own.stop:
            found.append(part.read((*piece[:dim], own, *piece[dim + 1 :])))
        offset += part.shape[dim]
    return torch.cat(found, dim)


def listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def open_all(source: str | os.PathLike[str], stack: ExitStack) -> dict[str, Stored]:
    """Return the tensors, by name, of a file, an index, a folder with either, or a model on the Hugging Face hub."""
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ImportError("load_safetensors needs the safetensors package: pip install safetensors") from None
    is_remote = isinstance(source, str) and not os.path.exists(source) and _HUB_NAME.fullmatch(source)
    stored = []
    for each in _files(_download(str(source)) if is_remote else Path(source)):
        try:
            with safe_open(each, framework="numpy"):  # it checks the header against the file
                file = stack.enter_context(each.open("rb"))
        except SafetensorError as error:
            raise ValueError(f"{each} is not a whole safetensors file: {error}") from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in sorted(header.keys() - {"__metadata__"}):
            shape, dtype, (start, _) = (
                tuple(header[name]["shape"]),
                _dtype(header[name]["dtype"]),
                header[name]["data_offsets"],
            )
            stored.append(
                (name, Stored(shape, dtype, functools.partial(_read, file, file.tell() + start, shape, dtype)))
            )
    return by_name(stored)


@functools.cache
def _dtype(name: str) -> torch.dtype:
    """Return torch's dtype for a name in a header, by loading a file with one empty tensor."""
    from safetensors.torch import load

    header = json.dumps({"x": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    try:
        return load(len(header).to_bytes(8, "little") + header)["x"].dtype
    except KeyError:
        raise ValueError(f"The files hold tensors in {name}, and quantised weights cannot be loaded.") from None


def _read(file: Any, start: int, shape: tuple[int, ...], dtype: torch.dtype, piece: Piece) -> Tensor:
    """Read the rows of a piece. A memory map would keep all that a rank has read resident until the file is closed."""
    rows, row_nbytes = range(shape[0])[piece[0]] if piece else range(1), math.prod(shape[1:]) * dtype.itemsize
    found = torch.empty((len(rows), *shape[1:]) if shape else (), dtype=dtype, device="cpu")
    file.seek(start + rows.start * row_nbytes)
    if found.numel() and file.readinto(found.view(-1).view(torch.uint8).numpy()) != found.nbytes:
        raise ValueError(f"{file.name} has become shorter while it was read.")
    return found[(slice(None), *piece[1:])] if piece else found


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError(f"{name} is no file. For a model on the hub: pip install huggingface_hub") from None
    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", "model.safetensors.index.json"]))
    except Exception as error:  # the hub's client has errors of many kinds
        raise FileNotFoundError(f"{name} is no file or folder, and the hub does not give it: {error}") from error


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        indices = sorted(path.glob("*.safetensors.index.json"))
        # from_pretrained prefers a single file to the index of the same name, and adds an adapter to either.
        rivals = [path / name for each in indices for name in (each.name.removesuffix(".index.json"), _ADAPTER)]
        found = [*indices, *filter(Path.exists, rivals)] or sorted(path.glob("*.safetensors"))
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
