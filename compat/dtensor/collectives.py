"""Move a local tensor between layouts, and check that a plain tensor is the same on every rank."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake as is_traced
from torch.distributed.device_mesh import DeviceMesh

from compat.distributed.functional import all_gather, all_reduce, wait
from compat.distributed.groups import is_fake
from compat.dtensor.layouts import PENDING, Layout

_ROUNDINGS = 8  # a GPU may compute the same value in another order on each rank


def wide_axes(mesh: DeviceMesh) -> list[int]:
    """Return the axes that have more than one rank."""
    return [axis for axis in range(mesh.ndim) if mesh.size(axis) > 1]


def on_device(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return tensor if tensor.is_meta or tensor.device.type == mesh.device_type else tensor.to(mesh.device_type)


def _sendable(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return a flat tensor on the mesh's device. The dtypes that some backend lacks travel as bytes."""
    flat = on_device(tensor, mesh).resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.dtype == torch.bool:  # Inductor cannot reinterpret these
        return flat.to(torch.uint8)
    is_common = flat.dtype in (torch.float32, torch.bfloat16, torch.int64)
    return flat if is_common else flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _received(flat: Tensor, like: Tensor) -> Tensor:
    flat = wait(flat)
    return (flat if like.dtype in (flat.dtype, torch.bool) else flat.view(like.dtype)).to(like.device, like.dtype)


def stacked(tensor: Tensor, mesh: DeviceMesh, axis: int) -> Tensor:
    """Return the tensors of all ranks along a mesh axis, stacked in a new first dimension."""
    shape = (mesh.size(axis), *tensor.shape)
    if not tensor.numel():
        return tensor.new_empty(shape)
    (flat,) = all_gather([_sendable(tensor, mesh)], mesh.get_group(axis))
    return _received(flat, tensor).view(shape)


def summed(tensor: Tensor, mesh: DeviceMesh, axis: int) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_complex(summed(torch.view_as_real(tensor.resolve_conj()), mesh, axis))
    if not tensor.numel():
        return tensor
    return _received(all_reduce([on_device(tensor, mesh).contiguous()], mesh.get_group(axis))[0], tensor)


def from_first(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return the tensor of the mesh's first rank."""
    for axis in wide_axes(mesh):
        tensor = broadcast(tensor, mesh, axis, 0)
    return tensor


def broadcast(tensor: Tensor, mesh: DeviceMesh, axis: int, source: int) -> Tensor:
    """Return the tensor of the rank at `source` along a mesh axis."""
    if not tensor.numel():
        return tensor
    flat = torch.ops._c10d_functional.broadcast(_sendable(tensor, mesh), source, mesh.get_group(axis).group_name)
    return _received(flat, tensor).view(tensor.shape)


def _gathered(local: Tensor, layout: Layout, axis: int, dim: int) -> Tensor:
    length = layout.span(dim, before=axis)[1]
    if (stage := layout.stage_on(axis)) is not None:
        sent = local if layout.is_here else local.new_empty(*local.shape[:dim], length, *local.shape[dim + 1 :])
        return broadcast(sent, layout.mesh, axis, stage)
    missing = -(-length // layout.mesh.size(axis)) - local.shape[dim]
    if missing:
        local = torch.cat([local, local.new_zeros(*local.shape[:dim], missing, *local.shape[dim + 1 :])], dim)
    return stacked(local, layout.mesh, axis).movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length)


def _cuts(layout: Layout, dim: int) -> list[tuple[int, int | None]]:
    """Return the mesh axes that split `dim`, each with the stage that gets all of it, if one does."""
    return [(axis, layout.stage_on(axis)) for axis in layout.axes_of(dim)]


def moved(local: Tensor, source: Layout, target: Layout) -> Tensor:
    """Return this rank's part of the same tensor under `target`. It is `local` itself if the layouts agree."""
    if source.arrangement == target.arrangement:
        return local
    mesh = source.mesh
    for axis in source.axes_of(PENDING):
        local = local if target.splits[axis] == PENDING else summed(local, mesh, axis)
    for dim in range(len(source.shape)):
        old, new = _cuts(source, dim), _cuts(target, dim)
        while old != new[: len(old)]:  # the outer axes that both have in common stay
            local = _gathered(local, source, old.pop()[0], dim)
    for dim, size in enumerate(target.local_shape):
        old, new = _cuts(source, dim), _cuts(target, dim)
        if changed := [axis for at, (axis, _) in enumerate(new) if old[: at + 1] != new[: at + 1]]:
            local = local.narrow(dim, target.span(dim)[0] - target.span(dim, before=changed[0])[0], size)
    # The first rank along an axis holds all of a new pending sum.
    is_zero = any(target.coords[axis] for axis in target.axes_of(PENDING) if source.splits[axis] != PENDING)
    return torch.zeros_like(local) if is_zero else local


def moved_copy(local: Tensor, source: Layout, target: Layout) -> Tensor:
    """Return the result of `moved` as a contiguous copy that has its own memory."""
    return moved(local, source, target).clone(memory_format=torch.contiguous_format)


def _is_close(one: Tensor, other: Tensor) -> Tensor:
    is_equal = one == other
    is_exact = not (one.is_floating_point() or one.is_complex()) or one.dtype.itemsize == 1
    if is_exact or (not is_traced(one) and is_equal.all()):
        return is_equal.all()
    size = one.abs().nan_to_num(0, 0, 0)
    typical = size.clamp(max=1).mean()  # a mask's lowest number would hide every difference
    is_near = (one - other).abs() <= max(_ROUNDINGS * torch.finfo(one.dtype).eps, 1e-5) * (size + typical)
    return (is_equal | is_near | (one.isnan() & other.isnan())).all()


def _on_all_ranks(flag: Tensor, mesh: DeviceMesh) -> Tensor:
    for axis in wide_axes(mesh):
        flag = stacked(flag, mesh, axis).all()
    return flag


def agreed(tensor: Tensor, mesh: DeviceMesh, complaint: str) -> Tensor:
    """Return the first rank's tensor. Every rank raises `complaint` if another's differs by more than rounding."""
    if mesh.size() == 1 or tensor.is_meta or is_fake(mesh.get_group(0)):
        return tensor
    if not is_traced(tensor):  # a broadcast of unequal sizes would abort the process
        form = torch.tensor(hash((*tensor.shape, tensor.dtype.itemsize)), device=tensor.device)
        if not _on_all_ranks(form == from_first(form, mesh), mesh):
            raise RuntimeError(complaint)
    first = from_first(tensor, mesh)
    is_alike = _on_all_ranks(_is_close(first, tensor), mesh)
    if is_traced(tensor):
        torch._assert_async(is_alike, complaint)
    elif not is_alike:
        raise RuntimeError(complaint)
    return first
