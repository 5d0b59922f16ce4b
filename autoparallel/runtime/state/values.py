"""Search, compare and rebuild Python values of any structure that may hold tensors."""

from __future__ import annotations

import copy
import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.integrations.optimizers.packed import is_packed, parts_of, with_parts
from compat.distributed.dtensors import shards_of
from compat.python.guards import checksum


def pickled(value: Any, reference_to: Callable[[Any], Any]) -> bytes:
    """Pickle a value. Each object for which `reference_to` does not return None is written as that reference."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> Any:
            return reference_to(each)

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def unpickled(content: bytes, resolve: Callable[[Any], Any]) -> Any:
    """Undo `pickled`. `resolve` returns the object for a reference."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return resolve(reference)

    return Unpickler(io.BytesIO(content)).load()


def tensors_within(value: Any) -> list[Tensor]:
    """Return the distinct tensors that saving the value would write, in that order.

    An optimizer's packed state counts as the tensors inside it.
    """
    parts = (part for each in _outermost(value) for part in (parts_of(each).values() if is_packed(each) else [each]))
    return list({id(part): part for part in parts}.values())


def _outermost(value: Any) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    pickled(value, lambda each: id(found.setdefault(id(each), each)) if isinstance(each, Tensor) else None)
    return list(found.values())


def with_tensors(value: Any, replacements: Mapping[int, Any]) -> Any:
    """Copy a value, replacing tensors by their ids. The other tensors are shared with the copy."""

    def kept(tensor: Tensor) -> Tensor:
        if not is_packed(tensor):
            return tensor
        return with_parts(tensor, {name: replacements.get(id(x), x) for name, x in parts_of(tensor).items()})

    return copy.deepcopy(value, {id(tensor): kept(tensor) for tensor in _outermost(value)} | dict(replacements))


def is_dense(value: Any) -> bool:
    """Return whether a value is an ordinary tensor, whose elements are all that there is to it."""
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def fingerprint(value: Any, name_of: Callable[[Any], str | None] = lambda _: None) -> str:
    """Return a digest that equal values share, whatever their process, device or hash seed.

    An object to which `name_of` gives a name counts by that name, and is not looked into.
    """

    def describe(each: Any) -> str | None:
        if (name := name_of(each)) is not None:
            return f"<{name}>"
        if isinstance(each, DTensor):
            return f"{each.shape}{each.placements}{fingerprint(shards_of([each])[0])}"
        if is_dense(each):
            return f"{each.dtype}{each.shape}{each.is_meta or checksum(each)}"
        if isinstance(each, set | frozenset):
            return str(sorted(fingerprint(item, name_of) for item in each))
        return repr(each) if type(each) is str else None  # pickle would tell equal strings apart by their identity

    return hashlib.sha256(pickled(value, describe)).hexdigest()
