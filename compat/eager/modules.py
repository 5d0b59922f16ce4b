"""Where an `nn.Module` keeps its state, and the hooks that torch gives no public name."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

Place = tuple[dict[str, Any], str]  # a module's table of parameters or buffers, and a key in it


class PartCall:
    """Stands in for a submodule's call, where no capture sees it. `through(module, call, args, kwargs)` makes it."""

    def __init__(self, module: nn.Module, through: Callable[..., Any]) -> None:
        self._module, self._through = weakref.ref(module), weakref.WeakMethod(through)  # so that no cycle holds shards

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, through = self._module(), self._through()
        assert module is not None
        if through is None or torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)
        return through(module, module._call_impl, args, kwargs)


def intercept_parts(model: nn.Module, through: Callable[..., Any]) -> None:
    if isinstance(vars(model).get("_compiled_call_impl"), PartCall):  # it was a part of another model
        del vars(model)["_compiled_call_impl"]
    for module in list(model.modules())[1:]:
        present = vars(module).get("_compiled_call_impl")
        if present is None or (isinstance(present, PartCall) and present._through() != through):
            vars(module)["_compiled_call_impl"] = PartCall(module, through)


class _Lending(dict[str, Any]):
    lend: Callable[[Any, FrameType], Any]

    def __getitem__(self, name: str) -> Any:
        return self.lend(super().__getitem__(name), sys._getframe(1).f_back or sys._getframe(1))


@contextlib.contextmanager
def lending(modules: Iterable[nn.Module], lend: Callable[[Any, FrameType], Any]) -> Iterator[None]:
    """Reading a parameter or a buffer as an attribute gives `lend(tensor, the frame that reads it)`."""
    swapped = []
    for module in modules:
        for name in ("_parameters", "_buffers"):
            if isinstance(table := vars(module)[name], dict) and table:
                vars(module)[name] = stand_in = _Lending(table)
                stand_in.lend = lend
                swapped.append((vars(module), name, table, stand_in))
    try:
        yield
    finally:
        for attributes, name, table, stand_in in swapped:
            attributes[name] = table
            table.clear()
            table.update(stand_in.items())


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
    """Run the initialisation that the module's constructor ran, if it has one apart."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        reset()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `module`."""
    return getattr(module, "_orig_mod", module)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's own attributes, without its parameters, buffers, submodules and compiled call."""
    tables = ("_parameters", "_buffers", "_modules", "_compiled_call_impl")
    return {name: value for name, value in vars(module).items() if name not in tables}
