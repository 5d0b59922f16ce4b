"""Read what version 1 of the checkpoint format lacks or holds elsewhere: checksums, optimizer state and extra state."""

from __future__ import annotations

import io
import math
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import Metadata
from torch.distributed.tensor import DTensor

from autoparallel.checkpoint.checksums import damaged, require_file
from autoparallel.checkpoint.side_files import SideFile
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.state.values import tensors_within
from compat.distributed.dtensors import records_of


def verify_archives(manifest: Path, metadata: Metadata, peers: Peers) -> None:
    """Check this rank's share of the CRCs that `torch.save` wrote into the manifest and into each stored item."""
    records = [(manifest.name, 0, manifest.stat().st_size), *records_of(metadata)]
    for name, start, nbytes in records[peers.index :: len(peers.ranks)]:
        with require_file(manifest.with_name(name)).open("rb") as file:
            file.seek(start)
            if not _is_intact(file.read(nbytes)):
                raise damaged(manifest.with_name(name), f"the item at byte {start} fails its CRC")


def _is_intact(archive: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            return opened.testzip() is None
    except Exception:  # zipfile fails in many ways on what is no archive
        return False


def optimizer_file(saved: Mapping[str, Any], metadata: Metadata, path: Path) -> SideFile:
    """Convert the manifest's record of an optimizer. It holds the first rank's plain tensors and no other's."""
    states, table = {}, dict[str, Any]()
    for name, plain in saved["plain"].items():
        chunks = getattr(metadata.state_dict_metadata.get(f"model.{name}"), "chunks", ())
        shard_numels = {math.prod(chunk.sizes) for chunk in chunks if len(chunks) > 1 and not any(chunk.offsets)}
        if any(isinstance(x, DTensor) or (x.ndim and x.numel() in shard_numels) for x in tensors_within(plain)):
            raise ValueError(
                f"{path} holds only the first rank's part of the optimizer's state for {name}, since the release that "
                "wrote it did not save the others'. Load it without the optimizer."
            )
        states[name] = dict(plain)
        for key, (shape, dtype) in saved["sharded"][name].items():
            states[name][key] = blank = torch.empty(shape, dtype=dtype, device="meta")
            table[f"optimizer.state.{name}.{key}"] = blank, None, name
    return SideFile({"state": states, "param_groups": saved["groups"]}, table)


def model_paths(metadata: Metadata) -> dict[str, tuple[Any, ...]]:
    """Map each of the model's keys in the distributed checkpoint to its path in the nested state dict."""
    return {key: tuple(path[1:]) for key, path in metadata.planner_data.items() if path[0] == "model"}


def empty_leaf(stored: Any) -> Tensor | None:
    """Return what a distributed checkpoint can load the item with this metadata into."""
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu") if hasattr(stored, "size") else None


def unflattened(leaves: Mapping[tuple[Any, ...], Any], fresh: Any) -> Any:
    """Rebuild a nested value from its leaves by path.

    The checkpoint kept no devices, layouts or empty dicts, and made every key a string. Those come from `fresh`, the
    value that the model has now, wherever it has the same path.
    """
    if () in leaves:
        leaf = leaves[()]
        if not (isinstance(leaf, Tensor) and isinstance(fresh, Tensor)) or fresh.is_meta:
            return leaf
        leaf = leaf.to(fresh.device)
        return Sharding.of(fresh).shard(leaf) if isinstance(fresh, DTensor) and fresh.shape == leaf.shape else leaf
    children: dict[Any, dict[tuple[Any, ...], Any]] = defaultdict(dict)
    for path, leaf in leaves.items():
        children[path[0]][path[1:]] = leaf
    if children and all(isinstance(key, int) for key in children):
        known = dict(enumerate(fresh)) if isinstance(fresh, list) else {}
        return [unflattened(children[at], known.get(at)) for at in range(max(children) + 1)]
    known = dict(fresh) if isinstance(fresh, Mapping) else {}
    keys = {str(key): key for key in known}
    empty = {key: value for key, value in known.items() if isinstance(value, Mapping) and not value}
    return empty | {
        keys.get(key, key): unflattened(each, known.get(keys.get(key, key))) for key, each in children.items()
    }
