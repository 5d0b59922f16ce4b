"""A Trainer's optimizer on shards, and its state as the file that transformers writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoparallel.ranks.job import Job
from autoparallel.ranks.shards import Sharding, whole_of
from compat.distributed.dtensors import shards_of

# Each element's update depends on that element alone, so a shard's is right.
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")


def require_elementwise(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, tuple(getattr(torch.optim, name) for name in _ELEMENTWISE)):
        raise ValueError(
            f"autoparallel's Trainer cannot honour the optimizer {type(optimizer).__name__}, which may not be right on "
            f"shards. Use one of torch's {', '.join(_ELEMENTWISE)}."
        )


def point_at(optimizer: Optimizer, original: nn.Module, module: nn.Module) -> None:
    """An optimizer that was built on the original's parameters gets the module's."""
    by_name = dict(module.named_parameters())
    ours = {id(parameter): by_name[name] for name, parameter in original.named_parameters()}
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            if id(old) in ours:
                group["params"][at] = new = ours[id(old)]
                if old in optimizer.state:
                    optimizer.state[new] = _sharded(optimizer.state.pop(old), new)


def _sharded(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    def shard(name: str, value: Any) -> Any:
        if (
            name == "step"
            or not (torch.is_tensor(value) and isinstance(parameter, DTensor))
            or value.shape != parameter.shape
        ):
            return value
        sharding = Sharding.of(parameter)
        return sharding.wrap(value[sharding.piece].to(parameter.device, copy=True))

    return {name: shard(name, value) for name, value in state.items()}


def whole_state(optimizer: Optimizer, job: Job) -> dict[str, Any]:
    """Every rank calls this, and the first one gets the tensors."""

    def whole(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        gathered = whole_of(shards_of([value])[0], Sharding.of(value), job.rank)
        return gathered.cpu() if job.peers.is_first else None

    packed = optimizer.state_dict()
    states = sorted(packed["state"].items())
    return packed | {"state": {at: {name: whole(value) for name, value in state.items()} for at, state in states}}


def load_whole_state(optimizer: Optimizer, packed: Mapping[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(parameters) != sum(len(group["params"]) for group in packed["param_groups"]):
        raise ValueError("The checkpoint's optimizer has other parameters than this one.")
    states = {at: _sharded(state, parameters[at]) for at, state in packed["state"].items()}
    optimizer.load_state_dict({**packed, "state": states})
