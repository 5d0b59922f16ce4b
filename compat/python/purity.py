"""What is known about the functions and objects that are written in C. Anything that is not listed here is unknown."""

from __future__ import annotations

import contextlib
import enum
import types
from typing import Any

from compat.errors import UnsupportedError
from compat.python.code import HEAP_TYPE, is_trusted, package_of


class Purity(enum.Enum):
    PURE = enum.auto()  # its result follows from its arguments, or from state that is followed in another way
    READS = enum.auto()  # it reads a clock or the file system, and changes nothing by that
    UNKNOWN = enum.auto()  # it may depend on hidden state, and may advance that state


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PURE_PACKAGES = _names(
    "builtins math cmath operator _operator functools _functools itertools collections _collections _abc typing "
    "_typing types re _sre _struct _json _bisect _heapq _statistics _contextvars _weakref weakref _warnings _string "
    "_codecs unicodedata binascii zlib _hashlib _blake2 _md5 _sha1 _sha2 _sha256 _sha512 _pickle _ast _opcode _stat "
    "_locale _thread _random array datetime _datetime decimal _decimal errno gc sys numpy optree torch"
)
_PURE_CALLS = _names(
    "posix.fspath posix._path_normpath posix._path_splitroot_ex posix.urandom time.sleep _io.text_encoding "
    "posix.getpid posix.cpu_count _io.write _io.writelines _io.flush _io.close _io.isatty _io.__enter__ _io.__exit__ "
    "_multiprocessing.acquire _multiprocessing.release _multiprocessing.__enter__ _multiprocessing.__exit__"
)
_READING_CALLS = _names(
    "_io.open datetime.now datetime.today datetime.utcnow numpy.fromfile resource.getrusage posix.stat posix.lstat "
    "posix.fstat posix.access posix.listdir posix.scandir posix.readlink posix.getcwd posix.times posix.getloadavg "
    "posix.is_dir posix.is_file posix.is_symlink posix.close posix.__enter__ posix.__exit__ decimal.getcontext "
    "_thread.locked"
)


def name_of_builtin(function: Any) -> str:
    """Return the name of a built-in function or method as `package.function`."""
    owner, name = function.__self__, function.__name__
    if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__.startswith(("PyCapsule", "pybind")):
        package = function.__module__ or getattr(owner, "__name__", "builtins")
    else:
        classes = (*owner.__mro__, type) if isinstance(owner, type) else type(owner).__mro__
        defined = (cls for cls in reversed(classes) if name in vars(cls))
        cls = next(defined, type(owner))
        # An extension's class that names no module claims to be a builtin.
        package = cls.__name__ if cls.__module__ == "builtins" and cls.__flags__ & HEAP_TYPE else cls.__module__
    package = package.partition(".")[0]
    return f"{'_io' if package == 'io' else package}.{name}"


def purity_of(name: str) -> Purity:
    """Return the purity of the function that `name_of_builtin` calls `name`."""
    package = name.partition(".")[0]
    if (
        name in _READING_CALLS
        or name.startswith(("sys.get", "gc.get", "gc.is"))
        or (package == "time" and name not in _PURE_CALLS)
    ):
        return Purity.READS
    is_pure = (package in _PURE_PACKAGES or name in _PURE_CALLS) and name != "builtins.input"
    return Purity.PURE if is_pure else Purity.UNKNOWN


def unknown_call(call: str) -> UnsupportedError:
    return UnsupportedError(
        f"forward calls {call}, which is written in C and is not known to depend on its arguments alone",
        "Call it in the constructor or in the training loop, and pass its result as an argument.",
        final=True,
    )


def is_foreign_function(value: Any) -> bool:
    """Return whether calls of `value` run C code without being reported to Python's profiler."""
    kind = type(value)
    if kind.__name__ == "cython_function_or_method":
        return not is_trusted(str(value.__module__).partition(".")[0])
    return any(cls.__name__ in ("CDLL", "CFuncPtr", "PyCFuncPtr", "Lib") for cls in kind.__mro__) and any(
        package_of(cls) in ("ctypes", "_ctypes", "_cffi_backend") for cls in kind.__mro__
    )


def has_state_in_c(value: Any) -> bool:
    """Return whether `value` is a buffer, or of an extension's class with properties, whose reads cannot be seen."""
    with contextlib.suppress(TypeError, ValueError), memoryview(value):
        return True
    return bool(_properties(type(value)))


def state_in_c(value: Any) -> Any:
    """Return the state that an object keeps in C, as plain values."""
    with contextlib.suppress(TypeError, ValueError), memoryview(value) as view:
        return view.tobytes()
    found = []
    for name in _properties(type(value)):
        with contextlib.suppress(Exception):  # a property may raise anything, and forward then cannot read it either
            if isinstance(field := getattr(value, name), int | float | str | bytes):
                found.append((name, repr(field)))
    return found


def _properties(kind: type) -> list[str]:
    def is_in_c(member: Any) -> bool:
        is_property = isinstance(member, property) and not isinstance(member.fget, types.FunctionType)
        return isinstance(member, types.GetSetDescriptorType) or (is_property and package_of(member.fget) != "operator")

    classes = (cls for cls in kind.__mro__ if not is_trusted(package_of(cls)))
    return [name for cls in classes for name, member in vars(cls).items() if name[0] != "_" and is_in_c(member)]
