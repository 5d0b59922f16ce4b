"""Attention by a named kernel, on shards that are first brought to the layout that the kernel assumes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from compat.kernels.alignment import aligned_rows, dense_rows, packed, packed_in_order
from compat.kernels.backends import FUSED, WIDTH_UNIT, choose_attention
from compat.ops import call_arguments, operator_name

aten = torch.ops.aten
Tensor = torch.Tensor
_BIAS_UNIT = 16
_CUDNN_HIDDEN = -65504.0  # cuDNN gives NaN for an infinite bias
_HEADS_INSIDE = (0, 2, 1, 3)


def _cpu_groups_queries() -> bool:
    """Return whether the CPU's kernel takes fewer key heads than query heads. An older one reads past the keys."""
    try:
        q, k = (torch.zeros(1, heads, 1, 1, dtype=torch.float32, device="cpu") for heads in (4, 2))
        return bool(torch._fused_sdp_choice(q, k, k, enable_gqa=True) == SDPBackend.FLASH_ATTENTION.value)
    except (AttributeError, RuntimeError, TypeError):
        return False


_NEED_REPEATED_HEADS = ("efficient", "math") if _cpu_groups_queries() else ("cpu", "efficient", "math")


def _padded(kernel: str, x: Tensor) -> Tensor:
    """Pad the head dimension with zeros to a width that a fused kernel takes.

    The zeros change no score, and come out as zeros.
    """
    padding = -x.shape[3] % WIDTH_UNIT if kernel in FUSED else 0
    return F.pad(x, (0, padding)) if padding else x


def _operand(kernel: str, x: Tensor) -> Tensor:
    return aligned_rows(x) if kernel in FUSED else dense_rows(x)


def flash_operand(x: Tensor) -> Tensor:
    return _operand("flash", _padded("flash", x))


def _like_output(kernel: str, x: Tensor, q: Tensor) -> Tensor:
    """Return an output or its gradient in the layout that the kernel's forward gives its output.

    The backward kernels assume that layout, and do not read all the strides.
    """
    if kernel not in FUSED:
        return dense_rows(x)
    as_queries = [*sorted(range(3), key=q.stride, reverse=True), 3]
    return packed_in_order(x, as_queries if kernel == "cudnn" else _HEADS_INSIDE)


def _blind_queries(mask: Tensor) -> Tensor:
    """Return which queries see no key, with size 1 in place of the keys."""
    return ~mask.any(-1, keepdim=True) if mask.dtype == torch.bool else mask.isneginf().all(-1, keepdim=True)


def _bias(kernel: str, mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        hidden = _CUDNN_HIDDEN if kernel == "cudnn" else -math.inf
        mask = q.new_full(mask.shape, hidden).masked_fill_(mask, 0)
    bias, scores = mask.to(q.dtype), (*q.shape[:3], k.shape[2])
    if kernel == "cudnn":
        return packed(bias.expand(*bias.shape[:-2], *scores[2:]))
    if kernel == "efficient":
        return aligned_rows(bias.expand(*bias.shape[:-1], scores[3]), _BIAS_UNIT).expand(scores)
    return dense_rows(bias)  # torch 2.6's CPU kernel reads any mask as if its rows were dense


def _with_finite_rows(kernel: str, mask: Tensor | None) -> Tensor | None:
    """Give cuDNN a finite bias for the queries from which an additive mask hides every key."""
    if kernel != "cudnn" or mask is None or mask.dtype == torch.bool:
        return mask
    return mask.masked_fill(_blind_queries(mask), _CUDNN_HIDDEN)


def _without_blind_queries(kernel: str, mask: Tensor | None, x: Tensor) -> Tensor:
    """Return `x` with zeros for the queries that see no key. Under cuDNN's finite bias they would see every key."""
    if kernel != "cudnn" or mask is None:
        return x
    return torch.empty_like(x).copy_(x).masked_fill_(_blind_queries(mask), 0)


def _operands(kernel: str, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    if kernel in _NEED_REPEATED_HEADS and k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return [_operand(kernel, _padded(kernel, x)) for x in (q, k, v)]


def _gradient_of(operand: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient of `operand`, undoing the padding and the repeated heads that `_operands` added."""
    _, heads, _, width = operand.shape
    if gradient.shape[3] != width:
        gradient = gradient[..., :width]
    if gradient.shape[1] != heads:
        gradient = gradient.unflatten(1, (heads, -1)).sum(2)
    return gradient.to(operand.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    kernel: str | None = None,
    is_part: bool = False,
    **choosing: Any,
) -> tuple[Tensor, tuple[Any, ...]]:
    """Run attention, and return its output and the state that `attention_backward` takes as `lse`.

    That state is the kernel's name, followed by what the kernel saves. Without `kernel`, one is chosen now, with
    `choosing` as the options of `choose_attention`. With `is_part`, the call covers a part of the keys, and the state
    always has a logsumexp, which the caller may replace with that of all keys.
    """
    kernel = kernel or choose_attention(q, k, v, mask, dropout_p, is_causal, device=q.device, **choosing)
    width, scale = v.shape[3], _scale(q, scale)
    q, k, v = _operands(kernel, q, k, v)
    bias = _bias(kernel, _with_finite_rows(kernel, mask), q, k)
    if kernel == "cpu":
        out, *state = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif kernel == "flash":
        out, *state, _ = aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)
    elif kernel == "cudnn":
        out, *state, _ = aten._scaled_dot_product_cudnn_attention(
            q, k, v, bias, True, dropout_p, is_causal, scale=scale
        )
        if mask is not None:  # a fully masked query's logsumexp is near the finite bias, and overflows in backward
            logsumexp_in((kernel, *state), q.shape[2]).masked_fill_(_blind_queries(mask)[..., 0], 0)
    elif kernel == "efficient":
        out, *state = aten._scaled_dot_product_efficient_attention(
            q, k, v, bias, True, dropout_p, is_causal, scale=scale
        )
    else:
        scores = _scores(q, k, bias, is_causal, scale)
        weights, state = aten._safe_softmax(scores, -1), [scores.logsumexp(-1) if is_part else None, None]
        del scores
        if dropout_p:  # it draws in the order of memory, which must not depend on the operands' strides
            weights, state[1] = aten.native_dropout(weights.contiguous(), dropout_p, True)
        out = (weights @ v.to(weights.dtype)).to(q.dtype)
    out = out if out.shape[3] == width else out[..., :width]
    return _without_blind_queries(kernel, mask, out), (kernel, *state)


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
) -> tuple[Tensor, ...]:
    kernel, *state = lse
    if kernel == "cpu" and mask_grad:
        kernel, state = "math", [None, None]
    given, scale = (q, k, v), _scale(q, scale)
    q, k, v = _operands(kernel, q, k, v)
    grad = _without_blind_queries(kernel, mask, grad)
    grad, out = (_like_output(kernel, _padded(kernel, x), q) for x in (grad, out))
    bias = _bias(kernel, _with_finite_rows(kernel, mask), q, k)
    if kernel == "cpu":
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, state[0], 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif kernel == "flash":
        gradients = aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, *state[:5], dropout_p, is_causal, *state[5:], scale=scale
        )
    elif kernel == "cudnn":
        gradients = aten._scaled_dot_product_cudnn_attention_backward(
            grad, q, k, v, out, state[0], *state[5:], bias, *state[1:5], dropout_p, is_causal, scale=scale
        )
    elif kernel == "efficient":
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, bias, out, *state, dropout_p, [True, True, True, mask_grad], is_causal, scale=scale
        )
    else:
        gradients = _math_backward(grad, q, k, v, bias, out, state[0], state[1], dropout_p, is_causal, scale)
    grad_mask = gradients[3].sum_to_size(mask.shape).to(mask.dtype) if mask_grad and mask is not None else None
    return *map(_gradient_of, given, gradients), q.new_zeros(0) if grad_mask is None else grad_mask


def logsumexp_in(state: tuple[Any, ...], queries: int) -> Tensor:
    """Return a view of the logsumexp in an attention state, with the shape (batch, heads, queries).

    Some kernels pad it, or give it one more dimension.
    """
    return state[1].flatten(2)[..., :queries]


def call_named_kernel(op: Any, args: Mapping[str, Any]) -> Any:
    """Run one of torch's own attention ops, which the model called directly, on shards that may have any strides."""
    name = operator_name(op)
    kernel = next((kernel for kernel in FUSED if kernel in name and "cpu" not in name), "cpu")
    named = {**args, **{role: _operand(kernel, args[role]) for role in ("query", "key", "value")}}
    for role, arg in args.items():
        if role in ("out", "grad_out", "grad_out_"):
            named[role] = _like_output(kernel, arg, named["query"])
        elif role in ("attn_bias", "attn_mask"):
            named[role] = _bias(kernel, arg, args["query"], args["key"])
        elif role == "logsumexp" and kernel in FUSED:
            named[role] = packed(arg)
    positional, keywords = call_arguments(op, named)
    return op(*positional, **keywords)


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) * scale) @ k.to(wide).mT
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu_(1), -math.inf)
    return scores


def _math_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    kept: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    weights = _scores(q, k, bias, is_causal, scale)
    weights = aten._safe_softmax(weights, -1) if lse is None else weights.sub_(lse.unsqueeze(3)).exp_()
    grad, q, k, v = (tensor.to(weights.dtype) for tensor in (grad, q, k, v))
    grad_weights, dropped = grad @ v.mT, weights
    if kept is not None:
        gain = kept.to(weights.dtype) * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
        grad_weights, dropped = grad_weights * gain, weights * gain
    if lse is None:
        grad_scores = aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
    else:
        grad_scores = grad_weights.sub_((grad * out).sum(3, keepdim=True)).mul_(weights)
    return grad_scores @ k * scale, grad_scores.mT @ q * scale, dropped.mT @ grad, grad_scores
