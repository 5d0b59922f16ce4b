"""Let fake CPU tensors accept every call that is valid on some device."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from compat.ops import is_operator


def _blank(like: Tensor, device: str) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def accept_any_device(mode: FakeTensorMode) -> None:
    """Make `mode` use the meta kernel for a call that only the CPU refuses, such as `histc` of integers.

    This patches the instance. A subclass would not work, because `cond` and flex attention look up what to do by the
    mode's exact type.
    """
    vars(mode)["dispatch"] = MethodType(_dispatch, mode)


def _dispatch(mode: FakeTensorMode, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    try:
        return FakeTensorMode.dispatch(mode, func, types, args, kwargs or {})
    except (RuntimeError, AssertionError) as refusal:
        # Subclasses of these errors report data-dependent sizes or numbers, which the meta kernel would guess.
        ordinary = type(refusal) in (RuntimeError, NotImplementedError, AssertionError)
        if not (ordinary and is_operator(func)) or func.is_view or func._schema.is_mutable:
            raise
        try:
            with _disable_current_modes():
                args, kwargs = tree_map_only(Tensor, lambda tensor: _blank(tensor, "meta"), (args, kwargs or {}))
                results = func(*args, **kwargs)
        except Exception:
            raise refusal from None
    with mode:
        return tree_map_only(Tensor, lambda result: _blank(result, "cpu"), results)
