"""Compute the values that depend on no input, storing only one slice of each dimension in which they are constant."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoparallel.ir.nodes import Node, Value, map_args
from compat import ops

_MAX_NUMEL = 1 << 27
_ELEMENTWISE = frozenset({"aten::_to_copy", "aten::clone", "aten::where", "aten::masked_fill"})
_ANY_STRIDES = frozenset(
    f"aten::{name}" for name in ("expand", "unsqueeze", "squeeze", "slice", "select", "t", "transpose", "permute")
)
_FILLS = ("aten::zeros", "aten::ones", "aten::full")


class TooLargeError(Exception):
    """A value cannot be evaluated, because it is too large or its data is on `meta`."""


def is_elementwise(node: Node) -> bool:
    return (node.kind in _ELEMENTWISE or ops.has_tag(node.op, "pointwise")) and not node.packed


def call(node: Node, args: Mapping[str, Any]) -> Any:
    positional, keywords = ops.call_arguments(node.op, args)
    return node.op(*positional, **keywords)


def shrunk(tensor: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """Return a view with size 1 along those of `dims` (by default all) whose stride is 0."""
    for dim in range(tensor.ndim) if dims is None else dims:
        if not tensor.stride(dim) and tensor.shape[dim]:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _without_repeats(tensor: Tensor) -> Tensor:
    tensor = shrunk(tensor)
    for dim, size in enumerate(tensor.shape):
        if size > 1 and torch.equal(tensor, tensor.narrow(dim, 0, 1).expand_as(tensor)):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _require_room(*shapes: Sequence[int]) -> None:
    if math.prod(torch.broadcast_shapes(*shapes)) > _MAX_NUMEL:
        raise TooLargeError


class Evaluator:
    def __init__(self, constants: Mapping[str, Tensor]) -> None:
        self._constants = constants
        self._known: dict[Value, Tensor] = {}

    def __call__(self, value: Value) -> Tensor:
        if value not in self._known:
            self._known[value] = _without_repeats(self._compute(value)).expand(value.shape)
        return self._known[value]

    def _compute(self, value: Value) -> Tensor:
        """Compute a value, in a shape that expands to the value's own."""
        node = value.node
        if node.kind == "constant":
            if self._constants[str(node.key)].is_meta:
                raise TooLargeError
            return self._constants[str(node.key)].cpu()
        if node.kind in _FILLS:
            return call(node, node.args | {"size": []})
        operands = {operand: self(operand) for operand in node.operands}
        if node.kind in ("aten::cat", "aten::cumsum") and value.ndim and all(each.numel for each in operands):
            others = set(range(value.ndim)) - {node["dim"] % value.ndim}
            dims = [dim for dim in others if all(shrunk(x).shape[dim] == 1 for x in operands.values())]
            operands = {operand: shrunk(tensor, dims) for operand, tensor in operands.items()}
            _require_room([1 if dim in dims else size for dim, size in enumerate(value.shape)])
        elif node.kind == "aten::index" and len(node.operands) == node["self"].ndim + 1:
            source = shrunk(operands[node["self"]])
            pairs = zip(source.shape, (shrunk(operands[index]) for index in node["indices"]), strict=True)
            indices = [index if size > 1 else index.new_zeros([1] * index.ndim) for size, index in pairs]
            _require_room(*(index.shape for index in indices))
            return source[tuple(indices)]
        elif is_elementwise(node):
            operands = {operand: shrunk(tensor) for operand, tensor in operands.items()}
            _require_room(*(tensor.shape for tensor in operands.values()))
        elif node.kind not in _ANY_STRIDES:
            _require_room([max(each.numel for each in (*node.values, *operands))])
            operands = {operand: tensor.contiguous() for operand, tensor in operands.items()}
        result = call(node, map_args(node.args, operands.__getitem__))
        return result[value.index] if node.packed else result
