"""Gather the DTensors in a value, such as a state dict, into whole tensors on the CPU."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from autoparallel.ranks.job import Team
from autoparallel.ranks.shards import Sharding, whole_of
from autoparallel.state.entries import State, memory_of
from autoparallel.state.values import tensors_within, with_tensors
from compat.distributed.dtensors import shards_of


def is_laid_out_plainly(tensor: DTensor, job: Team) -> bool:
    """Return whether a DTensor is sharded or replicated on each axis of the job's mesh."""
    return tensor.device_mesh == job.mesh and all(type(each) in (Shard, Replicate) for each in tensor.placements)


@torch.no_grad()
def gather_tensors(tensors: Sequence[Tensor], job: Team, keeps: bool) -> dict[int, Tensor]:
    """Return a whole CPU copy of each tensor by its id, or nothing unless this rank `keeps` them.

    Every rank calls this, with the same DTensors. Tensors that are the same memory stay so, as tied weights must.
    """
    distinct = {memory_of(tensor): tensor for tensor in tensors}
    sharded = [(tuple(x.shape), x.dtype, x.placements) for x in distinct.values() if isinstance(x, DTensor)]
    if not job.peers.are_alike(sharded):
        raise ValueError("The ranks hold different DTensors to save. Every rank must pass its own part of each.")
    wholes: dict[Hashable, Tensor] = {}
    for memory, tensor in distinct.items():
        if isinstance(tensor, DTensor) and is_laid_out_plainly(tensor, job):
            tensor = whole_of(shards_of([tensor])[0], Sharding.of(tensor), job.rank)
        elif isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
        if keeps:
            wholes[memory] = tensor.detach().to("cpu", copy=True)
    return {id(tensor): wholes[memory_of(tensor)] for tensor in tensors} if keeps else {}


def gather_state_dict(state: State, keeps: bool) -> dict[str, Any]:
    """Return the whole state dict, or an empty one unless this rank `keeps` it. Every rank calls this."""
    with state.job.peers.together():
        state.require_values()
        sharded = state.model.state_dict()
        tensors = tensors_within(sharded)
    wholes = gather_tensors(tensors, state.job, keeps)
    return with_tensors(sharded, wholes) if keeps else {}
