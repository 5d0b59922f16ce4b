"""A tensor that stands for another, which is looked up or computed when something first reads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_PROPERTIES = "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_nested is_sparse itemsize"
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "is_complex", "__len__")),
    torch.is_floating_point,
}
_WATCHING_GRADIENTS = {Tensor.retain_grad, Tensor.register_hook}


class Pending(Tensor):
    """A tensor that every torch function replaces with the result of `fetch`, whose autograd history then counts.

    `fetch` is told whether the gradient at the tensor is asked for. A custom autograd function is no torch function:
    it gets the right values, and its gradient goes to this tensor's own history.
    """

    fetch: Callable[[bool], Tensor]

    @staticmethod
    def __new__(
        cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, fetch: Callable[[bool], Tensor]
    ) -> Pending:
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.fetch = fetch
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        watched = args[0] if func in _WATCHING_GRADIENTS else args[1] if func is torch.autograd.grad else ()
        for each in tree_leaves((watched, (kwargs or {}).get("inputs"))):
            if isinstance(each, Pending):
                each.fetch(True)
        args, kwargs = fetched((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Pending, lambda tensor: tensor.fetch(False).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch(False).__reduce_ex__(protocol)


def fetched(value: Any) -> Any:
    """Return a nested value with the real tensor in place of each `Pending` one."""
    return tree_map_only(Pending, lambda tensor: tensor.fetch(False), value)
