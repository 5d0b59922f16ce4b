"""Elementwise ops on DTensors. Operands with equal layouts, as in an optimizer step, go straight to the shards."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from compat.dtensor import general
from compat.dtensor.collectives import stacked, wide_axes
from compat.dtensor.layouts import Layout, is_supported, layout_of
from compat.dtensor.mirrors import note_writes
from compat.dtensor.tensor import ExactDTensor, wrap
from compat.ops import call_arguments, name_arguments
from compat.ops.writes import mapped, tensors_of, written_arguments

aten = torch.ops.aten
# These ops can run on the terms of pending sums if all operands are pending. Backward accumulates with them.
_LINEAR = (aten.add.Tensor, aten.add_.Tensor, aten.zero_.default)
_spec_of, _local_of = operator.attrgetter("_spec"), operator.attrgetter("_local_tensor")


def _quick_layout(value: Any) -> Layout | None:
    """Return the layout of a DTensor whose local tensor may be read and written as it is."""
    if type(value) is ExactDTensor or (type(value) is DTensor and all(map(is_supported, value.placements))):
        return layout_of(value)
    return None


def _is_number(value: Any) -> bool:
    """Return whether `value` is the same operand for every element, and needs no gradient converted."""
    if type(value) is float:
        return True
    if isinstance(value, DTensor):
        return type(value) is ExactDTensor and layout_of(value).is_number
    if isinstance(value, Tensor):
        return not (value.ndim or (value.requires_grad and torch.is_grad_enabled()))
    return not isinstance(value, list | tuple)


def _local(value: Any) -> Any:
    return value._local_tensor if isinstance(value, DTensor) else value


def on_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    layout = _quick_layout(args[0])
    if layout is None or (layout.is_pending and op not in _LINEAR):
        return general.run(op, args, kwargs)
    for value in args[1:]:
        if not ((_is_number(value) and not layout.is_pending) or layout.equals(_quick_layout(value))):
            return general.run(op, args, kwargs)
    result = op(*map(_local, args), **kwargs)
    if written_arguments(op):
        note_writes([args[0]._local_tensor])
        return args[0]
    return wrap(result, layout) if isinstance(result, Tensor) else mapped(lambda each: wrap(each, layout), result)


def _are_exact(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {ExactDTensor}


def _common_layouts(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Layout] | None:
    """Return the layout at each index of a foreach op's lists, or None if its tensors need to be moved first."""
    lists = [value for value in args if isinstance(value, list | tuple) and value]
    others = [value for value in (*args, *kwargs.values()) if not isinstance(value, list | tuple)]
    ours = next(filter(_are_exact, lists), None)
    if ours is None or not all(map(_is_number, others)):
        return None
    layouts = list(map(layout_of, ours))
    if any(layout.is_pending for layout in layouts):
        return None
    for values in lists:
        if _are_exact(values) and all(map(operator.is_, map(_spec_of, values), map(_spec_of, ours))):
            continue  # a fast path for the test below
        pairs = zip(values, layouts, strict=False)
        if not all(_is_number(value) or layout.equals(_quick_layout(value)) for value, layout in pairs):
            return None
    return layouts


def on_lists(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a foreach op or a fused optimizer."""
    layouts = _common_layouts(args, kwargs)
    if layouts is None:
        return by_index(op, args, kwargs)
    local_args = [
        list(map(_local_of if _are_exact(value) else _local, value))
        if isinstance(value, list | tuple)
        else _local(value)
        for value in args
    ]
    results = op(*local_args, **{name: _local(value) for name, value in kwargs.items()})
    if results is not None:
        return list(map(wrap, results, layouts))
    note_writes(_written(op, local_args))
    increment_version(_written(op, args))
    return None


def _written(op: Any, args: Sequence[Any]) -> list[Tensor]:
    """Return the tensors that a foreach op writes.

    Torch bumps version counters only inside the op's kernels, so it never bumps those of a subclass.
    """
    named = name_arguments(op, args, {})
    return [tensor for name in written_arguments(op) if isinstance(named[name], list | tuple) for tensor in named[name]]


def by_index(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a foreach op on one index of its lists at a time. They may be on different meshes, or plain."""
    named = name_arguments(op, args, kwargs)
    lengths = {len(value) for value in named.values() if isinstance(value, list | tuple) and value}
    if len(lengths) > 1:
        raise RuntimeError(f"The lists of {op} must have the same length, but have {sorted(lengths)}.")
    listed = [name for name, value in named.items() if name == "scalars" or isinstance(value, list | tuple)]
    numbers = {name: _local(value) for name, value in named.items() if _is_number(value)}
    results: list[Tensor] = []
    for at in range(max(lengths)):
        own = named | numbers | {name: named[name][at : at + 1] for name in listed}
        own_args, own_kwargs = call_arguments(op, own)
        is_ours = any(isinstance(tensor, ExactDTensor) for tensor in tensors_of(list(own.values())))
        results += (general.run(op, own_args, own_kwargs) if is_ours else op(*own_args, **own_kwargs)) or []
        increment_version(_written(op, own_args))
    return results if op._schema.returns else None


def unscale(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Run GradScaler's check. Every rank learns of an infinity in any shard, so all skip the same steps."""
    gradients, found, scale = args
    mesh = next(tensor.device_mesh for tensor in tensors_of(args) if isinstance(tensor, ExactDTensor))
    flag = torch.zeros((), dtype=found.dtype, device=found.device)
    on_lists(op, (gradients, flag, _local(scale).reshape(())), kwargs)
    for axis in wide_axes(mesh):
        flag = stacked(flag, mesh, axis).amax()
    found.copy_(torch.maximum(found, flag))
