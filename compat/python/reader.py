"""Record which attributes the model's code reads and assigns while it is traced."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from compat.errors import UnsupportedError
from compat.patching import setting
from compat.python import guards as g
from compat.python.calls import CallWatcher
from compat.python.code import is_user_file, package_of_frame
from compat.python.guards import ABSENT, Read
from compat.python.holders import Change, Holder, Namespace
from compat.python.paths import MODULE_TABLES, Instance, Paths
from compat.python.profiling import paused, start_profiler

_WHOLE_OBJECT = ("__dict__", "__getstate__", "__reduce_ex__")
_IGNORED = MODULE_TABLES | {"__class__"}


@dataclasses.dataclass(eq=False)
class Actor:
    """The reads of one party to a run: the model's own code, or one call of a hook."""

    read: set[Read] = dataclasses.field(default_factory=set)  # reads of the value from before forward
    seen: set[Read] = dataclasses.field(default_factory=set)  # all reads, even of what forward had written


class Reader:
    """Records attribute reads and writes while it is `listening`, by patching the classes of the objects it finds."""

    def __init__(self, varying: Collection[str], lift: Callable[[Read, Any], Any], watched: Collection[str]) -> None:
        self.actor = Actor()
        self.paths = Paths(varying, lift, watched, self.note, self._patch)
        self.calls = CallWatcher(self.paths, self.note)
        self._profiler = start_profiler(self.calls.report)
        self.originals: dict[int, torch.Tensor] = {}  # parameters and buffers, by the id of their traced tensors
        self.inputs: dict[int, tuple[int, torch.Tensor]] = {}  # by a traced input's id, its leaf and its sample
        self.asked_of_inputs: set[tuple[int, str]] = set()
        self._attributes: set[tuple[int, str]] = set()  # those that have been read, by the id of their object
        self._thread: int | None = None
        self._patched: dict[type, dict[str, Any]] = {}

    def note(self, read: Read, is_old: bool = True) -> None:
        self.actor.seen.add(read)
        if is_old:
            self.actor.read.add(read)

    def has_read(self, obj: Any, name: str) -> bool:
        return (id(obj), name) in self._attributes

    def open_model(self, model: nn.Module) -> dict[str, Instance]:
        """Guard every module with its training mode, parameters and buffers, and return the modules by path."""
        paths, modules = self.paths, {}

        def open_module(read: Read, module: nn.Module) -> None:
            self.note(read.expecting(g.OF_TYPE, type(module)))
            modules[read.name] = instance = paths.open_instance(read, module)
            assert instance.vars is not None
            scripted = isinstance(module, torch.jit.ScriptModule)
            mode = Read(f"{read.name}.training".lstrip("."), read, g.FIELD, "training")
            self.note(paths.visit(mode, module.training) if scripted else paths.attribute(instance, "training")[1][0])
            for name in ("_parameters", "_buffers", "_modules"):
                table, items = Read(read.name, instance.vars.read, g.ITEM, name), dict(vars(module)[name].items())
                keys = Read(
                    f"the {name[1:]} of {read.name or 'the model'}", table, "{p}.keys()" if scripted else g.ITSELF
                )
                self.note(keys.expecting(g.KEYS, list(items)))
                if name == "_modules" and not scripted:
                    paths.holders.append(Namespace(table, vars(module)[name], whole=True))
                for key, value in items.items():
                    child = Read(f"{read.name}.{key}".lstrip("."), table, g.ITEM, key)
                    if isinstance(value, nn.Module) and not paths.read_of(value):
                        open_module(child, value)
                    else:
                        self.note(paths.visit(child, value))

        open_module(Read("", None, g.MODEL), model)
        self._replace(torch.Tensor, "__getattr__", lambda tensor, name: self._tensor_attribute(tensor, name))
        return modules

    @contextlib.contextmanager
    def listening(self, on: bool = True) -> Iterator[None]:
        before, self._thread, was_on = self._thread, threading.get_ident() if on else None, self._profiler.is_on
        self._profiler.switch(on)
        try:
            yield
        finally:
            self._thread = before
            self._profiler.switch(was_on)

    @contextlib.contextmanager
    def following_environment(self) -> Iterator[None]:
        """Guard the environment variables that the model's code reads, and their names if it lists them."""
        kind = type(os.environ)
        get = kind.__getitem__
        names = Read("the environment's variables", None, g.CONSTANT, os.environ).expecting(g.KEYS, list(os.environ))

        def listing(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(environment: Any) -> Any:
                if self._thread == threading.get_ident() and _is_models(sys._getframe(1)):
                    self.note(names)
                return method(environment)

            return call

        @functools.cache
        def read_of(name: str, value: str | None) -> Read:
            variable = Read(f"the variable {name}", None, g.CONSTANT, name)
            return Read(variable.name, variable, g.CALL, os.getenv).expecting(g.EQUAL, value)

        def reading(environment: Any, name: str) -> str:
            if self._thread == threading.get_ident() and _is_models(sys._getframe(1)):
                with self.listening(False):
                    self.note(read_of(name, os.getenv(name)))
            return get(environment, name)

        with (
            setting(kind, "__getitem__", reading),
            setting(kind, "__iter__", listing(kind.__iter__)),
            setting(kind, "__len__", listing(kind.__len__)),
        ):
            yield

    def changes(self) -> list[tuple[Holder, Change]]:
        thread, self._thread = self._thread, None
        try:
            with paused():
                return [(holder, change) for holder in self.paths.holders for change in holder.changes()]
        finally:
            self._thread = thread

    def close(self) -> None:
        """Restore every patched class and every value that forward changed."""
        self._thread = None
        self._profiler.close()
        for cls, methods in self._patched.items():
            for name, method in methods.items():
                if method is ABSENT:
                    type.__delattr__(cls, name)
                else:
                    type.__setattr__(cls, name, method)
        self._patched = {}
        self.paths.restore()

    def _replace(self, cls: type, name: str, method: Callable[..., Any]) -> None:
        self._patched.setdefault(cls, {})[name] = vars(cls).get(name, ABSENT)
        type.__setattr__(cls, name, method)

    def _patch(self, cls: Any) -> None:
        if cls in self._patched:
            return
        get, assign, instances = cls.__getattribute__, cls.__setattr__, self.paths.instances

        def reading(obj: Any, name: str) -> Any:
            if name not in _IGNORED and id(obj) in instances and self._thread == threading.get_ident():
                with paused():
                    self._attributes.add((id(obj), name))
                    self._read(instances[id(obj)], name)
            return get(obj, name)

        def writing(obj: Any, name: str, value: Any) -> None:
            if id(obj) not in instances or self._thread != threading.get_ident():
                return assign(obj, name, value)
            with self.listening(False):
                holder = self.paths.holder_of(instances[id(obj)], name)
                if holder is not None:
                    holder.hold(name)
            assign(obj, name, value)
            with self.listening(False):
                if holder is not None and holder.holds(name, value):  # a setter or a table may have taken it instead
                    holder.assign(name)

        self._replace(cls, "__getattribute__", reading)
        self._replace(cls, "__setattr__", writing)

    def _read(self, instance: Instance, name: str) -> None:
        thread, self._thread = self._thread, None
        try:
            if name not in _WHOLE_OBJECT:
                holder, reads = self.paths.attribute(instance, name)
                for read in reads:
                    self.note(read, holder is None or not holder.is_overwritten(name))
            elif _is_models(sys._getframe(2)):
                for read in self.paths.all_attributes(instance):
                    self.note(read)
        finally:
            self._thread = thread

    def note_asked(self, tensor: torch.Tensor, name: str) -> None:
        """Note that the model asks a tensor for something that its stand-in lacks, which matters for an input."""
        if id(tensor) not in self.inputs:
            return
        at, sample = self.inputs[id(tensor)]
        self.asked_of_inputs.add((at, name))
        if name in vars(sample):
            raise UnsupportedError(f"forward reads `{name}` of an input tensor", "Pass it as an argument.", final=True)

    def _tensor_attribute(self, tensor: torch.Tensor, name: str) -> Any:
        """Return and guard an attribute that the user has set on a parameter, such as `weight.lr_scale`.

        This serves as `Tensor.__getattr__` during a capture, so it raises `AttributeError` for any other attribute.
        """
        if not name.startswith("__") and is_user_file(sys._getframe(2).f_code.co_filename):
            self.note_asked(tensor, name)
        original = self.originals.get(id(tensor))
        if original is not None and not name.startswith("__") and is_user_file(sys._getframe(2).f_code.co_filename):
            read = self.paths.read_of(original)
            assert read is not None
            found = Read(f"{read.name}.{name}", Read(read.name, read, g.VARS), g.ENTRY, name)
            with self.listening(False):
                self.note(self.paths.visit(found, vars(original).get(name, ABSENT)))
            if name in vars(original):
                return vars(original)[name]
        raise AttributeError(f"{type(tensor).__name__!r} object has no attribute {name!r}")


def _is_models(frame: Any) -> bool:
    """Return whether a request comes from the model's code, directly or through the standard library.

    Torch's own requests do not count, since it makes them for its own purposes.
    """
    while frame.f_back and (frame.f_code.co_filename == __file__ or package_of_frame(frame) in sys.stdlib_module_names):
        frame = frame.f_back
    return is_user_file(frame.f_code.co_filename)
