"""Attention, by the fused kernel that torch would pick for its tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from compat.ops import call_arguments

aten = torch.ops.aten
Tensor = torch.Tensor
_BIAS_ALIGNMENT = 16
_FLASH_ALIGNMENT = 8


def _cpu_groups_queries() -> bool:
    """Whether the CPU's kernel takes fewer key heads than query heads. An older one would read past the keys."""
    try:
        q, k = (torch.zeros(1, heads, 1, 1, dtype=torch.float32, device="cpu") for heads in (4, 2))
        return bool(torch._fused_sdp_choice(q, k, k, enable_gqa=True) == SDPBackend.FLASH_ATTENTION.value)
    except (AttributeError, RuntimeError, TypeError):
        return False


_NEED_REPEATED_HEADS = ("efficient", "math") if _cpu_groups_queries() else ("cpu", "efficient", "math")


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """With dense rows: torch 2.6's CPU kernel reads any mask as if it had them."""
    if mask is None or mask.dtype != torch.bool:
        return mask if mask is None else _rows_dense(mask.to(dtype))
    return mask.new_zeros(mask.shape, dtype=dtype).masked_fill_(~mask, -math.inf)


def _rows_dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _sum_heads(gradient: Tensor, heads: int) -> Tensor:
    return gradient if gradient.shape[1] == heads else gradient.unflatten(1, (heads, -1)).sum(2)


def _aligned_bias(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if bias is None:
        return None
    keys = k.shape[2]
    padded = F.pad(bias.expand(*bias.shape[:3], keys), (0, -keys % _BIAS_ALIGNMENT))
    return padded[..., :keys].expand(*q.shape[:3], keys)


def _choose(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, p: float, causal: bool, scale: float | None) -> str:
    if q.device.type == "cpu":
        return "cpu" if p == 0 and q.shape[3] == v.shape[3] else "math"
    if q.device.type != "cuda":
        return "math"
    # The choice depends on whether there will be a backward pass.
    q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    with torch.enable_grad():
        grouped = q.shape[1] != k.shape[1]
        choice = torch._fused_sdp_choice(q, k, v, bias, p, causal, scale=scale, enable_gqa=grouped)
        if choice == SDPBackend.MATH.value and grouped:
            k, v = (tensor[:, :1].expand(-1, q.shape[1], -1, -1) for tensor in (k, v))
            efficient = torch._fused_sdp_choice(q, k, v, bias, p, causal, scale=scale) != SDPBackend.MATH.value
            return "efficient" if efficient else "math"
    if choice == SDPBackend.FLASH_ATTENTION.value and q.shape[3] % _FLASH_ALIGNMENT == 0:
        return "flash"
    if choice == SDPBackend.CUDNN_ATTENTION.value and bias is None:
        return "cudnn"
    aligned = q.shape[3] % _FLASH_ALIGNMENT == v.shape[3] % _FLASH_ALIGNMENT == 0
    return "efficient" if choice != SDPBackend.MATH.value and aligned else "math"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    kernel: str | None = None,
) -> tuple[Tensor, tuple[Any, ...]]:
    """The output, and what `attention_backward` takes as `lse`: the kernel's name and its own state."""
    q, k, v, bias = _rows_dense(q), _rows_dense(k), _rows_dense(v), _additive(mask, q.dtype)
    kernel = kernel or _choose(q, k, v, bias, dropout_p, is_causal, scale)
    if kernel in _NEED_REPEATED_HEADS:
        k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])
    if kernel == "cpu":
        out, *state = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif kernel == "flash":
        out, *state, _ = aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)
    elif kernel == "cudnn":
        out, *state, _ = aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, dropout_p, is_causal, scale=scale
        )
    elif kernel == "efficient":
        bias = _aligned_bias(bias, q, k)
        out, *state = aten._scaled_dot_product_efficient_attention(
            q, k, v, bias, True, dropout_p, is_causal, scale=scale
        )
    else:
        weights, state = _weights(q, k, bias, is_causal, scale), [None]
        if dropout_p:
            weights, state[0] = aten.native_dropout(weights, dropout_p, True)
        out = (weights @ v.to(weights.dtype)).to(q.dtype)
    return out, (kernel, *state)


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: tuple[Any, ...],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    mask_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernel, *state = lse
    grad, q, k, v, out = map(_rows_dense, (grad, q, k, v, out))
    heads, bias, grad_bias = k.shape[1], _additive(mask, q.dtype), None
    if kernel == "cpu" and mask_grad:
        kernel = "math"
    if kernel in _NEED_REPEATED_HEADS:
        k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])
    if kernel == "cpu":
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, state[0], 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif kernel == "flash":
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, *state[:5], dropout_p, is_causal, *state[5:], scale=scale
        )
    elif kernel == "cudnn":
        grad = grad if grad.stride() == out.stride() else torch.empty_like(out).copy_(grad)
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            grad, q, k, v, out, state[0], *state[5:], None, *state[1:5], dropout_p, is_causal, scale=scale
        )
    elif kernel == "efficient":
        wanted = [True, True, True, mask_grad]
        dq, dk, dv, grad_bias = aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, _aligned_bias(bias, q, k), out, *state, dropout_p, wanted, is_causal, scale=scale
        )
    else:
        kept = state[0] if dropout_p else None
        dq, dk, dv, grad_bias = _math_backward(grad, q, k, v, bias, kept, dropout_p, is_causal, scale)
    wants_mask = mask_grad and mask is not None and grad_bias is not None
    grad_mask = grad_bias.sum_to_size(mask.shape).to(mask.dtype) if wants_mask else q.new_zeros(0)  # type: ignore[union-attr]
    return dq.to(q.dtype), _sum_heads(dk, heads).to(q.dtype), _sum_heads(dv, heads).to(q.dtype), grad_mask


def call_with_dense_rows(op: Any, args: Mapping[str, Any]) -> Any:
    """One of torch's own attention kernels, on shards that may have any strides."""
    tensors = {name: arg for name, arg in args.items() if isinstance(arg, Tensor)}
    dense = {name: _rows_dense(arg) for name, arg in tensors.items() if arg.ndim == 4 or name == "attn_mask"}
    positional, keywords = call_arguments(op, {**args, **dense})
    return op(*positional, **keywords)


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) * _scale(q, scale)) @ k.to(wide).mT
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu_(1), -math.inf)
    return aten._safe_softmax(scores, -1)


def _math_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    kept: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    weights = _weights(q, k, bias, is_causal, scale)
    grad, q, k, v = (tensor.to(weights.dtype) for tensor in (grad, q, k, v))
    grad_weights, dropped = grad @ v.mT, weights
    if kept is not None:
        gain = kept.to(weights.dtype) * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
        grad_weights, dropped = grad_weights * gain, weights * gain
    grad_scores = aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
    factor = _scale(q, scale)
    return grad_scores @ k * factor, grad_scores.mT @ q * factor, dropped.mT @ grad, grad_scores


def flex_attention_backward(*args: Any) -> Any:
    """The op of that name. Its eager kernel gives a captured tensor a gradient only if it requires one."""
    *leading, in_score, in_mask = args
    gradients = leading[8].graph.find_nodes(op="output")[0].args[0][5:]  # after the score's and the four indices'
    pairs = zip(in_score, gradients, strict=True)
    captured = [x if gradient is None else x.detach().requires_grad_() for x, gradient in pairs]
    with torch.no_grad():
        return torch.ops.higher_order.flex_attention_backward(*leading, tuple(captured), in_mask)
