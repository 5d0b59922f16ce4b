"""Collectives for timing one rank of a fake process group."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_Copy = Callable[[Tensor, Tensor], object]


def _gather(out: Tensor, own: Tensor) -> None:
    if own.numel():
        is_in_place = own.data_ptr() == out.data_ptr()  # as `fully_shard` gathers, on rank 0
        out.view(-1, own.numel())[int(is_in_place) :].copy_(own.reshape(-1))


def _scatter(out: Tensor, whole: Tensor) -> None:
    out.view(-1).copy_(whole.reshape(-1)[: out.numel()])


def _of_several(copy: _Copy, outs: Sequence[Tensor], inputs: Sequence[Tensor], group: Any, *_: Any) -> Any:
    for out, given in zip(outs, inputs, strict=True):
        copy(out, given)
    return torch.ops.c10d.broadcast_(outs[:1], group, 0, 0, True, -1)[1]  # it moves nothing, and gives a finished work


def _of_one(copy: _Copy, out: Tensor, given: Tensor, group: Any, *_: Any) -> tuple[Tensor, Any]:
    return out, _of_several(copy, [out], [given], group)


@contextlib.contextmanager
def one_copy_per_tensor(device_type: str) -> Iterator[None]:
    """Make every all-gather and reduce-scatter on `device_type` do one copy for each of its tensors.

    The fake group's own collectives copy once for each rank and tensor. Unlike NCCL's, they would slow down a caller
    that sends several tensors in one collective.
    """
    kernels = {
        "_allgather_base_": functools.partial(_of_one, _gather),
        "allgather_into_tensor_coalesced_": functools.partial(_of_several, _gather),
        "_reduce_scatter_base_": functools.partial(_of_one, _scatter),
        "reduce_scatter_tensor_coalesced_": functools.partial(_of_several, _scatter),
    }
    with torch.library._scoped_library("c10d", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that these override its kernels
            for name, kernel in kernels.items():
                library.impl(name, kernel, device_type.upper())
        yield
