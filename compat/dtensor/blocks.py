"""Run a kernel for plain tensors on a sharded parameter whose optimizer state is quantised in blocks.

A block is a run of consecutive elements of the whole tensor that share a scale, so the state is one process's under any
layout. Where blocks cross shards, the ranks first exchange rows so that each holds whole blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from compat.dtensor.collectives import broadcast, moved, summed
from compat.dtensor.dealing import Slab, collect, hand_back, nth_rank
from compat.dtensor.layouts import Layout, layout_of
from compat.dtensor.tensor import after_write, laid_out

# It updates a parameter from its `grad` in place, and likewise its states and their scales. All are contiguous.
Kernel = Callable[[Tensor, list[Tensor], list[Tensor]], None]


def scales_layout(layout: Layout, block: int) -> Layout:
    """Return the layout of the vector with a scale for each block. It is split by the axes that split the tensor."""
    blocks = -(-math.prod(layout.shape) // block)
    return layout.derived([blocks], [None if dim is None else 0 for dim in layout.splits])


def update_in_blocks(
    parameter: DTensor, states: Sequence[DTensor], scales: Sequence[DTensor], block: int, kernel: Kernel
) -> None:
    """Run `kernel` on this rank's share of the blocks, if it has any. Every rank calls this.

    The states are laid out like the parameter, and the scales as `scales_layout` says.
    """
    assert parameter.grad is not None
    layout = layout_of(parameter)
    gradient = laid_out(parameter.grad, layout)._local_tensor
    shards, own = [each._local_tensor for each in (parameter, *states)], [each._local_tensor for each in scales]
    if layout.is_here:
        _update(kernel, gradient, shards, own, layout.at_home, block)
    for written in (parameter, *states, *scales):
        after_write(written)
    increment_version(parameter)


def _update(
    kernel: Kernel, gradient: Tensor, shards: list[Tensor], own: list[Tensor], layout: Layout, block: int
) -> None:
    """Update this rank's `shards` of a parameter and its states, and its `own` part of each vector of scales."""
    axes = layout.axes_of(*range(len(layout.shape)))
    is_aligned = not (own and axes) or _holds_whole_blocks(layout, block)
    if is_aligned and (not own or (axes == layout.axes_of(0) and _is_even(layout, axes))):
        _run(kernel, gradient, shards, own)
    else:
        vector = scales_layout(layout, block)
        wholes = torch.stack([moved(each, vector, vector.replicated()) for each in own])
        updated = torch.zeros_like(wholes)
        if is_aligned:
            _own_blocks(updated, layout, block).copy_(_own_blocks(wholes, layout, block))
            _run(kernel, gradient, shards, list(_own_blocks(updated, layout, block)))
        else:
            _on_slabs(kernel, gradient, shards, wholes, updated, layout, block)
        for axis in axes:  # each scale is one rank's, and zero on the others
            updated = summed(updated, layout.mesh, axis)
        for each, whole in zip(own, updated, strict=True):
            each.copy_(moved(whole, vector.replicated(), vector))


def equalise_replicas(parameter: DTensor) -> None:
    """Give every replica of a shard the first one's values, after an update that draws random numbers."""
    layout, local = layout_of(parameter), parameter._local_tensor
    for axis in layout.axes_of(None):
        local.copy_(broadcast(local, layout.mesh, axis, 0))


def _is_even(layout: Layout, axes: Sequence[int]) -> bool:
    return not axes or layout.shape[0] % math.prod(map(layout.mesh.size, axes)) == 0


def _last_split(layout: Layout) -> tuple[int, int]:
    """Return the last dimension that is split, and the number of elements at each index of it."""
    dim = max(dim for dim in range(len(layout.shape)) if layout.axes_of(dim))
    return dim, math.prod(layout.shape[dim + 1 :])


def _holds_whole_blocks(layout: Layout, block: int) -> bool:
    """Return whether no block lies in more than one rank's shard."""
    dim, inner = _last_split(layout)
    lengths = {layout.shape[dim]}
    for axis in layout.axes_of(dim):
        chunks = {(length, -(-length // layout.mesh.size(axis))) for length in lengths if length}
        lengths = {part for length, chunk in chunks for part in (chunk, length % chunk)}
    return all(length * inner % block == 0 for length in lengths)


def _own_blocks(scales: Tensor, layout: Layout, block: int) -> Tensor:
    """Return a view of the scales of this rank's shard, given those of whole tensors as the rows of a matrix."""
    dim, inner = _last_split(layout)
    view = scales.view(len(scales), *layout.shape[:dim], -1)
    for outer in range(dim):
        view = view.narrow(1 + outer, *layout.span(outer))
    start, length = layout.span(dim)
    return view.narrow(-1, start * inner // block, length * inner // block)


def _on_slabs(
    kernel: Kernel, gradient: Tensor, shards: list[Tensor], wholes: Tensor, updated: Tensor, layout: Layout, block: int
) -> None:
    """Give each rank that holds a shard some rows that make whole blocks, and write their new scales to `updated`."""
    axes = layout.axes_of(*range(len(layout.shape)))
    rows, width, ranks = layout.shape[0], math.prod(layout.shape[1:]), math.prod(map(layout.mesh.size, axes))
    unit = block // math.gcd(block, width)
    height = -(-rows // (unit * ranks)) * unit
    slabs = [
        Slab(layout, start, min(start + height, rows), nth_rank(layout, axes, at))
        for at, start in enumerate(range(0, rows, height))
    ]
    gradients, *held = (collect(slabs, [slab.own_rows(x) for slab in slabs], axes) for x in (gradient, *shards))
    for at in gradients:
        blocks = slice(slabs[at].start * width // block, -(-slabs[at].stop * width // block))
        updated[:, blocks] = wholes[:, blocks]
        _run(kernel, gradients[at], [each[at] for each in held], list(updated[:, blocks]))
    for shard, own in zip(shards, held, strict=True):
        for slab, part in zip(slabs, hand_back(slabs, own, shard, axes), strict=True):
            slab.own_rows(shard).copy_(part)


def _run(kernel: Kernel, gradient: Tensor, shards: list[Tensor], scales: list[Tensor]) -> None:
    if not gradient.numel():
        return
    given = [*shards, *scales]
    parameter, *dense = (each.detach().contiguous() for each in given)
    parameter.grad = gradient.detach().contiguous()
    kernel(parameter, dense[: len(shards) - 1], [each.view(-1) for each in dense[len(shards) - 1 :]])
    for tensor, result in zip(given, (parameter, *dense), strict=True):
        if not tensor.is_contiguous():
            tensor.copy_(result)
