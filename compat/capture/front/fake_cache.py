"""Keep what a capture records independent of what the process has traced before."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


def keep_cache_apart(mode: FakeTensorMode) -> None:
    """Make `mode` reuse only the results that a capture worked out with the same kernels.

    All fake modes of a process share one cache, whose key does not say whether the Python dispatcher was on. Its
    kernels give some results other strides than the C++ ones do, so a rank that had compiled or captured something else
    would record another graph than its peers.
    """
    vars(mode)["_cache_key"] = MethodType(_cache_key, mode)


def _cache_key(mode: FakeTensorMode, state: Any, func: Any, args: Any, kwargs: Any) -> Any:
    in_python = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher)
    return FakeTensorMode._cache_key(mode, state, func, args, {**kwargs, "captured in Python": in_python})
