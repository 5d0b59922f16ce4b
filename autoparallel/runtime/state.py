"""The parameters and buffers of a parallel module, wherever its submodules keep them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autoparallel.ir.placements import spell
from autoparallel.runtime.blanks import blank_, is_blank
from autoparallel.runtime.shards import Sharding
from compat.dtensors import shards_of
from compat.modules import Place, place_of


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

    def holding(self, shard: torch.Tensor) -> torch.Tensor:
        """A new tensor like this one."""
        tensor = self.sharding.wrap(shard)
        return nn.Parameter(tensor, self.tensor.requires_grad) if self.is_parameter else tensor

    def check(self) -> None:
        tensor, sharding = self.tensor, self.sharding
        placed = sharding.holds(tensor) if isinstance(tensor, DTensor) else not self.is_parameter
        if tensor is None or not placed or tensor.dtype != self.dtype or tensor.shape != sharding.shape:
            raise RuntimeError(
                f"{self.name} must stay a {self.dtype} DTensor of shape {sharding.shape}, placed "
                f"{spell(sharding.codes)}. Copy values into it, and do not replace or cast it."
            )


class State:
    """`entries` has the parameters first. `unfilled` names those that came from `meta` and may lack values."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        found: dict[int, Entry] = {}
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        for name, tensor in named:
            assert isinstance(tensor, DTensor)
            entry = Entry([], [], isinstance(tensor, nn.Parameter), tensor.dtype, Sharding.of(tensor))
            entry = found.setdefault(id(tensor), entry)
            entry.names.append(name)
            entry.places.append(place_of(model, name))
        self.entries = list(found.values())
        self.parameter_count = sum(entry.is_parameter for entry in self.entries)
        self.unfilled = {entry.name for entry in self.entries if entry.tensor.is_meta}
        self._first_places = [entry.places[0] for entry in self.entries]

    def tensors(self) -> list[torch.Tensor]:
        return [table[key] for table, key in self._first_places]

    def saved_entries(self) -> list[Entry]:
        """Those that a state dict holds."""
        saved = self.model.state_dict().keys()
        return [entry for entry in self.entries if not saved.isdisjoint(entry.names)]

    def tie(self) -> None:
        """Torch unties what it converts or assigns name by name."""
        for entry in self.entries:
            for table, key in entry.places[1:]:
                table[key] = entry.tensor

    def allocate(self, entries: Iterable[Entry]) -> None:
        """Give memory, marked as blank, to those on `meta`. Each stays the same object, as optimizers need."""
        with torch.inference_mode(False):
            for entry in entries:
                if entry.tensor.is_meta:
                    shard = torch.empty(entry.sharding.local_shape, dtype=entry.dtype, device=self.device)
                    torch.utils.swap_tensors(entry.tensor, entry.holding(blank_(shard)))
                    self.unfilled.add(entry.name)
        self.tie()

    def blanks(self) -> set[str]:
        """What lacks values on this rank."""
        return {e.name for e in self.entries if e.name in self.unfilled and is_blank(e.shard, e.is_parameter)}
