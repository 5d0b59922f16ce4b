"""The plain tensors that stand for sharded parameters while the model's own Python runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class GatheredWeight(Tensor):
    """A gathered parameter. Ops treat it as a plain tensor, and a write through `.data` counts as a change of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _place: Any
    _parameter: Tensor

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        raise RuntimeError("The model's code changes a parameter in place, but it has only a gathered copy.")

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        return self._parameter.grad

    @grad.setter
    def grad(self, new: Tensor | None) -> None:
        self._parameter.grad = new


def as_gathered(tensor: Any, parameter: Tensor, place: Any) -> None:
    """Turn a tensor into a `GatheredWeight`, which passes for a parameter. `gathered_base` returns its `place`."""
    tensor.__class__ = GatheredWeight
    tensor._place, tensor._parameter, tensor._is_param = place, parameter, True


def gathered_base(tensor: Tensor) -> tuple[Tensor, Any]:
    """Return the base of a view (or the tensor itself), and the `place` that `as_gathered` gave that base.

    The place is None unless the base is a `GatheredWeight` and sizes, strides and offset alone recreate the view.
    """
    base = tensor if tensor._base is None else tensor._base
    is_plain = type(base) is GatheredWeight and base.dtype == tensor.dtype and not (tensor.is_conj() or tensor.is_neg())
    return base, base._place if is_plain else None  # type: ignore[attr-defined]


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return the innermost hooks that pack and unpack saved tensors, or None if torch reports none."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top(False) if top else None
