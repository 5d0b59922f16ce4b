"""Tensors that a model uses but that are neither its parameters, its buffers nor its inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from compat.errors import UnsupportedError


def require_dense(tensor: torch.Tensor, name: str) -> None:
    """Raise for a sparse tensor, whose layout a trace would drop, and its gradient with it."""
    if tensor.layout != torch.strided:
        raise UnsupportedError(
            f"{name} has the layout {tensor.layout}, and only dense tensors can be captured",
            "Use a dense tensor, or keep the indices and the values as two tensors and use index_add.",
            final=True,
        )


def wrapped_tensors(tensor: Any) -> list[torch.Tensor]:
    """Return the tensors inside a wrapper subclass, or none for any other tensor."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return []
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [each for each in inner if isinstance(each, torch.Tensor)]


class Constants:
    """Gives the tracer a usable tensor for each constant, and finds the original and its name afterwards."""

    def __init__(self, fake_mode: Any, names: dict[int, str], portable: bool) -> None:
        self._fake_mode, self._names, self._portable = fake_mode, names, portable
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def is_traced(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor):
            return tensor.fake_mode in (self._fake_mode, active_fake_mode())
        if inner := wrapped_tensors(tensor):  # forward has wrapped its own values, as torchao's float8 layers do
            return any(map(self.is_traced, inner))
        return hasattr(tensor, "from_functional") or torch._C._functorch.is_functorch_wrapped_tensor(tensor)

    def was_used(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._stand_ins

    def used(self) -> list[torch.Tensor]:
        return list(self._originals.values())

    def is_stand_in(self, value: Any) -> bool:
        return id(value) in self._originals

    def refuse_write(self, tensor: torch.Tensor) -> None:
        if not self.is_traced(tensor):
            raise UnsupportedError(
                f"forward mutates {self._names.get(id(tensor), 'a tensor')}, which is neither a buffer nor an input",
                "Make that tensor a buffer with register_buffer.",
            )

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"forward uses {self._names.get(id(tensor), 'a tensor')}, which requires a gradient but is neither a "
                "registered parameter nor an input",
                "Register it (nn.Parameter, nn.ParameterList, nn.ModuleList), or detach it outside forward.",
            )
        if not self.was_used(tensor):
            require_dense(tensor, self._names.get(id(tensor), "a tensor"))
            stand_in = tensor
            unusable = tensor.is_meta or tensor.requires_grad or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
            if unusable or (self._portable and not tensor.is_cpu):
                device = "cpu" if self._portable or tensor.is_meta else tensor.device
                with _disable_current_modes(), self._fake_mode:
                    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            self._stand_ins[id(tensor)] = stand_in
            self._originals[id(stand_in)] = tensor
        return self._stand_ins[id(tensor)]

    def number(self, kind: type) -> tuple[torch.Tensor, Any]:
        """Return a new scalar constant that has no value yet, and the symbol that the graph reads from it."""
        with torch._C.DisableTorchFunction():
            with _disable_current_modes():
                source = torch.empty((), dtype=torch.float64 if issubclass(kind, float) else torch.int64, device="meta")
            return source, self.stand_in(source).clone().item()  # a tracer does not record a constant's own item()

    def original(self, traced: torch.Tensor) -> tuple[str | None, torch.Tensor]:
        """Return the attribute name (or None) and the original of a tensor that the tracer embedded in its graph."""
        tensor = self._originals.get(id(traced), traced)
        return self._names.get(id(tensor)), tensor
