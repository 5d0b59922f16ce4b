"""An optimizer's state dict, keyed by the parameters' names in place of their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from autoparallel.checkpoint.side_files import Item
from autoparallel.integrations.optimizers.packed import repacked, unpacked
from autoparallel.runtime.state.entries import Entry, State
from compat.eager.moved import successor_of

_TABLES = ("qmap", "qmap1", "qmap2")


def _group_names(optimizer: Optimizer, state: State) -> list[list[str]]:
    names = {id(entry.tensor): entry.name for entry in state.entries}
    groups = [[id(successor_of(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
    if any(key not in names for group in groups for key in group):
        raise ValueError("The optimizer holds parameters that are not the module's. Build it from module.parameters().")
    return [[names[key] for key in group] for group in groups]


def named_state(optimizer: Optimizer, state: State) -> dict[str, Any]:
    """Return the optimizer's state dict by name. Unlike torch's `get_state_dict`, this never takes a step."""
    groups, packed = _group_names(optimizer, state), optimizer.state_dict()
    names = dict(enumerate(name for group in groups for name in group))
    return packed | {
        "state": {names.get(key, key): _each(unpacked, values) for key, values in packed["state"].items()},
        "param_groups": [group | {"params": each} for group, each in zip(packed["param_groups"], groups, strict=True)],
    }


def items_of(named: Mapping[str, Any], state: State) -> list[Item]:
    """Return the pieces of a `named_state`, under their keys in the distributed checkpoint."""
    entries = {entry.name: entry for entry in state.entries}
    items = [Item(f"optimizer.{key}", value) for key, value in named.items() if key != "state"]
    for name, values in sorted(named["state"].items(), key=lambda pair: str(pair[0])):
        if name in entries:
            items += _items(f"optimizer.state.{name}", values, entries[name])
        else:
            items.append(Item(f"optimizer.state.{name}", values))
    return items


def _items(prefix: str, values: Mapping[Any, Any], parameter: Entry) -> Iterator[Item]:
    for key, value in values.items():
        if type(value) is dict and value:
            yield from _items(f"{prefix}.{key}", value, parameter)
        else:  # the table of an 8-bit optimizer belongs to no shard, though it may have the shape of one
            yield Item(f"{prefix}.{key}", value, None if key in _TABLES else parameter)


def _each(function: Callable[[Any], Any], values: Any) -> Any:
    return {key: function(value) for key, value in values.items()} if type(values) is dict else values


def require_same_groups(optimizer: Optimizer, named: Mapping[str, Any], path: Path, state: State) -> None:
    if list(map(set, _group_names(optimizer, state))) != [set(group["params"]) for group in named["param_groups"]]:
        raise ValueError(f"The optimizer's parameter groups differ from those in {path}.")


def load_named_state(optimizer: Optimizer, named: Mapping[str, Any], state: State) -> None:
    groups = _group_names(optimizer, state)
    positions = {name: at for at, name in enumerate(name for group in groups for name in group)}
    states = {positions.get(name, name): _each(repacked, values) for name, values in named["state"].items()}
    saved = zip(named["param_groups"], groups, strict=True)
    param_groups = [group | {"params": [positions[name] for name in names]} for group, names in saved]
    optimizer.load_state_dict({**named, "state": states, "param_groups": param_groups})
