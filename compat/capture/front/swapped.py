"""Replace a model's parameters and buffers with other tensors for one run of forward."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from compat.errors import UnsupportedError


def attribute_names(model: nn.Module) -> dict[int, str]:
    """Return the dotted name of each plain tensor attribute of the model, by the tensor's id."""
    return {
        id(value): _join(path, name)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }


class SwappedState:
    """Replaces a model's parameters and buffers until `end`. `replacements` is keyed by the originals' ids."""

    def __init__(self, model: nn.Module, replacements: dict[int, torch.Tensor]) -> None:
        self._replacements = replacements
        self._tables: list[tuple[str, bool, Any, dict[str, Any]]] = [
            (path, table is module._parameters, table, dict(table.items()))
            for path, module in model.named_modules()
            for table in (module._parameters, module._buffers)
        ]
        for _, _, table, originals in self._tables:
            for name, tensor in originals.items():
                table[name] = replacements.get(id(tensor), tensor)

    def end(self) -> None:
        for _, _, table, originals in self._tables:
            if isinstance(table, dict):  # a scripted module's table is not a dict
                table.clear()
            for name, tensor in originals.items():
                table[name] = tensor

    def rebound_buffers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return the swapped-in tensor and the new value of each buffer that forward assigned to."""
        rebound = []
        for path, holds_parameters, table, originals in self._tables:
            for name, new in table.items():
                old = self._replacements.get(id(originals.get(name)))
                if new is old:
                    continue
                if holds_parameters:
                    raise UnsupportedError(
                        f"forward assigns the parameter {_join(path, name)}", "Create parameters before capture."
                    )
                if old is None or new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                    raise UnsupportedError(
                        f"forward gives the buffer {_join(path, name)} another shape or dtype, or creates it",
                        "Register it with its final shape and dtype; one eager forward before capture may do so.",
                    )
                rebound.append((old, new))
        return rebound


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
