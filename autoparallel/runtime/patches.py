"""Make the methods that a user sets on an instance act on the parallel module, and not on the model behind it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from autoparallel.runtime.state.rebinding import FUNCTIONS, Rebinder
from compat.eager.facade import Facade
from compat.python.references import find_reachable


def bound_to_module(module: Facade, name: str) -> Any:
    """Return one of the model's methods, changed so that its calls of the model are calls of `module`."""
    return Rebinder({id(module._behind): module})(getattr(module._behind, name))


def patched_names(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the functions that were set on the model itself."""
    return tuple(name for name, value in vars(model).items() if isinstance(value, FUNCTIONS))


def patched_method(name: str) -> property:
    """Return the property through which a parallel module offers a function that was set on the model itself."""
    return property(
        lambda module: bound_to_module(module, name),
        lambda module, value: setattr(module._behind, name, value),
        lambda module: delattr(module._behind, name),
    )


def as_patch(module: Facade, name: str, ours: Callable[..., Any], patch: Any) -> Any:
    """Return what `module.name` is after `module.name = patch`, where `ours` is the method that runs in parallel.

    A patch that calls `ours` is a wrapper, and runs around it. Any other replaces the model's method for `ours`.
    """
    if any(True for _ in find_reachable(patch, lambda value: value is ours)):
        return patch
    replacement = Rebinder({id(module): module._behind})(patch)

    @functools.wraps(getattr(patch, "__func__", ours), updated=())
    def replaced(module: Facade, /, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(module)
        before = {name: attributes[name]} if name in attributes else {}
        attributes[name] = replacement
        try:
            return ours(module, *args, **kwargs)
        finally:
            del attributes[name]
            attributes.update(before)

    return types.MethodType(replaced, module)
