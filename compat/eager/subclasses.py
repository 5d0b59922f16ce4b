"""Helpers that a tensor subclass needs in order to behave like a plain tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library import simple_registry

_C: Any = torch._C
_MATH_BITS = _C.DispatchKeySet(_C.DispatchKey.Conjugate) | _C.DispatchKeySet(_C.DispatchKey.Negative)


def insist_on_dispatch(cls: Any) -> None:
    """Make every op that exists so far call the `__torch_dispatch__` of `cls`.

    Some torch releases, such as 2.10, dispatch every subclass of DTensor in C++ instead. All of them look for a
    registered rule first.
    """
    rule = cls.__torch_dispatch__.__func__
    for name in _C._dispatch_get_all_op_names():
        simple_registry.singleton.find(name).torch_dispatch_rules.register(cls, rule)


def with_math_bits() -> Any:
    """Return a context in which lazy conjugates and negations count. `__torch_dispatch__` runs with them ignored."""
    return _C._ForceDispatchKeyGuard(
        _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set() - _MATH_BITS
    )


def counting_changes() -> Any:
    """Return a context in which a view shares its base's version counter, as it does outside `__torch_dispatch__`."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)


def is_composite(op: Any) -> bool:
    """Return whether `op` is defined by other ops. Such an op reaches a subclass only under `inference_mode`."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def change_watcher(tensor: Tensor, expected: int = 0) -> Callable[[], bool]:
    """Return a function that tells whether `tensor` or a view is changed in place more than `expected` times."""
    if tensor.is_inference():  # torch does not count its changes
        return lambda: False
    version = tensor._version + expected
    return lambda: tensor._version > version


def like_a_view_of(base: Tensor) -> Any:
    """Return a context in which to wrap a view of `base`. Torch wants both or neither to be inference tensors."""
    return _C._InferenceMode(base.is_inference())
