"""Find which tensors a call of an operator reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from compat.ops import has_tag


def tensors_of(value: Any) -> list[Tensor]:
    """Return the tensors in one argument or result of an operator."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return one argument or result of an operator with `function` applied to its tensors."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


@functools.cache
def written_arguments(op: Any) -> tuple[str, ...]:
    """Return the names of the arguments whose values `op` may change, also where its schema does not say so."""
    names = [argument.name for argument in op._schema.arguments]
    if op.namespace == "c10d":
        return tuple(names[:1]) if op.overloadpacket.__name__.endswith("_") else ()
    info = torch._C._SchemaInfo(op._schema)  # it knows of BatchNorm's running statistics
    return tuple(name for name in names if info.is_mutable(name))


def changes_shape(op: Any) -> bool:
    """Return whether `op` changes the shape or the memory of a tensor in place, as `t_` and `set_` do."""
    return has_tag(op, "inplace_view")


@functools.cache
def _returned_arguments(op: Any) -> tuple[str | None, ...]:
    schema = op._schema
    names = {frozenset(each.alias_info.before_set): each.name for each in schema.arguments if each.alias_info}
    aliases = [each.alias_info for each in schema.returns]
    return tuple(names[frozenset(each.before_set)] if each and each.is_write else None for each in aliases)


def results_of(op: Any, named: Mapping[str, Any], result: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Return `op`'s `result` with `convert` applied to new tensors, and the caller's own for those that it wrote."""
    returned = _returned_arguments(op)
    if len(returned) == 1:
        return named[returned[0]] if returned[0] else mapped(convert, result)
    pairs = zip(returned, result or (), strict=True)
    return tuple(named[name] if name else mapped(convert, each) for name, each in pairs) or None
