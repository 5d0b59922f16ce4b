"""Choose the attention kernel that torch would pick, among those that the model and the caller allow."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

FUSED = ("flash", "efficient", "cudnn")
WIDTH_UNIT = 8  # CUDA's kernels take heads whose width is a multiple of this

_BACKENDS = {
    "flash": (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.flash_sdp_enabled),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.backends.cuda.mem_efficient_sdp_enabled),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.backends.cuda.cudnn_sdp_enabled),
    "math": (SDPBackend.MATH, torch.backends.cuda.math_sdp_enabled),
}
_NAMES = {backend.value: name for name, (backend, _) in _BACKENDS.items()}
# This order starts with the math backend, so that any order that a model sets differs from it.
_UNSET_ORDER = [0, 3, 2, 1, 4]


def _enabled() -> list[str]:
    return [name for name, (_, is_enabled) in _BACKENDS.items() if is_enabled()]


def _only(names: Collection[str]) -> contextlib.AbstractContextManager[object]:
    return sdpa_kernel([_BACKENDS[name][0] for name in names])


def kernel_flags() -> tuple[bool, ...]:
    """Return the settings of torch on which the choice of an attention kernel depends."""
    return torch.are_deterministic_algorithms_enabled(), *[is_enabled() for _, is_enabled in _BACKENDS.values()]


@contextlib.contextmanager
def hearing_requests() -> Iterator[None]:
    """Suspend the caller's `sdpa_kernel` settings, so that `requested_backends` sees only the model's own."""
    order = torch._C._get_sdp_priority_order()
    torch._C._set_sdp_priority_order(_UNSET_ORDER)
    try:
        # With every backend, since the exit of a model's own `sdpa_kernel` restores the order of those that are on.
        with sdpa_kernel([backend for backend in SDPBackend.__members__.values() if backend != SDPBackend.ERROR]):
            yield
    finally:
        torch._C._set_sdp_priority_order(order)


def requested_backends() -> str:
    """Return the attention backends that `sdpa_kernel` has enabled, or an empty string if nothing was requested.

    The result looks like "flash math", or like "cudnn > flash" if their priority is set too.
    """
    enabled, order = _enabled(), torch._C._get_sdp_priority_order()
    if [number for number in order if number in _NAMES] != _UNSET_ORDER[:-1]:
        return " > ".join(_NAMES[number] for number in order if _NAMES.get(number) in enabled)
    return "" if len(enabled) == len(_BACKENDS) else " ".join(enabled)


def is_safe_for_cudnn(queries: int, keys: int, is_causal: bool, has_mask: bool) -> bool:
    """Return whether cuDNN runs attention of these lengths, and gets its gradients right for any values.

    It refuses one key. Its backward scores the padding of a half-filled block of 128 keys as 0, unless `is_causal`
    alone hides that, and then gives NaN where a logsumexp is below -88.7 (pytorch issue 196678). It gives such NaNs
    for a single query too (cudnn-frontend issue 1072).
    """
    hides_padding = is_causal and not has_mask and queries <= keys
    return min(queries, keys) > 1 and (keys % 128 != 64 or hides_padding)


def choose_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    device: torch.device,
    mask_grad: bool = False,
    backends: str = "",
    without: str = "",
) -> str:
    """Return the kernel for an attention call: one of `FUSED`, "cpu" or "math". Only shapes and dtypes count.

    Call it outside any trace: asked about fake tensors, torch always answers "math". Where no allowed kernel takes the
    call, another does, since a traced model may pass a mask that it leaves out in eager mode.
    """
    ask, request = _ASKERS.get(device.type), _Request(q, k, v, mask, dropout_p, is_causal, mask_grad, device)
    is_safe = is_safe_for_cudnn(q.shape[2], k.shape[2], is_causal, mask is not None)
    avoided = {without} if is_safe else {without, "cudnn"}
    tiers = [tier.split() for tier in backends.split(">")] if backends else [_enabled()]
    for allowed in (*tiers, _BACKENDS):
        if fused := ask and ask(request, {*allowed} - avoided):
            return fused
        if "math" in allowed:
            break
    return "math"


class _Request(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout_p: float
    is_causal: bool
    mask_grad: bool
    device: torch.device


def _ask_cpu(call: _Request, allowed: Collection[str]) -> str | None:
    return "cpu" if "flash" in allowed and call.dropout_p == 0 and call.q.shape[3] == call.v.shape[3] else None


def _ask_cuda(call: _Request, allowed: Collection[str]) -> str | None:
    """Return the fused CUDA kernel that torch picks among the `allowed` ones, or None.

    Torch is asked about tensors that are expanded from one real row, and require the gradients that backward will need.
    """
    q, k, v, mask, dropout_p, is_causal, mask_grad, device = call

    def like(*shape: int, requires_grad: bool = True) -> Tensor:
        return torch.empty(shape[-1], dtype=q.dtype, device=device, requires_grad=requires_grad).expand(shape)

    def padded(x: Tensor, heads: int) -> Tensor:
        return like(x.shape[0], heads, x.shape[2], x.shape[3] + -x.shape[3] % WIDTH_UNIT)

    with torch.inference_mode(False), torch.enable_grad(), _only({*allowed, "math"}):
        bias = None if mask is None else like(*mask.shape[:2], q.shape[2], k.shape[2], requires_grad=mask_grad)
        # The efficient kernel may refuse grouped queries, and is always given repeated keys.
        for heads in dict.fromkeys((k.shape[1], q.shape[1])):
            operands = padded(q, q.shape[1]), padded(k, heads), padded(v, heads)
            choice = torch._fused_sdp_choice(*operands, bias, dropout_p, is_causal, enable_gqa=heads != q.shape[1])
            if _NAMES.get(choice) in (FUSED if heads == k.shape[1] else ["efficient"]):
                return _NAMES[choice]
    return None


_ASKERS = {"cpu": _ask_cpu, "cuda": _ask_cuda}
