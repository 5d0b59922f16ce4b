"""The dimensions along which each op can run on every shard separately. An op that is not listed has none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat.ops import has_tag
from compat.ops.writes import tensors_of

Labels = Sequence[int | None]  # for each dimension of an operand, the dimension of the results that it becomes


class Rule(NamedTuple):
    """The labels of an op's dimensions along which it can run on shards.

    Along a labelled dimension, a part of the results depends only on the same part of the operands.
    """

    labels: Callable[[str, Tensor], Labels]  # given an argument's name and one of its tensors
    shape_argument: str | None = None  # the argument that holds the results' shape, if there is one


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = names(
    """
    _to_copy clone copy fill zero empty_like full_like ones_like zeros_like complex polar floor_divide masked_fill
    leaky_relu hardswish __and__ __or__ __xor__ elu_backward hardtanh_backward leaky_relu_backward softplus_backward
    _pin_memory _fused_adagrad _fused_adam _fused_adamw _fused_sgd _amp_foreach_non_finite_check_and_unscale
    """
)
_FOREACH = names(
    """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc zero
    """
)
_ALONG_A_DIMENSION = names(
    """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data cat cummax cummin cumprod cumsum gather
    logcumsumexp scatter scatter_add sort topk
    """
)
_REDUCTIONS = names(
    """
    all amax amin any argmax argmin count_nonzero linalg_vector_norm logsumexp max mean median min nansum prod std
    std_mean sum var var_mean
    """
)


def name_of(op: Any) -> str:
    """Return the name that an ATen op shares with its in-place variant, and "" for any other op."""
    name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def is_elementwise(op: Any) -> bool:
    """Return whether each element of the results depends only on the same element of the broadcast operands."""
    name = name_of(op)
    if name in _ELEMENTWISE or (name.startswith("_foreach_") and name.removeprefix("_foreach_") in _FOREACH):
        return True
    pure = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None) if name else None
    # Torch tags only some in-place variants, and also `equal`, which returns a bool.
    return (has_tag(op, "pointwise") or has_tag(pure, "pointwise")) and str(op._schema.returns[0].type) == "Tensor"


def reduced_dims(named: Mapping[str, Any]) -> list[int] | None:
    """Return the dimensions that a reduction removes.

    Return None if they are invalid, and for `dim=[]`, which ops interpret differently.
    """
    ndim, dim = named["self"].ndim, named.get("dim")
    dims = range(ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    is_valid = all(-ndim <= each < ndim for each in dims) and len({each % ndim for each in dims}) == len(dims)
    return sorted(each % ndim for each in dims) if is_valid and dims else None


def _broadcast(named: Mapping[str, Any]) -> Rule:
    operands = tensors_of(list(named.values()))
    ndim = max(operand.ndim for operand in operands)
    is_wide = {dim for x in operands for dim, size in enumerate(x.shape, ndim - x.ndim) if size != 1}
    return Rule(
        lambda _, x: [None if size == 1 and dim in is_wide else dim for dim, size in enumerate(x.shape, ndim - x.ndim)]
    )


def _along(dim: int, ndim: int, shape_argument: str | None = None) -> Rule:
    labels = [None if each == dim % max(ndim, 1) else each for each in range(ndim)]
    return Rule(lambda _, x: labels if x.ndim == ndim else [None] * x.ndim, shape_argument)


def _inserting(dim: int, ndim: int, shape_argument: str | None = None) -> Rule:
    """Return the rule of an op whose results have one more dimension, at `dim`, than its operands' `ndim`."""
    return Rule(lambda _, x: [each + (each >= dim % (ndim + 1)) for each in range(x.ndim)], shape_argument)


def _reducing(named: Mapping[str, Any]) -> Rule | None:
    dims, ndim = reduced_dims(named), named["self"].ndim
    if dims is None:
        return None
    kept = [dim for dim in range(ndim) if dim not in dims or named.get("keepdim")]
    return Rule(lambda _, x: [None if dim in dims else kept.index(dim) for dim in range(ndim)])


def _product(left: str, batch: Labels) -> Rule:
    """Return the rule of a matrix product. The dimension that it sums over is never split."""
    rows, columns = len(batch), len(batch) + 1
    return Rule(lambda name, x: [*batch, rows, None] if name == left else [*batch, None, columns])


def rule_for(op: Any, named: Mapping[str, Any]) -> Rule | None:
    name = name_of(op)
    if is_elementwise(op):
        return _broadcast(named)
    if any(argument.is_out for argument in op._schema.arguments):
        return None
    first = tensors_of(list(named.values()))[0]
    if name in _ALONG_A_DIMENSION:
        return _along(named.get("dim", -1), first.ndim)  # a stable sort may leave it out
    if name in _REDUCTIONS and "other" not in named:
        return _reducing(named)
    match name:
        case "slice_backward" if tuple(named["input_sizes"]) == tuple(first.shape):  # the backward of a full slice, `:`
            return Rule(lambda _, x: range(x.ndim), "input_sizes")
        case "slice_backward":
            return _along(named["dim"], first.ndim, "input_sizes")
        case "select_backward":
            return _inserting(named["dim"], first.ndim, "input_sizes")
        case "stack":
            return _inserting(named["dim"], first.ndim)
        case "mm":
            return _product("self", [])
        case "bmm":
            return _product("self", [0])
    return None
