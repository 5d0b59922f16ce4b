"""Point the functions in a copy of a model at that copy. `copy.deepcopy` leaves their closures at the original."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterable, Mapping
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import torch

from compat.python.references import referent_of

FUNCTIONS = (FunctionType, MethodType, BuiltinMethodType, functools.partial)
_REFERENCES = (*FUNCTIONS, weakref.ref, *weakref.ProxyTypes)


class Rebinder:
    """A callable that returns a value with each object replaced by its copy in `memo`. All else stays shared."""

    def __init__(self, memo: Mapping[int, Any]) -> None:
        self._memo = memo
        self._done: dict[int, tuple[Any, Any]] = {}  # the old value is kept alive, so that its id stays its own

    def __call__(self, value: Any) -> Any:
        if id(value) in self._memo:
            return self._memo[id(value)]
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._rebuilt(value)
        return self._done[id(value)][1]

    def inside(self, copies: Iterable[Any]) -> None:
        """Rebind the functions and weak references that lists, dicts and objects hold."""
        for each in copies:
            table = each if type(each) in (list, dict) else getattr(each, "__dict__", None)
            if isinstance(table, list | dict):
                for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
                    if issubclass(type(value), _REFERENCES) or type(value) is tuple:
                        table[key] = self(value)

    def _changed(self, values: Iterable[Any]) -> list[Any] | None:
        old = list(values)
        new = list(map(self, old))
        return new if any(map(operator.is_not, old, new)) else None

    def _changed_table(self, table: Mapping[str, Any] | None) -> dict[str, Any] | None:
        values = self._changed((table or {}).values())
        return dict(zip(table, values, strict=True)) if table and values else None

    def _holds_a_tensor(self, values: Iterable[Any]) -> bool:
        """Return whether a value is a copied tensor. A list or dict with none stays shared: its owner may change it."""
        return any(id(value) in self._memo and isinstance(value, torch.Tensor) for value in values)

    def _rebuilt(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, functools.partial):
            return self._partial(value)
        if kind is MethodType and (parts := self._changed([value.__func__, value.__self__])):
            return MethodType(*parts)
        if kind is BuiltinMethodType and id(value.__self__) in self._memo:
            return getattr(self._memo[id(value.__self__)], value.__name__)
        if kind in (weakref.ref, weakref.WeakMethod) and (parts := self._changed([value()])):
            return kind(*parts) if kind is weakref.WeakMethod or id(value()) in self._memo else value
        if kind in weakref.ProxyTypes and id(referent_of(value)) in self._memo:
            return weakref.proxy(self._memo[id(referent_of(value))])
        if kind is tuple or (kind is list and self._holds_a_tensor(value)):
            return kind(parts) if (parts := self._changed(value)) else value
        if kind is dict and self._holds_a_tensor([*value, *value.values()]):
            return {self(key): self(item) for key, item in value.items()}
        return value

    def _partial(self, old: Any) -> Any:
        parts, keywords = self._changed([old.func, *old.args]), self._changed_table(old.keywords)
        if not (parts or keywords):
            return old
        new = functools.partial.__new__(type(old), *(parts or [old.func, *old.args]), **(keywords or old.keywords))
        vars(new).update(self._changed_table(vars(old)) or vars(old))
        return new

    def _cell(self, cell: CellType) -> CellType:
        if id(cell) not in self._done:
            contents = cell != CellType() and self._changed([cell.cell_contents])
            self._done[id(cell)] = cell, CellType(*contents) if contents else cell
        return self._done[id(cell)][1]

    def _function(self, old: FunctionType) -> FunctionType:
        cells, defaults = tuple(map(self._cell, old.__closure__ or ())), self(old.__defaults__)
        keywords, attributes = self._changed_table(old.__kwdefaults__), self._changed_table(vars(old))
        is_same = defaults is old.__defaults__ and all(map(operator.is_, cells, old.__closure__ or ()))
        if is_same and not (keywords or attributes):
            return old
        new = FunctionType(old.__code__, old.__globals__, old.__name__, defaults, cells)
        new.__kwdefaults__, new.__dict__ = keywords or old.__kwdefaults__, attributes or dict(vars(old))
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(old, name))
        return new
