"""Point the functions in a copy of a model at that copy. `copy.deepcopy` leaves their closures at the original."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any


class Rebinder:
    """Called with a value, gives it with each object that `memo` has a copy of replaced. All else stays shared."""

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
        """Rebind the functions that lists, dicts and objects hold."""
        for each in copies:
            table = each if type(each) in (list, dict) else getattr(each, "__dict__", None)
            if isinstance(table, list | dict):
                for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
                    if isinstance(value, FunctionType):
                        table[key] = self(value)

    def _changed(self, values: Iterable[Any], deep: bool = True) -> list[Any] | None:
        old = list(values)
        new = [self(value) if deep else self._memo.get(id(value), value) for value in old]
        return new if any(map(operator.is_not, old, new)) else None

    def _rebuilt(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is MethodType and (parts := self._changed([value.__func__, value.__self__])):
            return MethodType(*parts)
        if kind is functools.partial and (parts := self._changed([value.func, *value.args, *value.keywords.values()])):
            count = 1 + len(value.args)
            return functools.partial(parts[0], *parts[1:count], **dict(zip(value.keywords, parts[count:], strict=True)))
        if kind in (list, tuple) and (parts := self._changed(value, deep=False)):
            return kind(parts)
        if kind is dict and (parts := self._changed([*value, *value.values()], deep=False)):
            return dict(zip(parts[: len(value)], parts[len(value) :], strict=True))
        return self._function(value) if kind is FunctionType else value

    def _cell(self, cell: CellType) -> CellType:
        if id(cell) not in self._done:
            contents = cell != CellType() and self._changed([cell.cell_contents])
            self._done[id(cell)] = cell, CellType(*contents) if contents else cell
        return self._done[id(cell)][1]

    def _function(self, old: FunctionType) -> FunctionType:
        cells, defaults = tuple(map(self._cell, old.__closure__ or ())), self._changed(old.__defaults__ or ())
        if not defaults and all(map(operator.is_, cells, old.__closure__ or ())):
            return old
        new = FunctionType(
            old.__code__, old.__globals__, old.__name__, tuple(defaults or old.__defaults__ or ()) or None, cells
        )
        new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
        vars(new).update(vars(old))
        return new
