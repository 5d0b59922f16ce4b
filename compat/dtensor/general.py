"""Run any op: on shards along the dimensions that its rule labels, and on whole tensors along all others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from compat.dtensor.collectives import agreed, from_first, moved, moved_copy
from compat.dtensor.layouts import PENDING, Home, Layout, Splits, has_own_losses, layout_for, layout_of
from compat.dtensor.rules import Labels, Rule, rule_for
from compat.dtensor.tensor import MIXED, ExactDTensor, after_write, agreed_gradient, mirror_of, plain, supported, wrap
from compat.eager.leaf_hooks import convert_gradients
from compat.ops import call_arguments, has_tag, name_arguments
from compat.ops.writes import mapped, results_of, tensors_of, written_arguments


class _Operand(NamedTuple):
    tensor: Tensor
    local: Tensor
    layout: Layout
    labels: Labels
    is_written: bool

    def layout_under(self, splits: Splits, home: Home | None) -> Layout:
        """Return the layout that this operand needs for the results to be split as in `splits`."""
        dims: dict[int | None, int] = {label: dim for dim, label in enumerate(self.labels) if label is not None}
        return self.layout.with_splits([dims.get(label) for label in splits], home)


def run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    named = name_arguments(op, args, kwargs)
    rule = rule_for(op, named)
    operands = _operands(op, named, rule)
    sizes = _label_sizes(operands)
    is_own = _is_own([each.tensor for each in operands], any(each.is_written for each in operands))
    splits, home = operands[0].layout.replicated().arrangement if is_own else _result_splits(operands, sizes)
    layouts = [operand.layout_under(splits, home) for operand in operands]
    inputs = [_input(operand, layout) for operand, layout in zip(operands, layouts, strict=True)]

    supply = iter(inputs)
    local_named = {name: mapped(lambda _: next(supply), value) for name, value in named.items()}
    mesh = layouts[0].mesh
    if rule and rule.shape_argument:
        shape = tuple(named[rule.shape_argument])
        local_named[rule.shape_argument] = layout_for(mesh, shape, splits, home).local_shape
    local_args, local_kwargs = call_arguments(op, local_named)
    result = op(*local_args, **local_kwargs)

    def drawn_alike(local: Tensor) -> Tensor:
        """Return the first rank's result if the op is random, since the ranks' generators may differ.

        A random op has no rule, so its result is a whole tensor.
        """
        return from_first(local, mesh) if has_tag(op, "nondeterministic_seeded") else local

    for operand, layout, value in zip(operands, layouts, inputs, strict=True):
        if operand.is_written and isinstance(operand.tensor, DTensor):
            _write(operand, drawn_alike(value), layout)

    def wrapped(local: Tensor) -> DTensor:
        shape = tuple(sizes[dim] if dim in splits else size for dim, size in enumerate(local.shape))
        local, layout = drawn_alike(local), layout_for(mesh, shape, splits, home)
        # Without a rule, a result is split as an operand of its shape is, so that it takes no more memory.
        like = next((each.layout.summed() for each in operands if not rule and each.layout.shape == shape), layout)
        return wrap(local if like.arrangement == layout.arrangement else moved_copy(local, layout, like), like)

    return results_of(op, named, result, (lambda whole: whole) if is_own else wrapped)


def _is_own(tensors: Sequence[Tensor], writes: bool) -> bool:
    """Return whether an op's result may differ between ranks, because a plain operand may."""
    mesh = next(each.device_mesh for each in tensors if isinstance(each, ExactDTensor))
    plains = [each for each in tensors if not isinstance(each, DTensor)]
    return has_own_losses(mesh) and not writes and any(each.ndim or each.requires_grad for each in plains)


def _operands(op: Any, named: Mapping[str, Any], rule: Rule | None) -> list[_Operand]:
    tensors = [(name, tensor) for name, value in named.items() for tensor in tensors_of(value)]
    ours = layout_of(next(tensor for _, tensor in tensors if isinstance(tensor, ExactDTensor)))
    written = [tensor for name, tensor in tensors if name in written_arguments(op)]
    _require_one_writer(written)
    # Such an op stays among plain tensors, which may be each rank's own.
    gives_plain = not any(isinstance(each, DTensor) for each in written) if written else not _gives_tensors(op)
    is_own = _is_own([tensor for _, tensor in tensors], bool(written))
    gives_plain |= is_own
    operands = []
    for name, tensor in tensors:
        is_written = name in written_arguments(op)
        if isinstance(tensor, DTensor):
            usable = tensor if is_written and layout_of(tensor).mesh == ours.mesh else supported(tensor, ours)
            local, layout = usable._local_tensor, layout_of(usable)
        else:
            local, layout = tensor, ours.replicated(tensor.shape)
            if tensor.ndim and not (gives_plain or is_written):  # one with no dimensions is like a Python number
                local = agreed(tensor, ours.mesh, MIXED)
        labels = rule.labels(name, tensor) if rule else [None] * tensor.ndim
        operands.append(_Operand(tensor, local, layout, labels, is_written))
    if torch.is_grad_enabled():
        _convert_gradients(operands, is_own or (gives_plain and bool(written)))
    return operands


@functools.cache
def _gives_tensors(op: Any) -> bool:
    return any("Tensor" in str(each.type) for each in op._schema.returns)


def _require_one_writer(written: Sequence[Tensor]) -> None:
    """Raise if copying one gathered view back would undo the op's write to another part of the same tensor."""
    mirrors = {id(mirror): mirror for mirror in map(mirror_of, written) if mirror}
    if mirrors and len(written) > 1:
        shards = [mirror.shard for mirror in mirrors.values()]
        shards += [each._local_tensor for each in written if isinstance(each, DTensor) and not mirror_of(each)]
        if len({shard.untyped_storage()._cdata for shard in shards}) < len(shards):
            raise RuntimeError("One op cannot write to two views that cross the shards of the same DTensor.")


def _label_sizes(operands: Sequence[_Operand]) -> dict[int, int]:
    """Return the sizes of the labelled dimensions, leaving out those on which the operands disagree."""
    pairs = [pair for each in operands for pair in zip(each.labels, each.layout.shape, strict=True)]
    sizes = {label: size for label, size in pairs if label is not None}
    return {label: size for label, size in sizes.items() if all(size == n for other, n in pairs if other == label)}


def _result_splits(operands: Sequence[_Operand], sizes: Mapping[int, int]) -> tuple[Splits, Home | None]:
    """Return how the results are split: like the tensors that the op writes.

    If it writes none, each mesh axis follows the first operand that it splits.
    """
    # A written number, such as a fused optimizer's count of steps, is the same for every shard.
    written = [each for each in operands if each.is_written]
    written = [each for each in written if each.layout.shape] or written
    usable = {label for label in sizes if all(label in x.labels and isinstance(x.tensor, DTensor) for x in written)}

    def split_on(axis: int) -> tuple[int | None, int | None]:
        for each in written or operands:
            if (dim := each.layout.splits[axis]) is not None and dim != PENDING and each.labels[dim] in usable:
                return each.labels[dim], each.layout.stage_on(axis)
        return None, None

    splits, stages = zip(*map(split_on, range(len(operands[0].layout.splits))), strict=True)
    return splits, next((Home(axis, stage) for axis, stage in enumerate(stages) if stage is not None), None)


def _input(operand: _Operand, layout: Layout) -> Tensor:
    if operand.layout.arrangement != layout.arrangement:
        return moved(operand.local, operand.layout, layout).contiguous()  # as fused kernels need
    is_resizable = operand.is_written and isinstance(operand.tensor, DTensor)  # by `out=`
    return operand.local.detach() if is_resizable else operand.local


def _write(operand: _Operand, value: Tensor, layout: Layout) -> None:
    if tuple(value.shape) != layout.local_shape:
        raise RuntimeError(f"A DTensor cannot be resized, so this op cannot write to one of shape {layout.shape}.")
    operand.local.copy_(moved(value, layout, operand.layout))
    after_write(operand.tensor)


def _convert_gradients(operands: Sequence[_Operand], gives_plain: bool) -> None:
    """Give plain operands plain gradients, and DTensors gradients that all ranks agree on.

    A plain result, or a plain number such as a loss, may be each rank's own, and then so may the gradients.
    """
    differentiable = [each for each in operands if each.tensor.requires_grad]
    plains = [each.tensor for each in differentiable if not isinstance(each.tensor, DTensor)]
    for tensor in plains:
        _on_gradient(tensor, plain)
        if not (tensor.ndim or gives_plain or all(each.layout.is_replicated for each in operands)):
            agreed(tensor, operands[0].layout.mesh, MIXED)
    if gives_plain or any(not tensor.ndim for tensor in plains):
        for each in differentiable:
            if isinstance(each.tensor, DTensor) and (gives_plain or each.layout.is_replicated):
                _on_gradient(each.tensor, functools.partial(agreed_gradient, each.layout.summed()))


def _on_gradient(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    node, number = tensor.grad_fn, tensor.output_nr
    if node is not None:
        node.register_prehook(
            lambda all_: tuple(convert(x) if at == number and x is not None else x for at, x in enumerate(all_))
        )
    else:
        convert_gradients(tensor, convert)
