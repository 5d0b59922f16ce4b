"""Device-neutral ops: one node for attention or for RMSNorm, whichever kernel a device would pick.

They also run, so that a portable graph can be checked in one process. Attention does so by plain arithmetic, which
shares nothing with the kernels that ranks run.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compat import kernels

_library = torch.library.Library("autoparallel", "FRAGMENT")
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool is_causal, float? scale,"
    ' str backends="") -> (Tensor, Tensor)'
)
_library.define(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, Tensor lse,"
    " float dropout_p, bool is_causal, float? scale, bool mask_grad) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define("rms_norm(Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor)")
_library.define("rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor rstd) -> (Tensor, Tensor)")
_library.define("scale(Tensor x, Tensor factor) -> Tensor")

ops = torch.ops.autoparallel


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _empty_in_order_of(like: Tensor, last: int) -> Tensor:
    """Return an empty, dense 4-D tensor with the first three sizes of `like`, in the same stride order.

    Its innermost dimension has the size `last`.
    """
    order: list[int] = []
    for dim in range(3):
        inner = [other for other in order if _is_inside(like.stride(other), like.stride(dim))]
        order.insert(order.index(inner[0]) if inner else len(order), dim)
    dense = like.new_empty([*(like.shape[dim] for dim in order), last])
    return like.new_empty_strided([*like.shape[:3], last], [*(dense.stride(order.index(dim)) for dim in range(3)), 1])


def _is_inside(stride: Any, other: Any) -> bool:
    """Return whether `stride` is positive and less than `other` at the sample's sizes, without adding a guard."""
    stride, other = (size.node.hint if isinstance(size, torch.SymInt) else size for size in (stride, other))
    return stride is not None and other is not None and 0 < stride < other


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_in_order_of(q, v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _attention_backward_shapes(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    dmask = mask.new_empty(mask.shape) if mask is not None and rest[-1] else q.new_empty(0)
    return (*(_empty_in_order_of(x, x.shape[-1]) for x in (q, k, v)), dmask)


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    return x.to(_wide(x.dtype)).repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _probabilities(
    q: Tensor, k: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    if dropout_p:
        raise NotImplementedError("Attention with dropout has no reference kernel; lowering supplies one.")
    scores = q.to(_wide(q.dtype)) @ _per_query_head(k, q).mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    lse = scores.logsumexp(-1)
    return scores.softmax(-1).masked_fill(lse.isneginf().unsqueeze(-1), 0), lse


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    dropout_p, is_causal, scale, *_ = rest
    weights, lse = _probabilities(q, k, mask, dropout_p, is_causal, q.shape[-1] ** -0.5 if scale is None else scale)
    return _empty_in_order_of(q, v.shape[-1]).copy_(weights @ _per_query_head(v, q)), lse.float()


def _attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    _, _, dropout_p, is_causal, scale, mask_grad = rest
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    weights, _ = _probabilities(q, k, mask, dropout_p, is_causal, scale)
    grad = grad.to(weights.dtype)
    dweights = grad @ _per_query_head(v, q).mT
    dscores = weights * (dweights - (dweights * weights).sum(-1, keepdim=True))
    dq, dk, dv, dmask = _attention_backward_shapes(grad, q, k, v, mask, *rest)
    dq.copy_(dscores @ _per_query_head(k, q) * scale)
    dk.copy_((dscores.mT @ q.to(weights.dtype) * scale).unflatten(1, (k.shape[1], -1)).sum(2))
    dv.copy_((weights.mT @ grad).unflatten(1, (v.shape[1], -1)).sum(2))
    if mask_grad:
        dmask.copy_(dscores.sum_to_size(dmask.shape))
    return dq, dk, dv, dmask


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.options = (*inputs[4:7], inputs[3] is not None and inputs[3].requires_grad)
    ctx.mark_non_differentiable(output[1])


def _differentiate_attention(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv, dmask = ops.attention_backward(grad, *ctx.saved_tensors, *ctx.options)
    return dq, dk, dv, dmask if ctx.options[-1] else None, *[None] * (len(ctx.needs_input_grad) - 4)


def _rms_norm_shapes(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=_wide(x.dtype))


def _rms_norm_backward_shapes(grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def _contiguous(kernel: Any) -> Any:
    """Wrap `kernel` to return contiguous results, since they must have the strides that its fake kernel gives."""
    return lambda *args: tuple(result.contiguous() for result in kernel(*args))


def _save_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate_rms_norm(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, rstd = ctx.saved_tensors
    dx, dweight = ops.rms_norm_backward(grad, x, weight, rstd)
    return dx, None if weight is None else dweight, None


def _register(name: str, kernel: Any, shapes: Any, backward: Any = None, save: Any = None) -> None:
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autoparallel::{name}", shapes, lib=_library)
    if backward:
        torch.library.register_autograd(f"autoparallel::{name}", backward, setup_context=save, lib=_library)


_register("attention", _attention, _attention_shapes, _differentiate_attention, _save_attention)
_register("attention_backward", _attention_backward, _attention_backward_shapes)
_register("rms_norm", _contiguous(kernels.rms_norm), _rms_norm_shapes, _differentiate_rms_norm, _save_rms_norm)
_register("rms_norm_backward", _contiguous(kernels.rms_norm_backward), _rms_norm_backward_shapes)
_register("scale", kernels.scale, lambda x, factor: torch.empty_like(x))
