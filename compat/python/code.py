"""Find out which package a function belongs to, and which names its code uses."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
import types
from typing import Any, NamedTuple

import torch

_OURS = ("compat", "autoparallel")
_TRUSTED = frozenset({"torch", "numpy", "sympy", "mpmath", "typing_extensions", *_OURS, *sys.stdlib_module_names})
# Calling into these changes nothing but their arguments.
_PURE = {"torch", "numpy", "builtins", "math", "cmath", "numbers", "operator", "_operator", "functools", "_functools"}
_PURE |= {"itertools", "collections", "abc", "typing", "typing_extensions", "types", "enum", "dataclasses", "copy"}
_PURE |= {"contextlib", "contextvars", "_contextvars", "re", "inspect", "weakref", *_OURS}
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9  # in a class's `__flags__`
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    "<eval_with_key>",
    "<frozen ",
)
_ACTS = frozenset({"print", "open", "breakpoint", "save"})


class Names(NamedTuple):
    loaded: frozenset[str]  # globals and free variables
    stored: frozenset[str]
    attributes: tuple[str, ...]  # every name that it could ask an object for
    codes: tuple[types.CodeType, ...]  # itself, and those of the functions that it defines
    imported: frozenset[str]  # the modules in its `import` statements, without the dots of a relative one

    @property
    def acts(self) -> bool:
        return not _ACTS.isdisjoint(self.attributes)


@functools.cache
def names_in(code: types.CodeType) -> Names:
    """Return the names that a code object uses, including those of the functions that it defines."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    instructions = list(dis.get_instructions(code))
    imported = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    uses = [each for each in instructions if each.opname.endswith(("_GLOBAL", "_DEREF", "_NAME"))]
    loaded = {each.argval for each in uses if each.opname.startswith("LOAD")}
    texts = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    if "globals" in loaded:
        loaded.update(texts)
    return Names(
        frozenset(loaded).union(*(each.loaded for each in inner)),
        frozenset({each.argval for each in uses} - loaded).union(*(each.stored for each in inner)),
        tuple(dict.fromkeys([*code.co_names, *texts, *(name for each in inner for name in each.attributes)])),
        (code, *(nested for each in inner for nested in each.codes)),
        frozenset(imported).union(*(each.imported for each in inner)),
    )


def package_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        name = vars(value).get("__name__")
    elif isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = (value if isinstance(value, type | types.BuiltinFunctionType) else type(value)).__module__
    return str(name or "builtins" * isinstance(value, types.BuiltinFunctionType)).partition(".")[0]


def is_ours(package: str) -> bool:
    return package in _OURS


def is_trusted(package: str) -> bool:
    """Return whether the package's globals are assumed to hold nothing that a model depends on."""
    return package in _TRUSTED and (package in _OURS or not is_users(package))


def is_followed(package: str, caller: str) -> bool:
    """Return whether the names that `caller`'s code uses are followed into `package`.

    They are followed within a package and into the user's own code, but not from one library to the next.
    """
    return not is_trusted(package) and (package == caller or is_users(package))


def is_pure(package: str) -> bool:
    return package in _PURE


@functools.cache
def is_users(package: str) -> bool:
    """Return whether the package is the user's own code, and not an installed library."""
    module = sys.modules.get(package)
    if module is None or package == "__main__":
        return package not in _TRUSTED
    path = str(vars(module).get("__file__") or "")
    if package in _TRUSTED:  # a user's script may hide a module of the standard library
        return package in sys.stdlib_module_names and bool(path) and not path.startswith(sys.base_prefix)
    return "site-packages" not in path and "dist-packages" not in path


def package_of_frame(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


@functools.cache
def is_user_file(filename: str) -> bool:
    """Return whether a file is neither torch's nor this package's."""
    return not filename.startswith(_LIBRARIES)
