"""Keep an optimizer on the parameters that a model has now, and let it load the state of one process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoparallel.integrations.optimizers.packed import map_state
from autoparallel.runtime.offload.residence import spill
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
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            group["params"][at] = new = replacement(old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = _sharded(optimizer.state.pop(old), new)
    if optimizer not in _HOOKED:
        _HOOKED.add(optimizer)
        if any(cls.__module__.startswith("bitsandbytes") for cls in type(optimizer).__mro__):
            vars(optimizer)["load_state_dict"] = functools.partial(_load_sharded, weakref.ref(optimizer))
        else:
            optimizer.register_load_state_dict_pre_hook(_shard_loaded)


def _load_sharded(reference: Callable[[], Any], packed: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Load a state dict into an optimizer of bitsandbytes, which calls no hooks and copies all that it is given."""
    optimizer = reference()
    type(optimizer).load_state_dict(optimizer, _shard_loaded(optimizer, packed), *args, **kwargs)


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

    def placed(name: str, value: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return value
        sharding = Sharding.of(parameter)
        if isinstance(value, DTensor):
            if value.shape == parameter.shape and value.placements == parameter.placements:
                return sharding.wrap(value.to_local())
            value = value.full_tensor()
        if name == "step" or value.shape != parameter.shape:
            return value.clone()
        spill(shard := sharding.wrap(value[sharding.piece].to(parameter.device, copy=True)))
        return shard

    return map_state(placed, state)


def priced_as(name: str) -> str:
    """Return the `optimizer=` that prices an optimizer, given the Trainer's name for it or the name of its class."""
    name = name.lower()
    if "8bit" in name and not any(word in name for word in ("ademamix", "galore")):
        return "adamw8bit"
    return name if name in ("adafactor", "muon", "sgd") else "adam"


def priced_class(cls: Any, settings: Mapping[str, Any]) -> str:
    """Return the `optimizer=` that prices a class of optimizers with these settings."""
    name = priced_as(getattr(cls, "__name__", "") + "8bit" * (settings.get("optim_bits") == 8))
    if name == "adafactor" and settings.get("beta1") is not None:  # it then keeps a whole first moment
        return "adam"
    return "momentum" if name == "sgd" and settings.get("momentum") else name


def state_in_order(optimizer: Optimizer) -> dict[str, Any]:
    """Return the state dict, with its entries in the same order on every rank."""
    packed = optimizer.state_dict()
    return packed | {"state": dict(sorted(packed["state"].items()))}
