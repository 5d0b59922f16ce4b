"""Autocast in a portable capture: a model that is traced on the CPU for a GPU gets CUDA's policy.

No policy is written down here. Each op that has one is shown to CUDA's own autocast kernel with blank operands, and
the casts that this makes are repeated on the traced tensors. That happens under the dispatch key of a device that torch
no longer runs on, so the ops inside composite ones are reached too.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from compat.patching import setting

_SPARE_DEVICE, _SPARE_KEY = "ipu", DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_ONE_DEVICE = ("cpu", "cuda")  # a traced model sees the first as its tensors' device, and may name the second
_CPU_KEY, _CUDA_KEY = DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA  # type: ignore[attr-defined]
_libraries: dict[str, torch.library.Library] = {}
_local = threading.local()


def autocast_dtype(*device_types: str) -> torch.dtype | None:
    """Return the autocast dtype of the first of these device types for which autocast is on, or None."""
    return next((torch.get_autocast_dtype(kind) for kind in device_types if torch.is_autocast_enabled(kind)), None)


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()  # type: ignore[return-value]


class _Reached(Exception):
    """An exception that carries the call that autocast's kernel passed on."""


class _OnCuda(Tensor):
    """A CUDA tensor without data that stands for `source`, cast to this tensor's dtype."""

    source: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: Tensor, dtype: torch.dtype) -> _OnCuda:  # type: ignore[misc]
        blank = Tensor._make_wrapper_subclass(cls, (1,) * source.ndim, dtype=dtype, device=torch.device("cuda"))
        blank.source = source
        return blank

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.to.dtype:
            return _OnCuda(args[0].source, args[1])
        raise _Reached(op, args, kwargs or {})


def _as_on_cuda(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Return the op, its arguments and its keywords as they are after CUDA's autocast."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
        blanks, named = tree_map_only(Tensor, lambda tensor: _OnCuda(tensor, tensor.dtype), (args, kwargs))
        try:
            op._op(*blanks, **named)
        except _Reached as reached:
            op, args, kwargs = reached.args
    return op, *tree_map_only(_OnCuda, lambda blank: blank.source.to(blank.dtype), (args, kwargs))


def _has_cuda_policy(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _CUDA_KEY)


def _cast_and_call(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_CPU_KEY)):
        if not _has_cuda_policy(op):  # the ops inside it still may
            return op.redispatch(keys.remove(_SPARE_KEY).remove(_CPU_KEY), *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_SPARE_KEY)):
            op, args, kwargs = _as_on_cuda(op, args, kwargs)
            return op(*args, **kwargs)


def _register_kernels() -> None:
    """Register our autocast kernel for each op that the CPU or CUDA autocasts, including the user's own ops."""
    if not _libraries:
        _libraries["_"] = torch.library.Library("_", "IMPL")
        _libraries["_"].fallback(torch.library.fallthrough_kernel, _SPARE_KEY.name)
    ours, *theirs = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key.name))
        for key in (_SPARE_KEY, _CPU_KEY, _CUDA_KEY)
    )
    for name in set().union(*theirs) - ours:
        namespace, _, short = name.partition("::")
        packet, _, overload = short.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        if namespace not in _libraries:
            _libraries[namespace] = torch.library.Library(namespace, "IMPL")
        _libraries[namespace].impl(op, functools.partial(_cast_and_call, op), _SPARE_KEY.name, with_keyset=True)


def _is_emulating() -> bool:
    return getattr(_local, "emulating", False)


def _follow(device_type: str) -> None:
    """Copy the autocast state of `device_type` to both the CPU and CUDA, and turn our kernels on or off with it."""
    if not (_is_emulating() and device_type in _ONE_DEVICE):
        return
    enabled, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    if enabled:
        _register_kernels()
    for kind in (*_ONE_DEVICE, _SPARE_DEVICE):
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)


def follow_flags() -> None:
    """Update the emulation after a model has set autocast's flags directly, without `torch.autocast`."""
    if _is_emulating():
        for kind in _ONE_DEVICE:
            if torch.is_autocast_enabled(kind) != torch.is_autocast_enabled(_SPARE_DEVICE):
                return _follow(kind)


def cast_like(op: Any, *args: Any) -> tuple[Any, ...]:
    """Return the leading arguments of `op` as autocast would cast them, for a call that a capture replaces."""
    if _is_emulating() and torch.is_autocast_enabled("cuda") and _has_cuda_policy(op):
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_SPARE_KEY).add(_CPU_KEY)):
            cast = _as_on_cuda(op, args, {})[1]
        return *cast, *args[len(cast) :]  # the dispatcher drops trailing defaults
    return args


def admit(higher_order_op: Any) -> None:
    """Let a higher-order op fall through our autocast dispatch key.

    These ops are dispatched in Python, where a key has no fallback.
    """
    if _is_emulating():
        higher_order_op.fallthrough(_SPARE_KEY)


@contextlib.contextmanager
def cuda_autocast() -> Iterator[None]:
    """Make this thread's `torch.autocast`, for the CPU or for CUDA, follow CUDA's policy, with or without a GPU."""
    mode = torch.amp.autocast_mode
    create, enter, leave, cast = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__, mode._cast

    def created(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **named: Any) -> None:
        ours = _is_emulating() and device_type in _ONE_DEVICE
        create(self, device_type, dtype, enabled and not ours, *rest, **named)  # it would check this machine's devices
        self._enabled = enabled if ours else self._enabled

    def following(method: Any) -> Any:
        def call(self: Any, *args: Any) -> Any:
            result = method(self, *args)
            _follow(self.device)
            return result

        return call

    def cast_inputs(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        """Cast the inputs of a `torch.amp.custom_fwd` function, treating CPU tensors as CUDA's while emulating."""
        return cast(value, "cpu" if _is_emulating() and device_type == "cuda" else device_type, dtype)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _local, "emulating", _is_emulating())
        _local.emulating = True
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        _follow("cuda")
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_SPARE_KEY))
        stack.enter_context(setting(torch.autocast, "__init__", created))
        stack.enter_context(setting(torch.autocast, "__enter__", following(enter)))
        stack.enter_context(setting(torch.autocast, "__exit__", following(leave)))
        stack.enter_context(setting(mode, "_cast", cast_inputs))
        yield
