"""Choose the handler that runs each op on a DTensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compat.dtensor import clipping, elementwise, general, reductions, views
from compat.dtensor.layouts import layout_of
from compat.dtensor.rules import is_elementwise, name_of, names
from compat.dtensor.tensor import wrap, wrap_view
from compat.eager.subclasses import is_composite
from compat.ops import call_arguments, is_view, name_arguments
from compat.ops.writes import changes_shape

aten = torch.ops.aten
Handler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]

# These losses are decomposed into ops that have rules, so that a sharded batch stays sharded.
_LOSSES = names(
    """
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits mse_loss mse_loss_backward
    nll_loss_backward nll_loss_forward nll_loss2d_backward nll_loss2d_forward
    """
)


def _new(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """Run `new_zeros` or a similar op.

    A contiguous result with the source's shape is sharded like the source, and any other is replicated.
    """
    named = name_arguments(op, args, kwargs)
    tensor, shape, stride = named["self"], tuple(named["size"]), named.get("stride")
    layout = layout_of(tensor).summed()
    is_alike = shape == layout.shape and (stride is None or tuple(stride) == layout.spec(tensor.dtype).stride)
    if stride is not None and not is_alike:
        whole = op(tensor._local_tensor, *args[1:], **kwargs)
        return wrap_view(whole, layout.replicated(shape), whole, None)
    layout = layout if is_alike else layout.replicated(shape)
    op = op if stride is None else aten.new_empty.default
    local_args, local_kwargs = call_arguments(op, named | {"self": tensor._local_tensor, "size": layout.local_shape})
    local_kwargs.pop("stride", None)
    return wrap(op(*local_args, **local_kwargs), layout)


def _on_the_shard(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op(args[0]._local_tensor, *args[1:], **kwargs)


def _refuse_collective(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    raise NotImplementedError(
        f"{op} cannot take a DTensor, which already stands for the same whole tensor on every rank. Use its "
        "full_tensor(), or its to_local() for this rank's part."
    )


_SPECIAL: dict[Any, Handler] = {
    aten.detach.default: views.alias,
    aten.alias.default: views.alias,
    aten.is_same_size.default: lambda op, args, kwargs: args[0].shape == args[1].shape,
    aten.is_pinned.default: _on_the_shard,
    aten.record_stream.default: _on_the_shard,
    aten._amp_foreach_non_finite_check_and_unscale_.default: elementwise.unscale,
    **dict.fromkeys([*reductions.SUMS, *reductions.COMBINED], reductions.reduce),
    aten._foreach_norm.Scalar: clipping.foreach_norm,
    aten.linalg_vector_norm.default: clipping.vector_norm,
    aten.stack.default: clipping.stack,
}


@functools.cache
def handler_of(op: Any) -> Handler:
    name, schema = name_of(op), op._schema
    if op in _SPECIAL:
        return _SPECIAL[op]
    if "c10d" in op.namespace:
        return _refuse_collective
    if is_composite(op):
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if changes_shape(op):
        return views.in_place
    if is_view(op) or name.startswith("unsafe_split"):
        return views.view
    if any(argument.is_out for argument in schema.arguments):
        return general.run
    if name in ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"):
        return _new
    if name in _LOSSES:
        return lambda op, args, kwargs: torch._decomp.decomposition_table[op](*args, **kwargs)
    if is_elementwise(op):
        takes_lists = any(str(argument.type) == "List[Tensor]" for argument in schema.arguments)
        return elementwise.on_lists if takes_lists else elementwise.on_tensors
    return elementwise.by_index if name.startswith("_foreach_") else general.run
