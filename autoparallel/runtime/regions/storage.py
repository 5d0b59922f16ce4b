"""Replace a model's parameters with their shards."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from autoparallel.ranks.job import Team
from autoparallel.ranks.shards import Sharding, from_first_rank
from autoparallel.sharding.placements import Codes
from autoparallel.state.copying import shard_hooks
from compat.eager.modules import place_of
from compat.eager.moved import hand_over


def shard_in_place(model: nn.Module, storage: Mapping[str, Codes], team: Team) -> list[Tensor]:
    """Give the model the first rank's values, one tensor at a time. Returns the parameters that it had.

    Those now stand for the new ones, so an optimizer or a list that was made earlier still reaches what trains.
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
                hand_over(tensor, new)
                shard_hooks(new, sharding, team.rank)
                former.append(tensor)
            elif not (is_meta or tensor.is_meta):
                tensor.data, new = new, tensor
            replaced[id(tensor)] = new
        table, key = place_of(model, name)
        table[key] = replaced[id(tensor)]
    return former
