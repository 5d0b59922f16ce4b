"""A product of float8 matrices in any layout and of any size, and a way to fuse the casts around it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLOAT8_ALIGNMENT = 16  # CUDA's kernel needs the summed dimension and the columns to be multiples of this
_GPUS = {"cuda"}


@functools.cache
def _compiled(function: Any, variant: tuple[Any, ...]) -> Callable[..., Any]:
    """Return a compiled copy of the function. Each has a code object, since Dynamo limits the graphs of one."""
    return torch.compile(types.FunctionType(function.__code__.replace(), function.__globals__), dynamic=True)


def fused(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of light ops. On a GPU it is compiled for all sizes, unless it is being traced already."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_real = all(type(x) in (Tensor, torch.nn.Parameter) and not torch._is_functional_tensor(x) for x in tensors)
    if not (is_real and tensors[0].device.type in _GPUS and tensors[0].numel()):
        return function(*args)
    variant = tuple((x.dtype, x.ndim, x.is_contiguous()) if isinstance(x, Tensor) else x for x in args)
    with torch.no_grad():
        return _compiled(function, variant)(*(x.detach() if isinstance(x, Tensor) else x for x in args))


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix.view(torch.uint8), (0, columns, 0, rows)).contiguous().view(matrix.dtype)


def _dense(matrix: Tensor) -> Tensor:
    return matrix.clone(memory_format=torch.contiguous_format)


def _by_rows(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return the matrix row by row in memory, with this many more rows and columns of zeros."""
    if rows or columns:
        return _padded(matrix, rows, columns)
    return matrix if matrix.stride() == (matrix.shape[1], 1) else fused(_dense, matrix)


def _has_kernel(device: torch.device, by_row: bool) -> bool:
    """Return whether torch has the product. It came to the CPU later, and at first only with one scale for a tensor."""
    if device.type != "cpu":
        return True
    return not by_row and torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", "CPU")


def scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    dtype: torch.dtype,
    fast_accum: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `(left * left_scale) @ (right * right_scale)`. The scales are for each tensor, or for rows and columns."""
    (rows, depth), columns = left.shape, right.shape[1]
    by_row = left_scale.numel() > 1 or right_scale.numel() > 1
    if not (left.numel() and right.numel() and _has_kernel(left.device, by_row)):
        wide = (left.float() * left_scale) @ (right.float() * right_scale)
        return (wide if bias is None else wide + bias).to(dtype)
    if by_row and dtype == torch.float32:  # the kernel for rows has no such result
        one = left_scale.new_ones(())
        wide = scaled_mm(left, right, one, one, dtype, fast_accum).mul_(left_scale).mul_(right_scale)
        return wide if bias is None else wide.add_(bias)
    deeper, wider = -depth % FLOAT8_ALIGNMENT, -columns % FLOAT8_ALIGNMENT
    left, right = _by_rows(left, 0, deeper), _by_rows(right.t(), wider, deeper).t()
    if by_row:
        left_scale = left_scale.expand(rows, 1).contiguous()
        right_scale = F.pad(right_scale.expand(1, columns), (0, wider), value=1.0).contiguous()
    else:
        left_scale, right_scale = left_scale.reshape(()), right_scale.reshape(())
    bias = bias if bias is None else F.pad(bias, (0, wider))
    product = torch._scaled_mm(left, right, left_scale, right_scale, bias, out_dtype=dtype, use_fast_accum=fast_accum)
    return product[:, :columns].contiguous() if wider else product


def can_add_scaled_product() -> bool:
    """Return whether this torch has a float8 product that accumulates into a sum. Only CUDA has its kernel."""
    return hasattr(F, "scaled_addmm_")


def add_scaled_product(
    total: Tensor | None, left_scale: Tensor, right_scale: Tensor, left: Tensor, right: Tensor, dtype: Any
) -> Tensor:
    """Add a product with one scale for each matrix to `total` in place, or start a new sum of `dtype`."""
    if total is None:
        return scaled_mm(left, right, left_scale, right_scale, dtype)
    is_aligned = left.numel() and right.numel() and not right.shape[1] % FLOAT8_ALIGNMENT
    if not (is_aligned and total.device.type in _GPUS and can_add_scaled_product()):
        return total.add_(scaled_mm(left, right, left_scale, right_scale, total.dtype))
    functional: Any = F
    deeper, whole = -len(right) % FLOAT8_ALIGNMENT, functional.ScalingType.TensorWise
    left, right = _by_rows(left, 0, deeper), _by_rows(right.t(), 0, deeper).t()
    return functional.scaled_addmm_(total, left, right, left_scale, whole, right_scale, whole)
