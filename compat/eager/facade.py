"""A facade of a module: an instance of a subclass that shares the module's attributes but has its own call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import nn
from torch._dynamo.eval_frame import skip_code

from compat.python.hooks import HOOK_OPTIONS, HOOK_TABLES, has_hooks

_OWN = (*HOOK_TABLES, *HOOK_OPTIONS, "_is_full_backward_hook")
_REGISTERS = [name for name in vars(nn.Module) if name.startswith("register_") and "ward_" in name]


class Facade(nn.Module):
    """A module that shares its `__dict__` with the module `_behind`.

    Only its `Patchable` methods, its compiled call and its forward and backward hooks are its own.
    """

    __slots__ = ()
    _behind: nn.Module
    _patches: dict[str, Any]  # what was assigned to its `Patchable` methods
    __call__ = nn.Module.__call__

    def _face(self, behind: nn.Module, like: Facade | None = None) -> None:
        """Make this a facade of `behind`. It starts with the hooks of `like`, or with none."""
        hooked = nn.Module() if like is None else like
        own = {name: getattr(hooked, name) for name in _OWN}
        own = {name: value.copy() if isinstance(value, dict) else value for name, value in own.items()}
        own |= {"__dict__": vars(behind), "_behind": behind, "_compiled_call_impl": None, "_patches": {}}
        for name, value in own.items():
            object.__setattr__(self, name, value)

    @contextlib.contextmanager
    def _converting(self) -> Iterator[None]:
        """Return the context in which `to`, `to_empty` and similar methods run, even on an enclosing module."""
        yield

    def _as_patch(self, name: str, function: Callable[..., Any], value: Any) -> Any:
        """Return what the `Patchable` method `function` becomes when `value` is assigned to it."""
        return value

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with self._converting():
            self._behind._apply(*args, **kwargs)
        return self


def _registering(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(nn.Module, name))
    def register(self: Facade, *args: Any, **kwargs: Any) -> Any:
        """Register a hook on the module behind if that has hooks, and otherwise on the facade.

        Hooks run in the order of their registration only if they are in one table.
        """
        return getattr(nn.Module, name)(self._behind if has_hooks(self._behind) else self, *args, **kwargs)

    return register


for _name in _REGISTERS:
    setattr(Facade, _name, _registering(_name))


class Patchable:
    """A descriptor for a method of a facade that tools may wrap by assigning to it.

    The assignment is stored on the facade, since it must not reach the method of the module behind.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, cls: Any = None) -> Any:
        if module is None:
            return self._function
        return module._patches.get(self._name) or types.MethodType(self._function, module)

    def __set__(self, module: Facade, value: Any) -> None:
        module._patches[self._name] = module._as_patch(self._name, self._function, value)

    def __delete__(self, module: Facade) -> None:
        """Delete the facade's patch of this method, or if it has none, the patch that the model came with."""
        if module._patches.pop(self._name, None) is None:
            delattr(module._behind, self._name)


skip_code(Patchable.__get__.__code__)  # torch.compile would take it for the model


class _Mirror(type):
    """A metaclass that forwards the setting and deleting of a facade class's attributes to the class behind it."""

    def __setattr__(cls, name: str, value: Any) -> None:
        base = vars(cls).get("_mirrored")
        setattr(base, name, value) if base else super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        base = vars(cls).get("_mirrored")
        delattr(base, name) if base else super().__delattr__(name)


def facade_class(mixin: type, base: Any, forward: Any, slots: tuple[str, ...], **members: Any) -> Any:
    """Return a facade class that derives from `mixin` and `base`, and has the given `forward`.

    It has the name of `base`. Calling the class makes a plain `base`, which is what slicing a Sequential needs.
    """
    with contextlib.suppress(TypeError, ValueError):
        forward.__signature__ = inspect.signature(base.forward)
    forward.__doc__ = getattr(base.forward, "__doc__", None)
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["__slots__"] = (*_OWN, "_behind", "_compiled_call_impl", "_patches", *slots)
    members |= {"forward": Patchable(forward), "__new__": lambda cls, *args, **kwargs: base(*args, **kwargs)}
    metaclass = _Mirror if type(base) is type else type("_Mirror", (_Mirror, type(base)), {})
    cls = metaclass(base.__name__, (mixin, base), members)
    cls._mirrored = base  # type: ignore[attr-defined]
    return cls
