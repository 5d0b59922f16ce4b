"""torchao's 8-bit optimizer state, which is a tensor subclass around its codes, their scales and a table.

For a sharded parameter, the codes and the scales inside it are DTensors.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_MODULE, _CLASS = "torchao.optim.subclass_8bit", "OptimState8bit"
_CONTEXT = "torchao_8bit"  # the key, in an unpacked state, of all that is not a tensor


def is_packed(value: Any) -> bool:
    return type(value).__name__ == _CLASS and type(value).__module__ == _MODULE


def parts_of(packed: Any) -> dict[str, Tensor]:
    return {name: getattr(packed, name) for name in packed.__tensor_flatten__()[0]}


def with_parts(packed: Any, parts: Mapping[str, Tensor]) -> Any:
    """Return a packed tensor in which the named parts are replaced."""
    return _built(type(packed), {**parts_of(packed), **parts}, packed.__tensor_flatten__()[1])


def _built(cls: Any, parts: Mapping[str, Any], context: Any) -> Any:
    packed = cls.__tensor_unflatten__(parts, context, None, None)
    if any(isinstance(part, DTensor) for part in parts.values()):
        packed.__create_write_items__ = refuse_distributed_checkpoint
    return packed


def refuse_distributed_checkpoint(name: str, packed: Any) -> NoReturn:
    """Stop `torch.distributed.checkpoint`, which would take the tensor for a replica and keep one rank's part.

    Files that `torch.save` wrote name this function, so it must keep its name and its module.
    """
    raise ValueError(f"{name} is sharded 8-bit state of torchao. Save it with autoparallel.save_checkpoint.")


torch.serialization.add_safe_globals([refuse_distributed_checkpoint])


def unpacked(value: Any) -> Any:
    """Return a packed tensor as a dict of tensors and plain values, and anything else as it is."""
    return {_CONTEXT: value.__tensor_flatten__()[1], **parts_of(value)} if is_packed(value) else value


def repacked(value: Any) -> Any:
    """Undo `unpacked`."""
    if not (isinstance(value, dict) and _CONTEXT in value):
        return value
    return _built(getattr(importlib.import_module(_MODULE), _CLASS), value, value[_CONTEXT])


def tensors_of_state(state: Any) -> Iterator[Tensor]:
    """Yield the tensors in one parameter's state, with the parts of a packed one in its place."""
    state = unpacked(state)
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, dict):
        for value in state.values():
            yield from tensors_of_state(value)


def map_state(function: Callable[[str, Tensor], Tensor], state: Mapping[str, Any]) -> dict[str, Any]:
    """Return one parameter's state with `function` of each tensor's name and value, in nested dicts and parts too."""

    def mapped(name: str, value: Any) -> Any:
        if is_packed(value):
            return with_parts(value, map_state(function, parts_of(value)))
        if type(value) is dict:
            return map_state(function, value)
        return function(name, value) if isinstance(value, Tensor) else value

    return {name: mapped(name, value) for name, value in state.items()}
