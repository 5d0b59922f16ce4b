"""Read parsed JSON as the types that annotations declare."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Collection
from typing import Any

_LARGEST = 2**63
_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_NO_DEFAULT = (dataclasses.MISSING, dataclasses.MISSING)
_hints = functools.cache(typing.get_type_hints)


def read_as(kind: Any, value: Any, where: str) -> Any:
    """`value` with tuples and dataclasses restored and unknown keys dropped. Raises ValueError if it is no `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else read_as(arguments[0], value, where)
    if origin in (list, tuple):
        return origin(read_as(arguments[0], item, where) for item in read_as(list, value, where))
    if origin is dict:
        return {
            key: read_as(arguments[1], item, f"{where}[{key!r}]") for key, item in read_as(dict, value, where).items()
        }
    if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind):
        hints, fields = _hints(kind), read_as(dict, value, where)
        if missing := [name for name in hints if name not in fields and name not in _optional(kind)]:
            raise ValueError(f"{where} lacks {missing[0]!r}")
        return kind(**{name: read_as(hints[name], fields[name], f"{where}.{name}") for name in hints if name in fields})
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise ValueError(f"{where} must be {_WORDS[kind]}")
    if kind in (int, float) and not abs(value) < _LARGEST:
        raise ValueError(f"{where} holds a number out of range")
    return value


def _optional(kind: Any) -> Collection[str]:
    """A field that is added to a format needs a default, so that older files still open."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields if (field.default, field.default_factory) != _NO_DEFAULT]
