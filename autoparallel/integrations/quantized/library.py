"""What each library's way of quantising a linear layer must provide."""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import Tensor

from autoparallel.integrations.quantized.rows import Format


class Scheme(abc.ABC):
    """Converts between one class of quantised weight and its rows of bytes. It imports its library only when used."""

    package: str
    weight_class: str
    layer_class: str = ""  # the library's own layer, if its weight does not work in a plain `nn.Linear`

    @abc.abstractmethod
    def format_of(self, layer: Any) -> Format:
        """Return the format of the library's layer, or raise a `ValueError` that says what it has that is unknown."""

    @abc.abstractmethod
    def tensors_of(self, layer: Any, device: torch.device) -> list[Tensor]:
        """Return the codes and scales of the library's layer. One that is not yet quantised is so on `device`."""

    @abc.abstractmethod
    def quantize(self, values: Tensor, form: Format) -> list[Tensor]:
        """Return the codes and scales that the library gives a matrix."""

    @abc.abstractmethod
    def weight_for(self, layer: Any, tensors: list[Tensor], form: Format) -> Tensor:
        """Return the library's weight with these codes and scales, and give the layer the state that goes with it."""

    @abc.abstractmethod
    def dequantize(self, sections: list[Tensor], form: Format, dtype: torch.dtype) -> Tensor:
        """Return the values of some rows, rounded as the library rounds them. It may overwrite `sections`."""

    def release(self, layer: Any) -> None:  # noqa: B027
        """Drop the references to codes and scales that the layer holds beside its weight."""
