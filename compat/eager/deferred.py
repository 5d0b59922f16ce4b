"""A tensor whose values are fetched when an op first needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """A tensor that calls `fetch` for its values when an op first needs them.

    Autograd treats it as any other tensor. Every op on it returns plain tensors.
    """

    fetch: Callable[[], Tensor]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], like: Tensor, fetch: Callable[[], Tensor]) -> Deferred:
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        tensor.fetch = functools.cache(fetch)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.fetch(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().numpy(force=force)
