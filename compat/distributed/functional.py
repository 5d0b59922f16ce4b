"""Functional collectives on plain tensors. Each returns at once; `wait` makes its result safe to read.

On the CPU, all-gathers and all-reduces avoid coalesced collectives, which torch uses for every functional all-gather. A
gloo group's two threads each store the name of the collective that they last finished in one string, with no lock. The
names of the coalesced ones are long enough to live on the heap, so two that finish together free the same memory twice.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed._functional_collectives
from torch.distributed import ProcessGroup

_ops = torch.ops._c10d_functional
Tensor = torch.Tensor


def all_gather(tensors: Sequence[Tensor], group: ProcessGroup) -> list[Tensor]:
    if tensors[0].is_cpu:
        sizes = [[len(tensor)] * group.size() for tensor in tensors]
        return [all_to_all(torch.cat([x] * group.size()), n, n, group) for x, n in zip(tensors, sizes, strict=True)]
    if len(tensors) == 1:
        return [_ops.all_gather_into_tensor(tensors[0], group.size(), group.group_name)]
    return list(_ops.all_gather_into_tensor_coalesced(list(tensors), group.size(), group.group_name))


def reduce_scatter(tensors: Sequence[Tensor], group: ProcessGroup) -> list[Tensor]:
    if len(tensors) == 1:
        return [_ops.reduce_scatter_tensor(tensors[0], "sum", group.size(), group.group_name)]
    return list(_ops.reduce_scatter_tensor_coalesced(list(tensors), "sum", group.size(), group.group_name))


def all_reduce(tensors: Sequence[Tensor], group: ProcessGroup, reduction: str = "sum") -> list[Tensor]:
    if len(tensors) == 1 or tensors[0].is_cpu:
        return [_ops.all_reduce(tensor, reduction, group.group_name) for tensor in tensors]
    return list(_ops.all_reduce_coalesced(list(tensors), reduction, group.group_name))


def all_to_all(tensor: Tensor, received: Sequence[int], sent: Sequence[int], group: ProcessGroup) -> Tensor:
    return _ops.all_to_all_single(tensor, list(received), list(sent), group.group_name)


def wait(tensor: Tensor) -> Tensor:
    return _ops.wait_tensor(tensor)
