"""The objects that forward can write to. Each reports what has changed in it, and can be restored."""

from __future__ import annotations

import collections
import copy
import functools
import operator
import random
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch.fx

from compat.errors import UnsupportedError
from compat.python.guards import ABSENT, Read, field
from compat.trees import StandIn

WATCHABLE = (list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict)
_FX_FILE = torch.fx._symbolic_trace.__file__
_ONLY_WRITE = {"append", "appendleft", "extend", "__iadd__", "add", "update", "__setitem__", "clear"}
_PLUMBING = {"__class__", "__class_getitem__", "__getattribute__", "__setattr__", "__delattr__", "__dir__", "__hash__"}
_PLUMBING |= {"__new__", "__init__", "__init_subclass__", "__subclasshook__", "fromkeys"}


class Change(NamedTuple):
    """One write, which `apply(holder, *arguments)` repeats. `place` is the read that would notice it."""

    apply: Callable[..., Any]
    arguments: tuple[Any, ...]
    place: Read | None


def put(holder: Any, key: Any, value: Any) -> None:
    """Set `key` in a dict, a class, a slot or a cell. A value of `ABSENT` deletes it."""
    if isinstance(holder, dict):
        if value is ABSENT:
            holder.pop(key, None)
        else:
            holder[key] = value
        return
    kind: Any = type if isinstance(holder, type) else object
    if value is not ABSENT:
        kind.__setattr__(holder, key, value)
    elif get(holder, key) is not ABSENT:
        kind.__delattr__(holder, key)


def get(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return _unpatched(dict.get(holder, key, ABSENT))
    return _unpatched(vars(holder).get(key, ABSENT)) if isinstance(holder, type) else field(holder, key)


def _unpatched(value: Any) -> Any:
    """Return a function without FX's wrappers. FX wraps `Module.__call__` and imports from `math` while it traces."""
    while type(value) is types.FunctionType and value.__code__.co_filename == _FX_FILE and "__wrapped__" in vars(value):
        value = vars(value)["__wrapped__"]
    return value


def refill(container: Any, keys: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(keys, items, strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def call_method(container: Any, name: str, *arguments: Any) -> None:
    getattr(container, name)(*arguments)


class Holder:
    read: Read  # the read that gives the object to change

    def changes(self) -> Iterable[Change]:
        """Return the changes since the last call of this method."""
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError


class Namespace(Holder):
    """A holder of values by name. Without `whole`, it follows only the names that it is asked to `hold`."""

    def __init__(self, read: Read, holder: Any, whole: bool) -> None:
        self.read, self.holder, self._whole = read, holder, whole
        self.reads: dict[Hashable, Read] = {}
        self.before = dict(holder) if whole else {}
        self._last = dict(self.before)
        self.assigned: set[Hashable] = set()  # including names that were assigned the value that they had
        self._pending: set[Hashable] = set()
        self._stand_ins: dict[Hashable, Any] = {}

    def hold(self, key: Hashable) -> Any:
        """Start following `key`, and return its value from before forward."""
        if not self._whole and key not in self.before:
            self.before[key] = self._last[key] = get(self.holder, key)
        return self.before.get(key, ABSENT)

    def assign(self, key: Hashable) -> None:
        self.hold(key)
        self.assigned.add(key)
        self._pending.add(key)

    def holds(self, key: Hashable, value: Any) -> bool:
        return get(self.holder, key) is value

    def is_overwritten(self, key: Hashable) -> bool:
        return key in self.assigned or get(self.holder, key) is not self._stand_ins.get(key, self.hold(key))

    def substitute(self, key: Hashable, value: Any) -> bool:
        if not self.is_overwritten(key):
            self._last[key] = self._stand_ins[key] = value
            put(self.holder, key, value)
        return True

    def _now(self) -> dict[Any, Any]:
        return self.holder if self._whole else {key: get(self.holder, key) for key in self._last}

    def changes(self) -> Iterable[Change]:
        now, last = self._now(), self._last
        if not self._pending and now.keys() == last.keys() and all(map(operator.is_, now.values(), last.values())):
            return ()
        keys = [key for key in now | last if now.get(key, ABSENT) is not last.get(key, ABSENT) or key in self._pending]
        self._last, self._pending = dict(now), set()
        return [Change(put, (key, now.get(key, ABSENT)), self.reads.get(key)) for key in keys]

    def restore(self) -> None:
        now = self._now()
        if self._whole and (list(now) != list(self.before) or any(now[k] is not v for k, v in self.before.items())):
            refill(self.holder, self.before.keys(), self.before.values())
        for key, value in self.before.items():
            if get(self.holder, key) is not value:
                put(self.holder, key, value)


def entries(container: Any) -> tuple[list[Any], list[Any]]:
    """Return a container's keys (empty unless it is a dict) and its items.

    A subclass's own methods might do anything, so those of the built-in base class are used.
    """
    if isinstance(container, dict):
        base: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        keys = list(base.__iter__(container))
        return keys, [dict.__getitem__(container, key) for key in keys]
    base = next(kind for kind in (list, tuple, set, frozenset, collections.deque) if isinstance(container, kind))
    return [], list(base.__iter__(container))


def has_entries(container: Any, keys: list[Any], items: list[Any]) -> bool:
    """Return whether a container still has the keys and the very items that `entries` returned."""
    now = entries(container)
    return now[0] == keys and len(now[1]) == len(items) and all(map(operator.is_, now[1], items))


class Container(Holder):
    """A holder for a list, dict, set or deque. Code that has it may read all of it, which `contents` guards."""

    def __init__(self, read: Read, contents: Read, container: Any) -> None:
        self.read, self.contents, self.container = read, contents, container
        self.before, self._last = entries(container), entries(container)

    def substitute(self, at: int, value: Any) -> bool:
        keys, items = self._last
        base: Any = next(kind for kind in type(self.container).__mro__ if kind in WATCHABLE)
        base.__setitem__(self.container, keys[at] if keys else at, value)
        items[at] = value
        return True

    def changes(self) -> Iterable[Change]:
        if has_entries(self.container, *self._last):
            return ()
        self._last = entries(self.container)
        return [Change(refill, entries(self.container), self.contents)]

    def restore(self) -> None:
        if not has_entries(self.container, *self.before):
            refill(self.container, *self.before)


class Watched(Container):
    """A container that forward gets a reporting copy of, so that a log that it only adds to needs no guard.

    `note(contents, is_old)` is called for each read. `is_old` says whether the read could see what was there before
    forward.
    """

    def __init__(self, read: Read, contents: Read, container: Any, note: Callable[[Read, bool], None]) -> None:
        leading = [container.default_factory] if isinstance(container, collections.defaultdict) else []
        trailing = [container.maxlen] if isinstance(container, collections.deque) else []
        self._busy, self._note = True, note
        kind: Any = type(container)
        proxy = _reporting(kind).__new__(_reporting(kind))
        proxy.watcher, self.container = self, proxy
        proxy.__init__(*leading, container, *trailing)
        super().__init__(read, contents, proxy)
        self._empty = copy.copy(container)
        self._empty.clear()
        self._log: list[Change] = []
        self._own_keys: set[Hashable] = set()
        self._busy = self._cleared = self._was_read = False

    def use(self, name: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._busy:
            return method(self.container, *args, **kwargs)
        if name in ("extend", "__iadd__", "update"):
            args = tuple(copy.copy(arg) if isinstance(arg, dict) else list(arg) for arg in args)
        by_key = isinstance(self.container, dict)
        if name in _ONLY_WRITE and not kwargs and (by_key or name != "__setitem__"):
            self._log.append(Change(call_method, (name, *args), self.contents))
            self._cleared |= name == "clear"
            self._own_keys.update(args[:1] if name == "__setitem__" else ())
        else:
            is_own = name in ("__getitem__", "get", "__contains__") and by_key and args[0] in self._own_keys
            self._was_read |= not is_own
            self._note(self.contents, not (is_own or self._cleared))
        self._busy = True
        try:
            return method(self.container, *args, **kwargs)
        finally:
            self._busy = False

    def plain(self) -> Any:
        self.use("copy", lambda container: None, (), {})
        refill(plain := copy.copy(self._empty), *entries(self.container))
        return plain

    def changes(self) -> Iterable[Change]:
        log, self._log, changed = self._log, [], super().changes()
        if not self._was_read:
            return log
        return changed or [Change(refill, entries(self.container), self.contents)] * bool(log)

    def restore(self) -> None:
        """Do nothing, because the original was never touched."""


@functools.cache
def _reporting(kind: type) -> Any:
    def reporting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: self.watcher.use(name, method, args, kwargs)

    methods = {name: method for name in set(dir(kind)) - _PLUMBING if callable(method := getattr(kind, name))}
    methods["__radd__"] = lambda self, other: NotImplemented  # `[] + self` would read it directly
    members = {name: reporting(name, method) for name, method in methods.items()}
    return type(kind.__name__, (kind, StandIn), members | {"plain": lambda self: self.watcher.plain()})


def state_of(value: Any) -> Any:
    """Return the state of an array or a random number generator as plain values."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, random.Random):
        return value.getstate()
    return _frozen(value.get_state(legacy=False) if isinstance(value, np.random.RandomState) else _bits(value).state)


def set_state(value: Any, state: _Sealed) -> None:
    if isinstance(value, np.ndarray):
        value[...] = state.copy
    elif isinstance(value, random.Random):
        value.setstate(state.copy.getstate())
    elif isinstance(value, np.random.RandomState):
        value.set_state(state.copy.get_state(legacy=False))
    else:
        _bits(value).state = _bits(state.copy).state


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


class _Sealed:
    """A deep copy of a value. It is callable, so that `flatten` treats it as a leaf."""

    def __init__(self, value: Any) -> None:
        self.copy = copy.deepcopy(value)

    def __call__(self) -> Any:
        return self.copy


class Stateful(Holder):
    """A holder for an array or a random number generator. The read `state` guards it."""

    def __init__(self, read: Read, state: Read, value: Any) -> None:
        self.read, self._state, self._value = read, state, value
        self._before, self._last = _Sealed(value), state.expected

    def changes(self) -> Iterable[Change]:
        last, self._last = self._last, state_of(self._value)
        return () if last == self._last else [Change(set_state, (_Sealed(self._value),), self._state)]

    def restore(self) -> None:
        if state_of(self._value) != self._state.expected:
            set_state(self._value, self._before)


class Unwritable(Holder):
    """A holder for an object whose state is kept in C. The guard `state` can read it, but it cannot be restored."""

    def __init__(self, read: Read, state: Read, value: Any) -> None:
        self.read, self._state, self._value = read, state, value

    def changes(self) -> Iterable[Change]:
        if self._state.key(self._value) != self._state.expected:
            raise UnsupportedError(
                f"forward changes {self.read.name}, whose state is kept in C and cannot be followed",
                "Keep that state in a buffer, a numpy array or a Python attribute.",
                final=True,
            )
        return ()

    def restore(self) -> None:
        """Do nothing, because state in C cannot be restored."""
