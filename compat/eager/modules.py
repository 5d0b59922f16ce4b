"""Access the tables in which an `nn.Module` keeps its state, and the hooks that have no public API."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from compat.compile.pieces import Compiler, untraced
from compat.distributed.dtensors import shards_of

Place = tuple[dict[str, Any], str]  # a module's table of parameters or buffers, and a key in it


class PartCall:
    """Replaces a submodule's call with `through(module, call, args, kwargs)`, except in a capture or a compilation."""

    def __init__(self, module: nn.Module, through: Callable[..., Any]) -> None:
        self._module, self._through = weakref.ref(module), weakref.WeakMethod(through)  # so that no cycle holds shards

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, through = self._module(), self._through()
        assert module is not None
        if through is None or torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)
        return through(module, module._call_impl, args, kwargs)


class _UntracedCall:
    """Replaces a module's call like `PartCall`, but stays plain Python under `torch.compile`.

    It passes the compiler to `through` as one more argument.
    """

    def __init__(self, module: nn.Module, through: Callable[..., Any]) -> None:
        self._module, self._through = module, through

    def _call(self, compiler: Compiler | None, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._module._call_impl(*args, **kwargs)
        return self._through(self._module, self._module._call_impl, args, kwargs, compiler)

    __call__ = untraced(_call)


def intercept(module: nn.Module, through: Callable[..., Any]) -> None:
    """Send a module's calls to `through`, in place of what its `compile` method may have set up.

    Also make `to`, `float` and similar methods leave its parameters alone if they would change nothing.
    """
    vars(module)["_compiled_call_impl"] = _UntracedCall(module, through)
    if vars(module).get("_parameters") and type(module)._apply.__module__.startswith("torch."):
        vars(module)["_apply"] = MethodType(_apply, module)


def _apply(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Run `Module._apply`, but only on the submodules if the module's own tensors would stay as they are.

    Torch swaps each DTensor even then, which breaks in inference mode, and between a forward and its backward.
    """
    own = shards_of([*module.parameters(recurse=False), *module.buffers(recurse=False)])
    if torch.compiler.is_compiling() or any(convert(shard) is not shard for shard in own):
        return type(module)._apply(module, convert, recurse)
    for child in module.children() if recurse else ():
        child._apply(convert)
    return module


def stop_intercepting(module: nn.Module) -> None:
    """Undo `intercept` and `Tables.install`."""
    attributes = vars(module)
    attributes.pop("_compiled_call_impl", None)
    attributes.pop("_apply", None)
    attributes.update({name: dict(dict.items(table)) for name, table in attributes.items() if isinstance(table, Table)})


def interceptor_of(module: nn.Module) -> Callable[..., Any] | None:
    call = vars(module).get("_compiled_call_impl")
    return call._through if type(call) is _UntracedCall else None


def intercept_parts(model: nn.Module, through: Callable[..., Any]) -> None:
    if isinstance(vars(model).get("_compiled_call_impl"), PartCall):  # it was a part of another model
        del vars(model)["_compiled_call_impl"]
    for module in list(model.modules())[1:]:
        present = vars(module).get("_compiled_call_impl")
        if present is None or (isinstance(present, PartCall) and present._through() != through):
            vars(module)["_compiled_call_impl"] = PartCall(module, through)


class Table(dict[str, Any]):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(dict.items(self))


class Tables:
    """The tables in which a model's modules keep their parameters and buffers.

    After `intercept(True)`, reading a parameter or buffer as an attribute returns `read(tensor, frame)`, where `frame`
    is the one that reads it. At other times the tables act as plain dicts, and cost nothing.
    """

    def __init__(self, read: Callable[[Any, FrameType], Any]) -> None:
        self._class: Any = type("dict", (Table,), {})
        self._read = weakref.WeakMethod(read)  # so that no cycle holds shards
        self.is_intercepting = False

    def install(self, model: nn.Module) -> bool:
        """Replace the model's non-empty tables of parameters and buffers with ours. Return whether any was replaced."""
        has_replaced = False
        for attributes in map(vars, model.modules()):
            for name in ("_parameters", "_buffers"):
                if isinstance(table := attributes[name], dict) and table and type(table) is not self._class:
                    attributes[name] = self._class(dict.items(table))
                    has_replaced = True
        return has_replaced

    def intercept(self, is_on: bool) -> None:
        if is_on and not self.is_intercepting:
            read = self._read

            def intercepted(table: dict[str, Any], name: str) -> Any:
                value, method = dict.__getitem__(table, name), read()
                return method(value, sys._getframe(1).f_back or sys._getframe(1)) if method else value

            self._class.__getitem__ = intercepted
        elif self.is_intercepting and not is_on:
            del self._class.__getitem__
        self.is_intercepting = is_on


def place_of(model: nn.Module, name: str) -> Place:
    path, _, key = name.rpartition(".")
    owner = model.get_submodule(path)
    return (owner._parameters if key in owner._parameters else owner._buffers), key


def _tables(model: nn.Module) -> dict[tuple[str, str], Any]:
    modules = model.named_modules(remove_duplicate=False)
    names = ("_modules", "_parameters", "_buffers")
    return {(path, name): vars(module)[name] for path, module in modules for name in names}


def registration_order(model: nn.Module) -> dict[tuple[str, str], list[str]]:
    """Return the names of each module's submodules, parameters and buffers, in the order that it lists them."""
    return {place: [name for name, _ in table.items()] for place, table in _tables(model).items()}


def set_registration_order(model: nn.Module, order: dict[tuple[str, str], list[str]]) -> None:
    """Reorder the tables that hold the same names as in `order`, which `registration_order` has returned."""
    own = registration_order(model)
    for place, table in _tables(model).items():
        if (names := order.get(place, [])) != own[place] and sorted(names) == sorted(own[place]):
            for name in names:
                table[name] = table.pop(name)


def reset_parameters(module: nn.Module) -> None:
    """Call the module's `reset_parameters` or `_reset_parameters`, if it has one."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        reset()


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's own attributes, without its parameters, buffers, submodules and compiled call."""
    tables = ("_parameters", "_buffers", "_modules", "_compiled_call_impl")
    return {name: value for name, value in vars(module).items() if name not in tables}
