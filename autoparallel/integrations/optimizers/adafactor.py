"""Shard Adafactor's variances of rows and columns as the matrix is sharded.

Its step multiplies them out, which would otherwise build the whole matrix on every rank, and gather the gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from compat.dtensor import ExactDTensor, Layout, laid_out, layout_of
from compat.eager.moved import successor_of


def _matrices(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], dict[str, Any], Any]]:
    """Yield the group and the state of each sharded matrix, or stack of them, that has a gradient, and the matrix."""
    for group in optimizer.param_groups:
        for key in group["params"]:
            parameter = successor_of(key)
            if isinstance(parameter, ExactDTensor) and parameter.ndim > 1 and parameter.grad is not None:
                yield group, optimizer.state[key], parameter


def _reduced(layout: Layout, dim: int, keepdim: bool) -> Layout:
    """Return the layout of a mean over one dimension."""
    dim %= len(layout.shape)
    shape = (*layout.shape[:dim], *[1] * keepdim, *layout.shape[dim + 1 :])
    splits = (None if each is None or each == dim else each - (each > dim and not keepdim) for each in layout.splits)
    return layout.derived(shape, list(splits))


def _shard_factors(
    state: dict[str, Any], names: tuple[str, str], parameter: Any, dtype: torch.dtype, keepdim: bool
) -> None:
    for name, dim in zip(names, (-1, -2), strict=True):
        layout = _reduced(layout_of(parameter), dim, keepdim)
        factor = state[name] if name in state else torch.zeros(layout.shape, dtype=dtype, device=parameter.device)
        state[name] = laid_out(factor, layout)


def shard_torch_factors(optimizer: Optimizer) -> None:
    for _, state, parameter in _matrices(optimizer):
        if not state:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            state["step"] = torch.zeros((), dtype=dtype, device="cpu")
        _shard_factors(state, ("row_var", "col_var"), parameter, parameter.grad.dtype, keepdim=True)


def shard_transformers_factors(optimizer: Optimizer) -> None:
    for group, state, parameter in _matrices(optimizer):
        dtype = torch.promote_types(parameter.grad.dtype, torch.float32)
        if not state:
            state.update(step=0, RMS=0)
            if group["beta1"] is not None:
                state["exp_avg"] = torch.zeros_like(parameter, dtype=dtype)
        _shard_factors(state, ("exp_avg_sq_row", "exp_avg_sq_col"), parameter, dtype, keepdim=False)
