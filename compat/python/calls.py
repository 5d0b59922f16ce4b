"""See the calls by which forward leaves the code that is followed: into C, into torch's settings, into a library.

A profiler reports them. It is paused while our own code handles one of forward's ops.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import itertools
import logging
import re
import sys
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from compat.errors import UnsupportedError
from compat.python import guards as g
from compat.python.code import is_trusted, is_users, names_in, package_of, package_of_frame
from compat.python.guards import Read
from compat.python.paths import Paths, is_atom
from compat.python.purity import Purity, name_of_builtin, purity_of, unknown_call
from compat.trees import same

_NO_INPUT = frozenset({"importlib", "_frozen_importlib", "_frozen_importlib_external", "logging", "warnings"})
_NO_INPUT |= {"linecache", "traceback", "inspect"}  # whatever these read does not reach a model's numbers
_GETTER = re.compile(r"_?(get|is|are)_.*|.*_(enabled|seed)")
# A capture is made for one value of these, or sets them on purpose.
_MANAGED = re.compile(
    r"autocast(?!_cache)|grad(?!_anomaly)|compil|export|trac|script|dispatch|torch_function|functorch"
)
_ANSWERS = (bool, int, float, str, dict, torch.dtype)
_SMALL = 64
_MODULE_GETATTR = torch.nn.Module.__getattr__.__code__
_CHECKPOINT = inspect.unwrap(torch.utils.checkpoint.checkpoint).__code__
_LOADING = "torch.serialization"
_UNREPEATABLE = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


class _Packages(dict[Any, str]):
    """Maps a module's name to its package's, faster than a function can."""

    def __missing__(self, name: Any) -> str:
        return self.setdefault(name, str(name).partition(".")[0])


class CallWatcher:
    """Watches the calls that leave the followed code, and reports a `Read` for each of them to `note`.

    `regions` counts the running calls of `torch.utils.checkpoint`. `before_region_edge` is called before it changes.
    """

    def __init__(self, paths: Paths, note: Callable[[Read], None]) -> None:
        self._paths, self._note = paths, note
        self.regions, self.before_region_edge = 0, lambda: None
        self._reads_in: dict[types.CodeType, list[Read]] = {}  # the reads of globals, by library function
        self._pure: set[tuple[Any, ...]] = set()
        self._packages = _Packages()
        self._has_opened_a_file = False
        self._asking: tuple[types.FrameType, Callable[[], Any]] | None = None  # a getter that is running
        self._settings: dict[str, tuple[Read, bool]] = {}  # each with whether the user's own code asked for it

    def report(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if event == "c_call":
            if (package := self._packages[frame.f_globals.get("__name__")]) != "compat":
                self._builtin_called(frame, package, arg)
        elif event == "call":
            package = self._packages[frame.f_globals.get("__name__")]
            if package == "torch" or (package in ("logging", "numpy") and frame.f_code.co_name.startswith("get")):
                self._possible_getter_called(frame)
            elif package != "compat" and self._reads_in.get(frame.f_code, True):
                self._library_called(frame, package)
        elif event == "return" and frame.f_code is _CHECKPOINT:
            self._cross_region_edge(-1)
        elif self._asking and event == "return" and self._asking[0] is frame:
            self._note_setting(_setting_name(frame), self._asking[1], arg, frame.f_back)
            self._asking = None

    def _cross_region_edge(self, step: int) -> None:
        self.before_region_edge()
        self.regions += step

    def _builtin_called(self, frame: types.FrameType, package: str, function: Any) -> None:
        key = function.__qualname__, function.__module__, type(function.__self__)
        if key in self._pure:
            return None
        name = name_of_builtin(function)
        if purity_of(name) is Purity.PURE and not _GETTER.fullmatch(function.__name__):
            self._pure.add(key)
        if name.startswith("torch.") and not is_trusted(package):
            return self._getter_called(frame, name, function)
        if (purity := purity_of(name)) is Purity.PURE or not (callers := _model_frames(frame)):
            return None
        self._has_opened_a_file |= name == "_io.open"
        is_own_stream = name.startswith("_io.") and not self._paths.read_of(function.__self__)
        if purity is Purity.UNKNOWN and is_own_stream and function.__self__ is not sys.stdin:
            if type(function.__self__).__name__ in ("StringIO", "BytesIO"):
                return None
            purity = Purity.READS if self._has_opened_a_file else purity
        caller = next((each for each in callers if is_users(package_of_frame(each))), callers[0])
        call = f"{name.lstrip('_')}() at {caller.f_code.co_filename}:{caller.f_lineno}"
        read = Read(f"the result of {call}", None, g.CONSTANT, outside=True).expecting(g.NEVER, object())
        if purity is Purity.UNKNOWN and not _discards_result(caller):
            self._paths.refusals[read] = unknown_call(call)
        return self._note(read)

    def _getter_called(self, frame: types.FrameType, name: str, function: Any) -> None:
        if isinstance(function.__self__, types.ModuleType) and _GETTER.fullmatch(function.__name__):
            try:
                answer = function()
            except TypeError:  # it takes arguments, so it does not report a setting
                return
            self._note_setting(f"{name}()", function, answer, frame)

    def _possible_getter_called(self, frame: types.FrameType) -> None:
        """Note a call that may be a getter, since a function of plain values that returns one reveals a setting."""
        code = frame.f_code
        if code is _CHECKPOINT:
            self._cross_region_edge(1)
        if code.co_flags & _UNREPEATABLE or code is _MODULE_GETATTR:
            return
        if not frame.f_back or is_trusted(self._packages[frame.f_back.f_globals.get("__name__")]):
            return
        values = frame.f_locals
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if all(is_atom(values[name]) or _holds_settings(values[name]) for name in names):
            cells = tuple(types.CellType(values.get(name)) for name in code.co_freevars)
            function = types.FunctionType(code, frame.f_globals, closure=cells)
            keywords = {name: values[name] for name in names[code.co_argcount :]}
            self._asking = frame, functools.partial(function, *map(values.get, names[: code.co_argcount]), **keywords)

    def _note_setting(self, name: str, ask: Callable[[], Any], answer: Any, caller: Any) -> None:
        if not isinstance(answer, _ANSWERS) or _MANAGED.search(name) or not _model_frames(caller):
            return
        if name not in self._settings:
            read = Read(name, Read(name, None, g.CONSTANT, ask), g.CALL, _call).expecting(g.EQUAL, answer)
            self._settings[name] = read, is_users(package_of_frame(caller))
        self._note(self._settings[name][0])

    def _library_called(self, frame: types.FrameType, package: str) -> None:
        """Guard the plain data in the globals of a library function that `Paths` does not follow."""
        code = frame.f_code
        if code not in self._reads_in:
            is_followed = is_trusted(package) or code in self._paths.opened
            self._reads_in[code] = [] if is_followed else list(_reads_of_globals(code, frame.f_globals))
        for read in self._reads_in[code] if self._reads_in[code] and _model_frames(frame) else ():
            self._note(read)

    def settle(self, guarded: Container[Read]) -> None:
        """Update the guards to expect the values that hold now that the capture has restored torch's settings.

        Raises:
            UnsupportedError: If forward has seen a value that no later call will see.
        """
        for name, (read, is_asked_by_user) in self._settings.items():
            seen, read.expected = read.expected, _present(read)
            if read in guarded and is_asked_by_user and not same(seen, read.expected):
                raise UnsupportedError(
                    f"forward reads {name}, which is {seen} during a capture and {read.expected} outside it",
                    "Read it in the training loop, and pass it as an argument.",
                    final=True,
                )
        # A container that has changed is a cache, but a number is a counter.
        for read in itertools.chain(*self._reads_in.values()):
            seen, read.expected = read.expected, _present(read)
            if read in guarded and _counts(seen, read.expected):
                raise UnsupportedError(
                    f"forward calls a library that changes its global {read.name}, which cannot be followed",
                    "Call it in the training loop, and pass its result as an argument.",
                    final=True,
                )


def _reads_of_globals(code: types.CodeType, scope: dict[str, Any]) -> Iterator[Read]:
    names = names_in(code)
    for name in sorted(name for name in names.loaded & scope.keys() if not name.startswith("__")):
        parent = Read(f"{scope.get('__name__')}.{name}", None, g.CONSTANT, scope)
        if is_atom(scope[name]):
            read = Read(parent.name, parent, g.ENTRY, name)
        else:
            read = Read(parent.name, parent, g.CALL, functools.partial(_plain_data, name, {*names.attributes}))
        if (data := _present(read)) is not None or read.access == g.ENTRY:
            yield read.expecting(g.EQUAL, data)


def _present(read: Read) -> Any:
    """Return the value of a read whose parent is a constant."""
    assert read.parent is not None
    return read.key(read.parent.key) if read.access == g.CALL else read.parent.key.get(read.key, g.ABSENT)


def _call(function: Callable[[], Any]) -> Any:
    return function()


def _holds_settings(value: Any) -> bool:
    module = getattr(value, "__module__", "") if isinstance(value, type) else type(value).__module__
    return (
        isinstance(value, types.ModuleType | logging.Logger)
        or value is types.ModuleType
        or module.startswith("torch.backends")
    )


def _setting_name(frame: types.FrameType) -> str:
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_name == "__get__":  # a property of a module in `torch.backends`
        getter = getattr(arguments[0], "getter", arguments[0])
        return f"{getattr(arguments[1], '__name__', 'torch')}'s {getattr(getter, '__name__', id(getter))}"
    shown = (repr(each) if is_atom(each) else _name_of(each) for each in arguments)
    return f"{frame.f_globals['__name__']}.{code.co_name}({', '.join(shown)})"


def _name_of(holder: Any) -> str:
    return holder.name if isinstance(holder, logging.Logger) else getattr(holder, "__name__", type(holder).__name__)


def _model_frames(frame: Any) -> list[types.FrameType]:
    """Return the model's frames that led to this one, innermost first, or none if the call is not the model's."""
    found: list[types.FrameType] = []
    while frame is not None:
        package = package_of_frame(frame)
        if package in _NO_INPUT:
            return []
        if not is_trusted(package):
            found.append(frame)
        elif package in ("torch", "compat", "autoparallel", "sympy") and frame.f_globals["__name__"] != _LOADING:
            break
        frame = frame.f_back
    return found


def _discards_result(frame: types.FrameType) -> bool:
    instructions = [each for each in dis.get_instructions(frame.f_code) if each.opname != "PRECALL"]
    running = bisect.bisect_right([each.offset for each in instructions], frame.f_lasti) - 1
    return instructions[running].opname.startswith("CALL") and instructions[running + 1].opname == "POP_TOP"


def _plain_data(name: str, attributes: Container[str], scope: Any) -> Any:
    """Return a snapshot of the numbers and strings in the global `name`, or None if it holds none.

    Of an object's attributes, only those in `attributes` are included.
    """

    def snapshot(value: Any, depth: int) -> Any:
        if is_atom(value):
            return value if type(value) in (int, float) and value == value else repr(value)
        if isinstance(value, np.ndarray):
            return str(g.checksum(value))
        if not depth or (isinstance(value, type | types.ModuleType) and is_trusted(package_of(value))):
            return None
        found = {
            key: data for key, item in _items(value, attributes) if (data := snapshot(item, depth - 1)) is not None
        }
        return found or ({} if isinstance(value, dict | list | set) else None)

    return snapshot(scope.get(name), 3)


def _items(value: Any, attributes: Container[str]) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list | set):
        pairs = dict.items(value) if isinstance(value, dict) else enumerate(value)
        yield from ((key, item) for key, item in pairs if is_atom(key)) if len(value) <= _SMALL else ()
    elif not isinstance(value, types.FunctionType) and type(value).__dictoffset__:
        own = getattr(value, "__dict__", {})  # some classes of C have room for one, but do not show it
        yield from ((key, item) for key, item in list(own.items()) if key in attributes)


def _counts(before: Any, after: Any) -> bool:
    """Return whether a number in one snapshot is another number in the other."""
    if isinstance(before, dict) and isinstance(after, dict):
        return any(_counts(before[key], after[key]) for key in before.keys() & after.keys())
    return {type(before), type(after)} <= {int, float} and not same(before, after)


def function_modes() -> Read:
    """Return a guard on the user's torch function modes, which a graph has baked in."""
    ask = Read("the active TorchFunctionMode", None, g.CONSTANT, _function_modes)
    return Read(ask.name, ask, g.CALL, _call).expecting(g.CONTENT, _function_modes())


def _function_modes() -> list[type]:
    kinds = map(type, torch.overrides._get_current_function_mode_stack())
    return [kind for kind in kinds if not is_trusted(package_of(kind))]
