"""A copy that stands in for a view. It raises wherever the difference would show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compat.eager.subclasses import is_composite, like_a_view_of, with_math_bits
from compat.ops import is_view, name_arguments
from compat.ops.writes import mapped, tensors_of, written_arguments


class ReadOnly(Tensor):
    """A tensor that raises `complaint` on a write to it or to a view of it, and on a read once `is_outdated()`.

    Autograd treats it as any other tensor. Every op except a view returns plain tensors.
    """

    _inner: Tensor
    _complaint: str
    _is_outdated: Callable[[], bool]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, values: Tensor, complaint: str, is_outdated: Callable[[], bool]) -> ReadOnly:
        geometry = values.shape, values.stride(), values.storage_offset()
        tensor: Any = Tensor._make_wrapper_subclass(cls, *geometry, dtype=values.dtype, device=values.device)
        tensor._inner, tensor._complaint, tensor._is_outdated = values, complaint, is_outdated
        return tensor

    def _read(self) -> Tensor:
        if self._is_outdated():
            raise RuntimeError(self._complaint)
        return self._inner

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        named = name_arguments(func, args, kwargs)
        for tensor in tensors_of([named.get(name) for name in written_arguments(func)]):
            if isinstance(tensor, ReadOnly):
                raise RuntimeError(tensor._complaint)
        if is_composite(func):
            return func.decompose(*args, **kwargs)  # it may or may not be a view

        def values_of(value: Any) -> Any:
            return mapped(lambda tensor: tensor._read() if isinstance(tensor, ReadOnly) else tensor, value)

        with with_math_bits():
            result = func(*values_of(args), **{name: values_of(value) for name, value in kwargs.items()})
        if not (is_view(func) and isinstance(base := args[0], ReadOnly)):
            return result
        with like_a_view_of(base):
            return mapped(lambda view: ReadOnly(view, base._complaint, base._is_outdated), result)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        raise RuntimeError(self._complaint)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())

    def __format__(self, format_spec: str) -> str:
        return format(self._read(), format_spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array
