"""Rewrite the ops that read a tensor's raw memory, so that no op depends on the strides that a shard has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.sharding.layout import Shape

aten = torch.ops.aten
_READS, _WRITES = ("aten::as_strided", "aten::as_strided_copy"), "aten::as_strided_scatter"


def spell_out_strides(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    """Rewrite `as_strided` or its scatter to act on a flat tensor that holds the traced memory in order."""
    if node.kind not in (*_READS, _WRITES) or node.scalars or any(value.stride is None for value in node.operands):
        return [node]
    tensor, steps = node["self"], _Steps(node)
    offset = tensor.offset if node["storage_offset"] is None else node["storage_offset"]
    window = (tuple(node["size"]), tuple(node["stride"]), offset)
    memory = steps.memory_of(tensor)
    if node.kind == _WRITES:
        # Without the copy, a later window on the result would be traced back to the memory of the source.
        memory = steps.copy(steps.write(memory, node["src"], *window))
        window = (tensor.shape, tensor.stride, tensor.offset)
    replaced[node.result] = steps.read(memory, *window)
    return steps.nodes


def dense_order(shape: Shape, stride: Shape, offset: int = 0) -> list[int] | None:
    """Return the dimensions in memory order, outermost first.

    Return None unless the elements fill memory from its start with no gap or overlap.
    """
    order = sorted(range(len(shape)), key=lambda dim: -stride[dim])
    dense = all(
        shape[dim] == 1 or stride[dim] == math.prod(shape[inner] for inner in order[at + 1 :])
        for at, dim in enumerate(order)
    )
    return order if dense and not offset else None


class _Steps:
    """Builds the nodes that replace one strided op. A window on all of memory becomes a reshape, which can be split."""

    def __init__(self, origin: Node) -> None:
        self.origin = origin
        self.nodes: list[Node] = []

    def _add(self, op: Any, shape: Sequence[int], args: dict[str, Any]) -> Value:
        node = self.origin.sibling(f"step{len(self.nodes)}", op.name(), op, args, op.is_view)
        self.nodes.append(node)
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return node.add_result(shape, self.origin.result.dtype, stride)

    def _permute(self, value: Value, order: list[int]) -> Value:
        return self._add(aten.permute.default, [value.shape[dim] for dim in order], {"self": value, "dims": order})

    def _view(self, value: Value, shape: Sequence[int]) -> Value:
        return self._add(aten.view.default, shape, {"self": value, "size": list(shape)})

    def copy(self, value: Value) -> Value:
        return self._add(aten.clone.default, value.shape, {"self": value})

    def memory_of(self, value: Value) -> Value:
        while value.node.is_view and value.node.operands[0].dtype == value.dtype and value.node.operands[0].stride:
            value = value.node.operands[0]
        stride = value.stride or ()
        numel = value.offset + 1 + sum((size - 1) * step for size, step in zip(value.shape, stride, strict=True))
        zeros = self._add(aten.zeros.default, [numel], {"size": [numel], "dtype": value.dtype})
        return self.write(zeros, value, value.shape, stride, value.offset)

    def write(self, memory: Value, value: Value, shape: Shape, stride: Shape, offset: int) -> Value:
        order = dense_order(shape, stride, offset)
        if order is not None and value.numel == memory.numel:
            return self._view(self._permute(value, order), memory.shape)
        window = {"size": list(shape), "stride": list(stride), "storage_offset": offset}
        return self._add(aten.as_strided_scatter.default, memory.shape, {"self": memory, "src": value, **window})

    def read(self, memory: Value, shape: Shape, stride: Shape, offset: int) -> Value:
        order = dense_order(shape, stride, offset)
        if order is not None and math.prod(shape) == memory.numel:
            stored = self._view(memory, [shape[dim] for dim in order])
            value = self._permute(stored, [order.index(dim) for dim in range(len(shape))])
        else:
            window = {"size": list(shape), "stride": list(stride), "storage_offset": offset}
            value = self._add(aten.as_strided.default, shape, {"self": memory, **window})
        value.stride, value.offset = stride, offset
        return value
