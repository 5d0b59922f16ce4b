"""Find the objects that a value can get at, through attributes, containers, closures and the globals that it names."""

from __future__ import annotations

import gc
import logging
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compat.python.code import is_ours, is_trusted, is_users, names_in, package_of

_DEAD_ENDS = (torch.Tensor, types.ModuleType, types.FrameType, types.GeneratorType, types.CodeType, logging.Logger)


def find_reachable(start: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield the wanted objects among all that `start` refers to, without looking inside those."""
    waiting, seen = [start], {id(start): start}
    while waiting:
        if is_wanted(value := waiting.pop()):
            yield value
            continue
        for other in _referents(value):
            if id(other) not in seen and type(other) not in (int, float, str):
                seen[id(other)] = other
                waiting.append(other)


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *_named_globals(value)]
    if issubclass(kind, type):
        return [] if is_trusted(package_of(value)) else [*vars(value).values(), *value.__bases__]
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if kind in weakref.ProxyTypes:
        return [referent_of(value)]
    if issubclass(kind, _DEAD_ENDS) or (is_ours(package_of(kind)) and not issubclass(kind, torch.nn.Module)):
        return []
    return gc.get_referents(value)


def _named_globals(function: types.FunctionType) -> list[Any]:
    """Return the globals that a user's function loads. A library's globals do not hold the user's objects."""
    if not is_users(package_of(function)):
        return []
    names, scope = names_in(function.__code__), function.__globals__
    found = [scope[name] for name in names.loaded if name in scope]
    modules = [vars(each) for each in found if type(each) is types.ModuleType and is_users(package_of(each))]
    return found + [each[name] for each in modules for name in names.attributes if name in each]


def referent_of(proxy: Any) -> Any:
    """Return the object behind a `weakref.proxy`, or None if it is gone."""
    try:
        return proxy.__reduce_ex__.__self__
    except ReferenceError:
        return None
