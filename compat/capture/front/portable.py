"""The calls that a portable capture replaces, so that its graph is the same on every device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat.eager.autocast import cast_like
from compat.kernels.backends import requested_backends
from compat.ops.neutral import ops

aten = torch.ops.aten


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled("cpu") and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"Attention needs one dtype, but got {query.dtype}, {key.dtype} and {value.dtype}.")
    torch._check(query.shape[-1] == key.shape[-1], lambda: "Attention's query and key differ in their last size.")
    torch._check(key.shape[-2] == value.shape[-2], lambda: "Attention's key and value differ in length.")

    rank = max(x.dim() for x in (query, key, value))
    q, k, v, mask = (_with_rank(x, rank) for x in (query, key, value, attn_mask))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    if enable_gqa:
        heads, kv_heads = q.shape[-3], max(k.shape[-3], v.shape[-3])
        torch._check(heads % kv_heads == 0, lambda: "Attention's key heads must divide its query heads.")
    else:
        (kv_heads,) = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
        (heads,) = torch.broadcast_shapes(q.shape[-3:-2], (kv_heads,))
    q, k, v = _batched(q, batch, heads), _batched(k, batch, kv_heads), _batched(v, batch, kv_heads)
    if mask is not None:
        if len(batch) > 1:
            shared = all(size == 1 for size in mask.shape[:-3])
            mask = _batched(mask, mask.shape[:-3] if shared else batch, mask.shape[-3])
        for size, full in zip(mask.shape, (*q.shape[:3], k.shape[2]), strict=True):
            if size != 1:
                torch._check(size == full, lambda: "Attention's mask does not broadcast to its scores.")
    scale = None if scale is None else float(scale)
    out, _ = ops.attention(q, k, v, mask, float(dropout_p), bool(is_causal), scale, requested_backends())
    if rank < 4:
        return out.squeeze(1) if rank == 3 else out.squeeze((0, 1))
    return out if rank == 4 else out.unflatten(0, batch)


def _with_rank(x: Any, rank: int) -> Any:
    """Return `x` with at least `rank` and at least four dimensions. 3-D attention becomes a batch with one head."""
    if x is None:
        return None
    while x.dim() < rank:
        x = x.unsqueeze(0)
    while x.dim() < 4:
        x = x.unsqueeze(-3)
    return x


def _batched(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    if x.shape[:-2] != (*batch, heads):
        x = x.expand(*batch, heads, -1, -1)
    return x.flatten(0, -4)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1):
        return F.dropout(input, p, training, inplace)
    out, _ = torch.native_dropout(input, p, True)
    return input.copy_(out) if inplace else out


def _aten_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return _dropout(input, p, train)


def _aten_dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    return _dropout(input, p, train, inplace=True)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if input.is_complex():  # the neutral op's backward is that of real numbers
        return torch.rms_norm(input, normalized_shape, weight, eps)
    input, _, weight = cast_like(aten.rms_norm.default, input, normalized_shape, weight)
    count = len(normalized_shape)
    if tuple(input.shape[-count:]) != tuple(normalized_shape):
        raise RuntimeError(f"rms_norm over {tuple(normalized_shape)} got an input of shape {tuple(input.shape)}.")
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    out, _ = ops.rms_norm(input.flatten(-count), None if weight is None else weight.flatten(), eps)
    return out if count == 1 else out.unflatten(-1, normalized_shape)


def _stay_on_cpu(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor


def _with_aten(kernel: Callable[..., Any], op: Any, *functions: Any) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys((op, op.default, *functions), kernel)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **_with_aten(_attention, aten.scaled_dot_product_attention, F.scaled_dot_product_attention),
    **_with_aten(_rms_norm, aten.rms_norm, torch.rms_norm, F.rms_norm),
    **_with_aten(_aten_dropout, aten.dropout, torch.dropout),
    **_with_aten(_aten_dropout_, aten.dropout_, torch.dropout_),
    F.dropout: _dropout,
    Tensor.cuda: _stay_on_cpu,
}
