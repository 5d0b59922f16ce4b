"""Replace a model's parameters with their shards, and put whole ones back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from autoparallel.ir.sharding.placements import Codes
from autoparallel.runtime.offload.residence import spill
from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.ranks.shards import Sharding, from_first_rank
from autoparallel.runtime.state.entries import State
from compat.eager.leaf_hooks import divert_hooks
from compat.eager.modules import place_of
from compat.eager.moved import hand_over, successor_of, take_back


def shard_in_place(model: nn.Module, storage: Mapping[str, Codes], team: Team) -> list[Tensor]:
    """Shard the first rank's values into the model, one tensor at a time, and return its former parameters.

    Those now forward to the new ones, so an optimizer or a list that was made earlier still reaches what trains.
    """
    listed = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    on_meta = team.peers.from_first(lambda: {name for name, tensor in listed if tensor.is_meta})
    replaced: dict[int, Tensor] = {}
    former = []
    for name, tensor in listed:
        if id(tensor) not in replaced:
            is_meta = name in on_meta
            new = torch.empty_like(tensor.detach(), device="meta") if is_meta else from_first_rank(tensor, team.rank)
            if name in storage:
                sharding = Sharding(tuple(tensor.shape), storage[name], team.mesh)
                new = nn.Parameter(sharding.shard(new), tensor.requires_grad)
                if not new.requires_grad:
                    spill(new, team.settings)
                hand_over(tensor, new)
                former.append(tensor)
            elif not (is_meta or tensor.is_meta):
                tensor.data, new = new, tensor
            replaced[id(tensor)] = new
        table, key = place_of(model, name)
        table[key] = replaced[id(tensor)]
    return former


def make_whole(state: State, former: Sequence[Tensor], device: torch.device) -> dict[int, Tensor]:
    """Undo `shard_in_place` with the current values, and return each whole parameter by the id of the sharded one."""
    earlier, replaced = {id(successor_of(each)): each for each in former}, {}
    for entry in state.entries:
        tensor = entry.tensor
        divert_hooks(tensor, None)
        if entry.is_plain:
            tensor.data = tensor.data.to(device)
            continue
        whole = take_back(earlier.get(id(tensor)), tensor, state.whole(entry).to(device, copy=True))
        whole.grad = None if tensor.grad is None else tensor.grad.full_tensor().to(device)  # type: ignore[attr-defined]
        replaced[id(tensor)] = whole
        for table, key in entry.places:
            table[key] = whole
    return replaced
