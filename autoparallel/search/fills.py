"""Read the user's `pad` argument."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from autoparallel.ir.names import input_names
from compat import JointGraph


class Fills:
    """The value to pad each input with. An argument's name or position stands for all the tensors in it."""

    def __init__(self, pad: Any, model: nn.Module, joint: JointGraph) -> None:
        if not isinstance(pad, Mapping) or not all(isinstance(value, numbers.Real) for value in pad.values()):
            raise TypeError(f'pad must give a number for each input to pad, as in {{"labels": -100}}, not {pad!r}.')
        parameters = inspect.signature(model.forward).parameters
        positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        spellings = {name: {name, f"args[{at}]"} for at, name in enumerate(positional)}
        self._values: dict[str, Any] = {}
        for key, value in pad.items():
            name = dict(enumerate(positional)).get(key, f"args[{key}]") if type(key) is int else key
            self._values |= dict.fromkeys(spellings.get(name, {name}), value)
        sample = {name: x for name, x in zip(input_names(joint), joint.input_leaves, strict=True) if torch.is_tensor(x)}
        known = {*parameters, *(key for name in sample for key in _keys(name))}
        is_open = any(each.kind == each.VAR_KEYWORD for each in parameters.values()) and any(map(self.has, sample))
        for key in () if is_open else self._values:
            if key not in known and key not in {f"args[{at}]" for at in range(len(positional))}:
                raise ValueError(f"pad names {key}, which is no argument of forward. The inputs are {list(sample)}.")

    def of(self, name: str) -> Any:
        return next((self._values[key] for key in _keys(name) if key in self._values), None)

    def by_leaf(self, joint: JointGraph) -> list[dict[int, Any]]:
        """Return the one set of fill values that the user has given, by the leaves of a capture."""
        return [{at: self.of(name) for at, name in enumerate(input_names(joint)) if self.has(name)}]

    def has(self, name: str) -> bool:
        return self.of(name) is not None


def _keys(name: str) -> list[str]:
    """Return the keys of `pad` that can name an input leaf: its full name, its last key, and its argument's name."""
    root = name[: name.index("]") + 1] if name.startswith("args[") else name.replace(".", "[").partition("[")[0]
    return [name, name.rpartition("['")[2].removesuffix("']").rpartition(".")[2], root]
