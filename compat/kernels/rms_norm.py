"""RMSNorm, fused where the device and this torch have a kernel for it."""

from __future__ import annotations

import torch
from torch import Tensor

from compat.kernels.alignment import packed

aten = torch.ops.aten


def _has_fused_rms_norm(x: Tensor, weight: Tensor) -> bool:
    return x.is_cuda and weight.dtype == x.dtype and hasattr(aten, "_fused_rms_norm_backward")


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    if weight is not None and _has_fused_rms_norm(x, weight):
        out, rstd = aten._fused_rms_norm(packed(x), x.shape[-1:], packed(weight), eps)
        return out, rstd.view(*x.shape[:-1], 1)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    rstd = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    out = wide * rstd
    return (out if weight is None else out.mul_(weight)).to(x.dtype), rstd


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor) -> tuple[Tensor, Tensor]:
    if weight is not None and _has_fused_rms_norm(x, weight):
        grad, x, rstd, weight = map(packed, (grad, x, rstd, weight))
        return aten._fused_rms_norm_backward(grad, x, x.shape[-1:], rstd, weight, [True, True])
    normed, grad = x * rstd, grad.to(rstd.dtype)
    along, grad_weight = grad * normed, x.new_zeros(0)
    if weight is not None:
        grad_weight = along.reshape(-1, x.shape[-1]).sum(0).to(weight.dtype)
        along.mul_(weight)
    normed.mul_(along.mean(-1, keepdim=True).neg_())
    total = normed.add_(grad) if weight is None else normed.addcmul_(grad, weight)
    return total.mul_(rstd).to(x.dtype), grad_weight
