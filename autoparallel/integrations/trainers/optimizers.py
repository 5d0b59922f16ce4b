"""Keep an optimizer on the parameters that a model has now, and let it load the state of one process."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoparallel.runtime.ranks.shards import Sharding

_HOOKED: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def innermost(optimizer: Any) -> Optimizer:
    """Return the optimizer inside the wrappers of accelerate or Lightning."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def point_at(optimizer: Optimizer, replacement: Callable[[Tensor], Tensor]) -> None:
    """Replace each of an optimizer's parameters. Its state is sharded as they are, and so is any that it loads."""
    optimizer = innermost(optimizer)
    if type(optimizer).__module__.startswith("bitsandbytes"):  # it hands its kernels pointers, and a DTensor has none
        raise ValueError(
            f"The optimizer {type(optimizer).__name__} of bitsandbytes needs whole parameters. Use one of torch's or "
            "transformers'."
        )
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            group["params"][at] = new = replacement(old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = _sharded(optimizer.state.pop(old), new)
    if optimizer not in _HOOKED:
        _HOOKED.add(optimizer)
        optimizer.register_load_state_dict_pre_hook(_shard_loaded)


def _shard_loaded(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """Shard the state dict that an optimizer is loading. Of memory-mapped tensors, only this rank's shards are read."""
    own, stored = (
        [x for group in each for x in group["params"]] for each in (optimizer.param_groups, packed["param_groups"])
    )
    parameters = dict(zip(stored, own, strict=False))  # torch goes on to compare the groups
    return packed | {
        "state": {at: _sharded(x, parameters[at]) if at in parameters else x for at, x in packed["state"].items()}
    }


def _sharded(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Shard the state's tensors that have the parameter's shape like the parameter. Any other stays whole."""

    def shard(name: str, value: Any) -> Any:
        if not (torch.is_tensor(value) and isinstance(parameter, DTensor)):
            return value
        sharding = Sharding.of(parameter)
        if isinstance(value, DTensor):
            if value.shape == parameter.shape and value.placements == parameter.placements:
                return sharding.wrap(value.to_local())
            value = value.full_tensor()
        if name == "step" or value.shape != parameter.shape:
            return value.clone()
        return sharding.wrap(value[sharding.piece].to(parameter.device, copy=True))

    return {name: shard(name, value) for name, value in state.items()}


def state_in_order(optimizer: Optimizer) -> dict[str, Any]:
    """Return the state dict, with its entries in the same order on every rank."""
    packed = optimizer.state_dict()
    return packed | {"state": dict(sorted(packed["state"].items()))}
