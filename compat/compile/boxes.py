"""Pass objects and nested values through a compiled graph, which can hold only string keys and tensors."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

KNOWN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(owner: Any) -> str:
    """Store a weak reference to `owner` in `KNOWN`, and return its key, which a graph can hold in its place.

    Processes share compiled graphs, so the key is unique across processes.
    """
    key = uuid.uuid4().hex
    KNOWN[key] = owner
    return key


class Hollow:
    """A nested value without its tensors."""

    def __init__(self, value: Any) -> None:
        leaves, self._spec = pytree.tree_flatten(value)
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        supply = iter(tensors)
        return pytree.tree_unflatten([next(supply) if leaf is Tensor else leaf for leaf in self._leaves], self._spec)


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value.wait() if hasattr(value, "trigger_wait") else value]  # type: ignore[attr-defined]
    return [tensor for item in value for tensor in tensors_of(item)] if isinstance(value, list | tuple) else []


def packed_away(contents: Any, device: torch.device) -> Tensor:
    """Return a one-byte tensor that is an opaque handle to `contents`, an object whose structure depends on data.

    The object lives as long as the tensor's storage.
    """
    ticket = torch.empty(1, dtype=torch.uint8, device=device)
    ticket.untyped_storage().contents = contents  # type: ignore[attr-defined]
    return ticket


def unpacked(ticket: Tensor, *default: Any) -> Any:
    return getattr(ticket.untyped_storage(), "contents", *default)
