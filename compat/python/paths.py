"""Find the paths by which a model's code can reach Python state.

A container, a function's closure and the globals that it names are taken whole, since their reads cannot be seen. An
object's attributes are taken one by one, as `Reader` sees them asked for. Forward can change only what it has reached,
so each object is found, and remembered, before it changes.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import enum
import functools
import io
import itertools
import logging
import pathlib
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from compat.errors import UnsupportedError
from compat.python import guards as g
from compat.python.code import (
    HEAP_TYPE,
    IMMUTABLE_TYPE,
    is_followed,
    is_ours,
    is_pure,
    is_trusted,
    is_users,
    names_in,
    package_of,
)
from compat.python.guards import ABSENT, Read
from compat.python.holders import (
    WATCHABLE,
    Container,
    Holder,
    Namespace,
    Stateful,
    Unwritable,
    Watched,
    entries,
    state_of,
)
from compat.python.purity import (
    Purity,
    has_state_in_c,
    is_foreign_function,
    name_of_builtin,
    purity_of,
    state_in_c,
    unknown_call,
)
from compat.python.references import referent_of

Substitute = Callable[[Any], bool]  # puts a stand-in where a value was found, if it can

_SINGLETONS = (type(None), bool, torch.dtype, torch.layout, torch.memory_format, enum.Enum, type(ABSENT))
_VALUES = (int, float, complex, str, bytes, range, slice, np.generic, torch.device, pathlib.PurePath, re.Pattern)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_OPAQUE = (logging.Logger, io.IOBase, DeviceMesh, torch.fx.Graph, torch.fx.Node, torch.ScriptObject)
_OPAQUE += (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, random.SystemRandom)  # type: ignore[assignment]
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
# Python calls these without asking the instance.
_SPECIAL = ("__call__", "__getattr__", "__getattribute__", "__getitem__", "__setitem__", "__iter__", "__len__")
_SPECIAL += ("__contains__", "__bool__", "__float__", "__enter__", "__exit__", "__get__", "__next__")  # type: ignore[assignment]
_OF_A_CLASS = ("__init__", "__post_init__", "__call__", "forward", "backward", "setup_context")
_FEW = 16


def is_atom(value: Any) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_atom, value))
    return isinstance(value, _SINGLETONS + _VALUES)


def _is_mutable(cls: type) -> bool:
    return cls.__flags__ & (IMMUTABLE_TYPE | HEAP_TYPE) == HEAP_TYPE


def _is_patchable(cls: type) -> bool:
    """Return whether `type.__setattr__` can patch a class. One from pybind11 is mutable only through its metaclass."""
    try:
        type.__delattr__(cls, "no such attribute")
    except (TypeError, AttributeError) as error:
        return isinstance(error, AttributeError)
    return True


def _nowhere(value: Any) -> bool:
    return False


def _inside(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


class Instance:
    """An object whose attributes are followed one by one."""

    def __init__(self, read: Read, value: Any) -> None:
        self.read, self.value, self.cls = read, value, type(value)
        self.vars: Namespace | None = None
        self.slots: Namespace | None = None
        self.attributes: dict[str, tuple[Namespace | None, list[Read]]] = {}


class Paths:
    """The Python state that a model can reach, with a `Read` for each value and a holder for each mutable object.

    Numbers whose names are in `varying` are replaced by `lift(read, number)`, and containers in `watched` by copies.
    """

    def __init__(
        self,
        varying: Collection[str],
        lift: Callable[[Read, Any], Any],
        watched: Collection[str],
        note: Callable[[Read, bool], None],
        on_instance: Callable[[type], None],
    ) -> None:
        self._varying, self._lift, self._watched, self._note = varying, lift, watched, note
        self._on_instance = on_instance
        self.holders: list[Holder] = []
        self.instances: dict[int, Instance] = {}
        self._by_attributes: dict[int, Instance] = {}  # by the id of its `__dict__`
        self.refusals: dict[Read, UnsupportedError] = {}  # what forward must not use, and why
        self.opened: set[types.CodeType] = set()  # the code of the functions whose globals are followed
        self.generators: list[Read] = []
        self._found: dict[int, tuple[Any, Read]] = {}  # the value is kept alive, so that its id stays its own
        self._proxies: dict[int, Watched] = {}
        self._scopes: dict[int, tuple[Read, Namespace]] = {}  # by the id of a class, a cell or a module's globals
        self._followed: set[tuple[Read, int]] = set()
        self._definitions: dict[tuple[type, str], Read] = {}
        self._classes: dict[type, None] = {}  # the classes of the instances
        self._type_users: list[tuple[Read, Iterable[str]]] = []
        self._importers: list[tuple[Read, types.FunctionType]] = []
        self._undo: list[Callable[[], Any]] = []

    def read_of(self, value: Any) -> Read | None:
        found = self._found.get(id(value))
        return found and found[1]

    def hold(self, table: Namespace) -> None:
        """Track the writes to a dict that is not guarded by its contents, such as a module's table of hooks."""
        self.holders.append(table)
        self._found[id(table.holder)] = table.holder, table.read

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()
        for holder in reversed(self.holders):
            holder.restore()

    def visit(self, read: Read, value: Any, substitute: Substitute = _nowhere) -> Read:
        """Give `read` its test, and find all that its value implies."""
        if is_atom(value):
            is_number = isinstance(value, int | float) and not isinstance(value, _SINGLETONS)
            if is_number and read.name in self._varying and substitute(self._lift(read, value)):
                return read.expecting(g.OF_TYPE, type(value))
            return read.expecting(g.IDENTICAL if isinstance(value, _SINGLETONS) else g.EQUAL, value)
        if first := self.read_of(value):
            read.same_as, read.implied = first, [first]
            if (proxy := self._proxies.get(id(value))) and not substitute(proxy.container):
                self._follow_original(proxy, value)
            return read
        self._found[id(value)] = value, read
        self._open(read, value, substitute)
        return read

    def child(
        self, parent: Read, name: str, access: str, key: Any, value: Any, substitute: Substitute = _nowhere
    ) -> Read:
        parent.implied.append(read := Read(name, parent, access, key))
        return self.visit(read, value, substitute)

    def _open(self, read: Read, value: Any, substitute: Substitute) -> None:
        kind = type(value)
        read.expecting(g.OF_TYPE, kind)
        if issubclass(kind, torch.Tensor):
            lazy = nn.parameter.is_lazy(value)
            read.expecting(g.TENSOR, None if lazy else (value.shape, value.dtype, value.requires_grad)).distinct = True
        elif kind is types.FunctionType:
            self._open_function(read.expecting(g.CODE, value.__code__), value)
        elif kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                swap = functools.partial(self._substitute_arguments, value) if name == "args" else _nowhere
                self.child(read, _inside(read.name, name), g.FIELD, name, getattr(value, name), swap)
            if isinstance(value, functools.partial) and isinstance(value.func, types.BuiltinFunctionType):
                name = name_of_builtin(value.func)  # no profiler hears of a call from C to C
                if purity_of(name) is not Purity.PURE:
                    self.refusals[read] = unknown_call(f"{name}() through {read.name}")
        elif kind is types.BuiltinMethodType and issubclass(type(value.__self__), _CONTAINERS + _GENERATORS):
            self.child(read, read.name, g.FIELD, "__name__", value.__name__)
            self.child(read, _inside(read.name, "__self__"), g.FIELD, "__self__", value.__self__)
        elif issubclass(kind, _CONTAINERS):
            self._open_container(read, value, substitute)
        elif is_foreign_function(value):
            self.refusals[read] = unknown_call(read.name)
        elif issubclass(kind, _OPAQUE):
            read.expecting(g.EQUAL, value).outside = not is_pure(package_of(value))
            if isinstance(value, logging.Logger):
                self.child(read, _inside(read.name, "level"), g.FIELD, "level", value.level)
        elif issubclass(kind, (np.ndarray, *_GENERATORS)):
            state = Read(read.name, read, g.CALL, state_of).expecting(g.CONTENT, state_of(value))
            (read.implied if issubclass(kind, np.ndarray) else self.generators).append(state)
            self.holders.append(Stateful(read, state, value))
        elif kind is contextvars.ContextVar:
            self.child(read, read.name, g.CALL, _context_value, _context_value(value))
        elif issubclass(kind, weakref.ref):
            self.child(read, read.name, g.CALL, weakref.ref.__call__, value())
        elif kind in weakref.ProxyTypes:
            self.child(read, read.name, g.CALL, referent_of, referent_of(value))
        elif issubclass(kind, type | types.ModuleType):
            read.expecting(g.IDENTICAL, value)
        elif hasattr(kind, "cache_info") and hasattr(value, "__wrapped__"):
            self.child(read, read.name, g.FIELD, "__wrapped__", value.__wrapped__)
        elif _has_attributes(kind) and package_of(value) not in ("compat", "autoparallel", "typing"):
            self._open_object(read, value)
            self._open_state_in_c(read, value)
        else:
            read.expecting(g.EQUAL, value).outside = not is_pure(package_of(value))
            self._open_state_in_c(read, value)
            if isinstance(value, Iterator):
                self.refusals[read] = UnsupportedError(
                    f"forward can advance the iterator {read.name}, whose state cannot be followed",
                    "Keep a number or a list instead, or pass its next item as an argument.",
                    final=True,
                )

    def _open_state_in_c(self, read: Read, value: Any) -> None:
        if has_state_in_c(value):
            read.implied.append(state := Read(read.name, read, g.CALL, state_in_c))
            self.holders.append(Unwritable(read, state.expecting(g.CONTENT, state_in_c(value)), value))

    def _open_object(self, read: Read, value: Any) -> None:
        if not isinstance(value, nn.Module):
            self.open_instance(read, value)
        elif behind := self.instances.get(id(getattr(value, "_behind", None))):  # the parallel module, through a global
            self.instances[id(value)] = behind
            read.implied.append(Read(read.name, read, g.FIELD, "_behind", same_as=behind.read))
        elif twin := self._by_attributes.get(id(vars(value))):  # the original, redirected to the copy that is traced
            self.instances[id(value)] = twin
            read.expecting(g.IDENTICAL, value)
        else:  # it is not a submodule of the model
            instance = self.open_instance(read, value)
            for name in ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks"):
                read.implied += self.attribute(instance, name)[1]

    def _substitute_arguments(self, partial: Any, args: tuple[Any, ...]) -> bool:
        if not isinstance(partial, functools.partial):
            return False
        state: Any = partial.__reduce__()[2]
        self._undo.append(lambda: partial.__setstate__(state))  # type: ignore[attr-defined]
        partial.__setstate__((state[0], args, *state[2:]))  # type: ignore[attr-defined]
        return True

    def _open_container(self, read: Read, value: Any, substitute: Substitute) -> None:
        keys, items = entries(value)
        contents, is_dict = Read(read.name, read, g.ITSELF), isinstance(value, dict)
        holder: Container | None = None
        if read.name in self._watched and type(value) in WATCHABLE:
            watched = Watched(read, contents, value, self._note)
            if substitute(watched.container):
                holder = self._proxies[id(value)] = watched
                self._found[id(watched.container)] = watched.container, read
        if holder is None:
            read.implied.append(contents)
        if not isinstance(value, tuple | frozenset):
            self.holders.append(holder := holder or Container(read, contents, value))
            read.distinct = True
        if type(value) not in WATCHABLE and _is_mutable(type(value)) and hasattr(value, "__dict__"):
            self.open_instance(read, value)
        if isinstance(value, set | frozenset) or (len(items) > _FEW and all(map(is_atom, items))):
            contents.access, contents.key = g.CALL, entries
            contents.expecting(g.CONTENT, (keys, items))
            return
        if is_dict and type(value) not in WATCHABLE:
            contents.access, contents.key = g.CALL, _keys
        contents.expecting(*((g.KEYS, keys) if is_dict else (g.LENGTH, len(items))))

        def substitute_item(at: int, item: Any) -> bool:
            items[at] = item
            return holder.substitute(at, item) if holder else type(value) is tuple and substitute(tuple(items))

        access = g.BASE_ITEM if contents.access == g.CALL else g.ITEM
        for at, (key, item) in enumerate(zip(keys or range(len(items)), list(items), strict=True)):
            label = f"{read.name}[{key!r}]" if is_atom(key) else f"{read.name}[#{at}]"
            contents.implied.append(
                self.visit(Read(label, read, access, key), item, functools.partial(substitute_item, at))
            )

    def _follow_original(self, proxy: Watched, value: Any) -> None:
        """Track and guard a watched container's original, because it is also held where no copy can be put."""
        proxy.read.implied.append(proxy.contents)
        self.holders.append(Container(proxy.read, proxy.contents, value))

    def _open_function(self, read: Read, function: types.FunctionType) -> None:
        code, package = function.__code__, package_of(function)
        names = names_in(code)
        for field in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(function, field)) is not None:
                self.holders.append(holder := Namespace(read, function, whole=False))
                substitute = functools.partial(holder.substitute, field)
                self.child(read, _inside(read.name, field), g.FIELD, field, defaults, substitute)
        for at, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            label = f"{name} in {read.name}"
            step = Read(label, Read(label, read, g.FIELD, "__closure__"), g.ITEM, at)
            read.implied.append(step)
            if first := self._scopes.get(id(cell)):
                step.same_as = first[0]
            else:
                self._scopes[id(cell)] = step, Namespace(step, cell, whole=False)
                self.holders.append(self._scopes[id(cell)][1])
            step, holder = self._scopes[id(cell)]
            content = self.entry(step, holder, "cell_contents", label, g.FIELD)
            (read.assigned if name in names.stored - names.loaded else read.implied).append(content)
            self._follow_scope(read, g.field(cell, "cell_contents"), names.attributes, package)
        if is_users(package):
            self.child(read, _inside(read.name, "__dict__"), g.VARS, None, vars(function))
        self.open_globals(read, function)

    def open_globals(self, read: Read, function: types.FunctionType) -> None:
        code, package, scope = function.__code__, package_of(function), function.__globals__
        if is_trusted(package):
            read.outside = not is_pure(package)
            return
        names = names_in(code)
        read.outside = names.acts
        self.opened.update(names.codes)
        if "type" in names.attributes or "__class__" in names.attributes:
            self._type_users.append((read, names.attributes))
            for cls in list(self._classes):
                self._follow_class_data(read, names.attributes, cls)
        for name in sorted((names.loaded | names.stored).difference(code.co_freevars, code.co_cellvars)):
            if name in scope or name in names.stored:
                self._follow_name(read, scope, name, names.attributes, package, name in names.loaded)
            elif not callable(vars(builtins).get(name, len)):
                self._follow_name(read, vars(builtins), name, names.attributes, package)
        if names.imported and is_users(package):
            self._importers.append((read, function))

    def follow_imports(self) -> None:
        """Follow the modules that the user's functions import when they run, which may be the first time."""
        while self._importers:
            read, function = self._importers.pop()
            names, parts = names_in(function.__code__), str(function.__globals__.get("__package__")).split(".")
            for name, depth in itertools.product(sorted(names.imported), range(len(parts) + 1)):
                module = sys.modules.get(".".join([*parts[:depth], *filter(None, [name])]))
                self._follow_scope(read, module, names.attributes, package_of(function))

    def _follow_class_data(self, read: Read, attributes: Iterable[str], cls: type) -> None:
        """Follow the data in `cls` that a function names, since a function that takes an object's class may read it."""
        for name in (name for name in attributes if name in vars(cls) and not name.startswith("__")):
            if not hasattr(vars(cls)[name], "__get__"):
                read.implied.append(self.entry(*self._scope(cls), name))

    def _follow_name(
        self, read: Read, scope: Any, name: str, attributes: Iterable[str], package: str, loads: bool = True
    ) -> None:
        parent, holder = self._scope(scope)
        value = holder.hold(name)
        if isinstance(value, types.FunctionType) and not is_followed(package_of(value), package):
            found = Read(_inside(parent.name, name), parent, g.ENTRY, name).expecting(g.IDENTICAL, value)
            found.outside = not is_pure(package_of(value))
            if value.__closure__ is None or not hasattr(value, "__wrapped__"):  # or it may decorate the caller's own
                read.implied.append(found)
                return
        (read.implied if loads else read.assigned).append(self.entry(parent, holder, name))
        self._follow_scope(read, value, attributes, package)

    def _follow_scope(self, read: Read, value: Any, attributes: Iterable[str], package: str) -> None:
        """Follow every attribute of a class or Python module that the code names, since their reads cannot be seen."""
        if not isinstance(value, type | types.ModuleType) or (read, id(value)) in self._followed:
            return
        self._followed.add((read, id(value)))
        if not is_followed(package_of(value), package):
            read.outside |= not is_pure(package_of(value))
            if is_users(package) and not is_ours(package_of(value)):
                self._follow_data(read, value, attributes, package)
            return
        is_class = isinstance(value, type)
        scopes: list[Any] = _bases(value) if isinstance(value, type) else [vars(value)]
        for scope in scopes:
            for name in (*attributes, *_OF_A_CLASS * is_class):
                if name in (vars(scope) if is_class else scope) and (name in _OF_A_CLASS or not name.startswith("__")):
                    self._follow_name(read, scope, name, attributes, package)

    def _follow_data(self, read: Read, owner: Any, attributes: Iterable[str], package: str) -> None:
        """Follow the settings that a library's module or class holds, such as `sys.argv`, but not its code."""
        scope, is_standard = owner if isinstance(owner, type) else vars(owner), is_trusted(package_of(owner))
        for name in (name for name in attributes if name in vars(owner) and not name.startswith("__")):
            value = vars(owner)[name]
            is_plain = type(value) in (bool, int, float, str, list)
            if isinstance(value, types.ModuleType) and not is_standard:
                self._follow_scope(read, value, attributes, package)
            elif is_plain or not (is_standard or callable(value) or hasattr(type(value), "__get__")):
                read.implied.append(self.entry(*self._scope(scope), name))

    def _scope(self, scope: Any) -> tuple[Read, Namespace]:
        """Return the read and the holder for a class's attributes or a module's globals."""
        if id(scope) not in self._scopes:
            read = Read(
                scope.__name__ if isinstance(scope, type) else scope.get("__name__", ""), None, g.CONSTANT, scope
            )
            self.holders.append(holder := Namespace(read, scope, whole=False))
            self._scopes[id(scope)] = Read(read.name, read, g.VARS) if isinstance(scope, type) else read, holder
        return self._scopes[id(scope)]

    def entry(self, parent: Read, holder: Namespace, key: str, name: str = "", access: str = g.ENTRY) -> Read:
        if key not in holder.reads:
            holder.reads[key] = read = Read(name or _inside(parent.name, key), parent, access, key)
            self.visit(read, holder.hold(key), functools.partial(holder.substitute, key))
        return holder.reads[key]

    def open_instance(self, read: Read, value: Any) -> Instance:
        self.instances[id(value)] = instance = Instance(read, value)
        self._found.setdefault(id(value), (value, read))
        read.distinct = True
        if hasattr(value, "__dict__"):
            instance.vars = Namespace(Read(read.name, read, g.VARS), vars(value), whole=True)
            self.holders.append(instance.vars)
            self._by_attributes[id(vars(value))] = instance
        own_classes = [base for base in _bases(instance.cls) if not is_trusted(package_of(base))]
        for name in _SPECIAL:
            methods = [vars(base)[name] for base in own_classes if name in vars(base)]
            if any(package_of(method) != "compat" for method in methods):  # the reader puts its own there
                read.implied += self.attribute(instance, name)[1]
        for cls in own_classes:
            if cls not in self._classes:
                self._classes[cls] = None
                for user, attributes in list(self._type_users):
                    self._follow_class_data(user, attributes, cls)
        if _is_patchable(instance.cls):
            self._on_instance(instance.cls)
        if not _is_patchable(instance.cls) or "__getattribute__" in instance.attributes:
            read.implied += self.all_attributes(instance)
        return instance

    def attribute(self, instance: Instance, name: str) -> tuple[Namespace | None, list[Read]]:
        """Return the holder of an instance's attribute, and the reads that decide its value.

        The instance's own read comes first, and then those of its classes.
        """
        if name not in instance.attributes:
            holder, reads = instance.attributes[name] = self.holder_of(instance, name), []
            if holder is not None:
                reads.append(self.entry(holder.read, holder, name, "", g.ENTRY if holder is instance.vars else g.FIELD))
            if holder is None or holder.hold(name) is ABSENT:
                reads += self._in_class(instance.cls, name)
        return instance.attributes[name]

    def holder_of(self, instance: Instance, name: str) -> Namespace | None:
        if not any(isinstance(vars(base).get(name), types.MemberDescriptorType) for base in _bases(instance.cls)):
            return instance.vars
        if instance.slots is None:
            instance.slots = Namespace(instance.read, instance.value, whole=False)
            self.holders.append(instance.slots)
        return instance.slots

    def all_attributes(self, instance: Instance) -> list[Read]:
        if instance.vars is None:
            return []
        names = _own_names(instance.vars.before)
        listed = Read(instance.read.name, instance.vars.read, g.CALL, _own_names).expecting(g.CONTENT, names)
        own_classes = (base for base in _bases(instance.cls) if not is_trusted(package_of(base)))
        shared = [name for base in own_classes for name in vars(base) if not name.startswith("__")]
        return [*(read for name in (*names, *shared) for read in self.attribute(instance, name)[1]), listed]

    def _in_class(self, cls: type, name: str) -> list[Read]:
        """Return a read that implies every definition of `name` in `cls` and its bases, since one may call the next."""
        if (cls, name) not in self._definitions:
            group = self._definitions[cls, name] = Read(_inside(cls.__name__, name), None, g.CONSTANT)
            for base in _bases(cls) if name not in ("__getattribute__", "__setattr__") else ():
                parent, holder = self._scope(base)
                group.implied.append(self.entry(parent, holder, name))
                method = getattr(holder.hold(name), "fget", None) or getattr(holder.hold(name), "__func__", None)
                if isinstance(method := method or holder.hold(name), types.FunctionType):  # it may ask `type(self)`
                    names = names_in(method.__code__).attributes
                    if isinstance(holder.hold(name), classmethod) or "type" in names or "__class__" in names:
                        self._follow_scope(group, cls, names, package_of(cls))
        return [self._definitions[cls, name]]


MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}


def _own_names(attributes: dict[str, Any]) -> list[str]:
    return [name for name in attributes if name not in MODULE_TABLES]


def _bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if _is_mutable(base)]


def _has_attributes(kind: type) -> bool:
    slots = _is_mutable(kind) and any("__slots__" in vars(base) for base in kind.__mro__)
    return slots or bool(kind.__dictoffset__) or issubclass(kind, threading.local)


def _keys(container: Any) -> list[Any]:
    return entries(container)[0]


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT
