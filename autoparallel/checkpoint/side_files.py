"""State of any structure, such as an optimizer's, in files beside a distributed checkpoint that holds its DTensors.

State that all ranks hold alike is one file. State that differs between them is one file for each rank.
"""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from autoparallel.runtime.offload.residence import spill
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.state.entries import Entry, State
from autoparallel.runtime.state.values import fingerprint, is_dense, tensors_within, with_tensors
from compat.dtensor import OnStage


class Item(NamedTuple):
    """One named piece of the state, and the parameter that it belongs to, if any."""

    name: str
    value: Any
    parameter: Entry | None = None


@dataclass(frozen=True)
class SideFile:
    """A file's content: the state with a `meta` tensor in the place of each DTensor, and the table of those.

    The table maps a key of the distributed checkpoint to the `meta` tensor, its placements and its parameter's name.
    """

    value: Any
    table: dict[str, tuple[Tensor, tuple[str, ...] | None, str | None]]

    def allocate(self, state: State, has_same_layout: bool) -> dict[str, DTensor]:
        """Return empty DTensors to load into. Under another layout, those of their parameter's shape follow it."""
        job, shardings = state.job, {entry.name: entry.sharding for entry in state.entries}
        found = {}
        for key, (blank, codes, parameter) in self.table.items():
            sharding = job.whole(blank.shape)
            if has_same_layout and codes:
                sharding = Sharding(sharding.shape, codes, job.mesh)
            elif parameter and shardings[parameter].shape == sharding.shape:
                sharding = shardings[parameter]
            found[key] = sharding.wrap(torch.empty(sharding.local_shape, dtype=blank.dtype, device=state.device))
            if parameter:
                spill(found[key], job.settings)
        return found

    def filled(self, tensors: Mapping[str, DTensor]) -> Any:
        """Return the state, with the loaded DTensors in their places."""
        return with_tensors(self.value, {id(blank): tensors[key] for key, (blank, *_) in self.table.items()})


class Separated(NamedTuple):
    """State that is ready to be written. `differing` names an item that is not the same on all ranks, if any is."""

    file: SideFile
    tensors: dict[str, DTensor]
    differing: str | None


def separate(value: Any, items: Sequence[Item], state: State) -> Separated:
    """Take the DTensors out of `value`, which `items` make up. Every rank calls this."""
    job, peers = state.job, state.job.peers
    with peers.together():
        tensors: dict[str, DTensor] = {}
        table, blanks = {}, dict[int, Tensor]()
        for item in items:
            for at, tensor in enumerate(each for each in tensors_within(item.value) if isinstance(each, DTensor)):
                key = item.name if tensor is item.value else f"{item.name}.{at}"
                is_plain = all(type(each) in (Shard, Replicate, OnStage) for each in tensor.placements)
                codes = Sharding.of(tensor).codes if is_plain and tensor.device_mesh == job.mesh else None
                blank = blanks.setdefault(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                tensors[key], table[key] = tensor, (blank, codes, item.parameter.name if item.parameter else None)
        file, digests = SideFile(with_tensors(value, blanks), table), {item.name: _digest(item) for item in items}
    peers.require_same({key: f"{x.dtype}{list(x.shape)} {x.placements}" for key, x in tensors.items()}, "DTensors")
    first = peers.from_first(lambda: digests)
    differing = next((name for name in first | digests if first.get(name) != digests.get(name)), None)
    differing = next(filter(None, peers.gather(differing)), None)
    return Separated(file, {key: _reduced(tensor) for key, tensor in tensors.items()}, differing)


def _digest(item: Item) -> str:
    """Return a digest of an item's plain values, which shows whether it differs between the ranks.

    A tensor of a shard's shape belongs to that shard, even while all ranks hold the same numbers in it.
    """
    sharding = item.parameter and item.parameter.sharding
    shapes = {tuple(x.shape) for x in tensors_within(item.value) if not isinstance(x, DTensor) and x.numel() > 1}
    piece = sharding.piece if sharding and sharding.local_shape in shapes else None
    return fingerprint((item.value, piece), lambda each: "DTensor" if isinstance(each, DTensor) else None)


def _reduced(tensor: DTensor) -> DTensor:
    """Return the tensor without pending sums, of which a checkpoint would keep one rank's term."""
    if not any(each.is_partial() for each in tensor.placements):
        return tensor
    return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])


def require_plain(value: Any, what: str) -> None:
    """Raise unless `torch.load(weights_only=True)` can read the value. Otherwise only a resumed run would find out."""
    try:
        emptied = with_tensors(value, {id(each): torch.empty(0) for each in tensors_within(value) if is_dense(each)})
        torch.save(emptied, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(f"{what} may hold only tensors and plain Python values.") from error


def write_durably(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())


def _path(folder: Path, name: str, is_per_rank: bool, state: State) -> Path:
    return folder / (f"{name}-{state.job.peers.index}.pt" if is_per_rank else f"{name}.pt")


def write_side_file(folder: Path, name: str, separated: Separated, state: State) -> None:
    """Write this rank's file, if it has one."""
    if separated.differing or state.job.peers.is_first:
        write_durably(vars(separated.file), _path(folder, name, bool(separated.differing), state))


def read_side_file(folder: Path, name: str, is_per_rank: bool, state: State, weights_only: bool) -> SideFile:
    """Read this rank's file. Tensors that were on an accelerator go to this rank's device."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=state.device)

    return SideFile(**torch.load(_path(folder, name, is_per_rank, state), place, weights_only=weights_only))
