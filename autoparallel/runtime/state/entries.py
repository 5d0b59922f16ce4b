"""The parameters and buffers of a parallel module, wherever its submodules keep them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autoparallel.integrations.optimizers.steps import watch_optimizers
from autoparallel.ir.sharding.placements import Codes, spell
from autoparallel.runtime.offload.residence import spill
from autoparallel.runtime.ranks.blanks import blank_, is_blank
from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.ranks.peers import stable_hash
from autoparallel.runtime.ranks.shards import Sharding, from_first_rank, whole_of
from autoparallel.runtime.state.values import is_dense
from compat.distributed.dtensors import shards_of
from compat.eager.autograd import AttributesAndHooks
from compat.eager.modules import Place, place_of


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Return a key that a tensor shares with its `detach()`, and with no tensor that may hold other values."""
    shard = shards_of([tensor])[0]
    if not is_dense(shard):
        return id(tensor)
    layout = getattr(tensor, "placements", None)
    return shard.untyped_storage(), shard.storage_offset(), shard.stride(), tensor.shape, tensor.dtype, layout


@dataclass(frozen=True, eq=False)
class Entry:
    """One parameter or buffer. A tied one has several names, and a place under each."""

    names: list[str]
    places: list[Place]
    is_parameter: bool
    dtype: torch.dtype
    sharding: Sharding

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> torch.Tensor:
        table, key = self.places[0]
        return table[key]

    @property
    def shard(self) -> torch.Tensor:
        return shards_of([self.tensor])[0].detach()

    @property
    def is_plain(self) -> bool:
        """Whether the tensor is no DTensor, such as one that the user has assigned. Every rank then holds all of it."""
        return not isinstance(self.tensor, DTensor)

    def holding(self, shard: torch.Tensor) -> torch.Tensor:
        """Return a new parameter or buffer like this one, with `shard` as its local data."""
        tensor = shard if self.is_plain else self.sharding.wrap(shard)
        return nn.Parameter(tensor, self.tensor.requires_grad) if self.is_parameter else tensor

    def become(self, shard: torch.Tensor) -> None:
        """Replace the tensor's local data with `shard`. It stays the same object, as optimizers need."""
        extras = AttributesAndHooks(self.tensor)
        torch.utils.swap_tensors(self.tensor, self.holding(shard))
        extras.put_on(self.tensor)


class State:
    """The parameters and buffers of one sharded model.

    `entries` has the parameters first. `unfilled` names the entries that came from `meta` and may lack values.
    """

    def __init__(self, model: nn.Module, job: Team) -> None:
        self.model, self.device, self.job = model, job.rank.device, job
        self.entries: list[Entry] = []
        self._admitted: dict[int, torch.Tensor] = {}
        watch_optimizers()
        self.reread()
        self.unfilled = {entry.name for entry in self.entries if entry.tensor.is_meta}

    def reread(self) -> None:
        """Rebuild `entries`, to follow what the user has added, removed, tied or replaced."""
        model, known = self.model, {name: entry for entry in self.entries for name in entry.names}
        found: dict[int, Entry] = {}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, tensor in [*parameters.items(), *model.named_buffers(remove_duplicate=False)]:
            if id(tensor) not in found:
                found[id(tensor)] = self._entry(name, tensor, name in parameters, known.get(name))
            found[id(tensor)].names.append(name)
            found[id(tensor)].places.append(place_of(model, name))
        self.entries = list(found.values())

    def _entry(self, name: str, tensor: torch.Tensor, is_parameter: bool, old: Entry | None) -> Entry:
        dtype = old.dtype if old and not self.job.settings.per_rank else tensor.dtype  # regions are planned anew
        sharding = self.job.whole(tensor.shape)
        if isinstance(tensor, DTensor) and is_parameter:
            is_kept = old and old.sharding.shape == tensor.shape and old.sharding.holds(tensor)
            sharding = old.sharding if old and is_kept else replace(Sharding.of(tensor), mesh=sharding.mesh)
        is_misplaced = "P" in sharding.codes or (isinstance(tensor, DTensor) and not sharding.holds(tensor))
        if tensor.dtype != dtype or is_misplaced:
            how = "sharded or replicated" if is_parameter else "replicated"
            raise RuntimeError(
                f"{name} must stay a {dtype} tensor, {how} on the module's mesh. To compute in another dtype, use "
                "mp_policy."
            )
        return Entry([], [], is_parameter, dtype, sharding)

    def sharding_of(self, tensor: torch.Tensor) -> Sharding:
        """Return how a parameter is stored, whether or not the model still holds it."""
        return Sharding.of(tensor) if isinstance(tensor, DTensor) else self.job.whole(tensor.shape)

    def newcomers(self) -> list[Entry]:
        """Return the plain parameters that may still differ between the ranks, as a new layer's random weights do."""
        plain = [entry for entry in self.entries if entry.is_plain and entry.is_parameter]
        return [entry for entry in plain if id(entry.tensor) not in self._admitted and not entry.tensor.is_meta]

    def refresh(self) -> None:
        """Reread the model, check that the ranks agree on it, and give new parameters the first rank's values.

        Every rank calls this.
        """
        peers = self.job.peers
        with peers.propagate_errors():
            self.reread()
        newcomers = self.newcomers()
        facts = {
            " = ".join(e.names): f"{e.dtype}{list(e.sharding.shape)} {spell(e.sharding.codes)}" for e in self.entries
        }
        facts |= {
            "the list of new parameters": str([e.name for e in newcomers]),
            "their order": str(stable_hash(facts)),
        }
        if not peers.are_alike(facts):
            peers.require_same(facts, "models")
        for entry in newcomers:
            entry.tensor.data.copy_(from_first_rank(entry.tensor, self.job.rank))
        self._admitted = {id(entry.tensor): entry.tensor for entry in self.entries if entry.is_plain}

    def require_memory(self) -> None:
        for entry in self.entries:
            if entry.is_parameter and entry.tensor.is_meta:
                raise RuntimeError(
                    f"{entry.name} is on the meta device. Call to_empty, then init_weights or load a checkpoint."
                )

    def storage(self) -> dict[str, Codes]:
        return {entry.name: entry.sharding.codes for entry in self.entries if entry.is_parameter}

    def saved(self) -> dict[str, Entry]:
        """Return the entry behind each key of the state dict that has one. A hook may have renamed the key."""
        by_name = {name: entry for entry in self.entries for name in entry.names}
        by_memory = {memory_of(entry.tensor): entry for entry in self.entries}
        tensors = {key: value for key, value in self.model.state_dict().items() if isinstance(value, torch.Tensor)}
        return {key: e for key, value in tensors.items() if (e := by_name.get(key) or by_memory.get(memory_of(value)))}

    def saved_entries(self) -> list[Entry]:
        """Return the entries that a state dict holds."""
        saved = set(self.saved().values())
        return [entry for entry in self.entries if entry in saved]

    def of_part(self, part: nn.Module) -> State:
        """Return the state of a submodule."""
        other = State(part, self.job)
        unfilled = {id(entry.tensor) for entry in self.entries if entry.name in self.unfilled}
        other.unfilled |= {entry.name for entry in other.entries if id(entry.tensor) in unfilled}
        other._admitted = self._admitted
        return other

    def require_values(self) -> None:
        blanks = self.blanks()
        for entry in self.saved_entries():
            if entry.name in blanks:
                raise RuntimeError(f"{entry.name} has no values yet. Call init_weights or load a checkpoint first.")

    def whole(self, entry: Entry) -> torch.Tensor:
        """Return an entry's whole tensor on every rank. Every rank calls this."""
        return whole_of(entry.shard, entry.sharding, self.job.rank)

    def tie(self) -> None:
        """Tie the tied tensors again, since torch unties what it converts or assigns name by name."""
        for entry in self.entries:
            for table, key in entry.places[1:]:
                table[key] = entry.tensor

    def to_empty(self, device: Any, recurse: bool) -> None:
        """Give memory to the shards that are on `meta`. The others keep their values."""
        if device is not None and torch.device(device).type != self.device.type:
            raise ValueError(f"The mesh is on {self.device.type}, so the module cannot be put on {device}.")
        self.reread()
        self.allocate(e for e in self.entries if recurse or any("." not in name for name in e.names))

    def allocate(self, entries: Iterable[Entry]) -> None:
        """Allocate memory, marked as blank, for the entries that are on `meta`."""
        with torch.inference_mode(False):
            for entry in entries:
                if entry.tensor.is_meta:
                    shard = torch.empty(entry.sharding.local_shape, dtype=entry.dtype, device=self.device)
                    entry.become(blank_(shard))
                    self.unfilled.add(entry.name)
                    if entry.is_parameter and not entry.tensor.requires_grad:
                        spill(entry.tensor, self.job.settings)
        self.tie()

    def blanks(self) -> set[str]:
        """Return the names of the entries that lack values on this rank."""
        return {e.name for e in self.entries if e.name in self.unfilled and is_blank(e.shard, e.is_parameter)}
