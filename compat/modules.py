"""Where an `nn.Module` keeps its state, and the hooks that torch gives no public name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from torch import nn

Place = tuple[dict[str, Any], str]  # a module's table of parameters or buffers, and a key in it


class StateView(nn.Module):
    """Has the very parameters, buffers and submodules of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(model)[name] for name in shared})
        self.training = model.training

    def _convert_state(self, convert: Callable[[], Any]) -> None:
        """`to`, `to_empty` and their like arrive here, also those of an enclosing module."""
        convert()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._convert_state(lambda: nn.Module._apply(self, fn, recurse))
        return self


def place_of(model: nn.Module, name: str) -> Place:
    path, _, key = name.rpartition(".")
    owner = model.get_submodule(path)
    return (owner._parameters if key in owner._parameters else owner._buffers), key


def reset_parameters(module: nn.Module) -> None:
    """Run the initialisation that the module's constructor ran, if it has one apart."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        reset()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `module`."""
    return getattr(module, "_orig_mod", module)
