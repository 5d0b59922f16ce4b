"""Run the steps of a program on one device, for however many rows have arrived."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autoparallel.ir.nodes import Value, map_args
from autoparallel.ops.moe.groups import matrices_gradient
from autoparallel.ops.moe.program import (
    GROUPED,
    KEYS,
    LOOKUP,
    PLAIN,
    PUT,
    ROWS_GRADIENT,
    SHAPE_ARGUMENTS,
    SPLITS,
    STACK_GRADIENT,
    TAKE,
    TOTAL,
    Line,
    Program,
)
from autoparallel.ops.moe.routing import Arrived
from autoparallel.ops.moe.steps import Step, Steps
from compat import kernels, ops
from compat.compile.pieces import AnyLength

_VIEWS = ("aten::view", "aten::_unsafe_view")


def _sums_by_expert(rows: Tensor, ends: Tensor) -> Tensor:
    """Sum each expert's rows in float32 and in a fixed order. `index_put_` would round the sum after each row."""
    numbers, starts = torch.arange(len(rows), device=rows.device), F.pad(ends[:-1], (1, 0)).long()
    return F.embedding_bag(numbers, rows.reshape(len(rows), -1), starts, mode="sum")


def _sums_by_table(rows: Tensor, table: Tensor) -> Tensor:
    """Return `Picking.put_back` as a gather and a sum, into which a compiler fuses the ops that make the rows."""
    if table.shape[1] == 1:
        return rows[table[:, 0]]
    is_real = (table >= 0).view(*table.shape, *[1] * (rows.ndim - 1))
    return torch.where(is_real, rows[table.clamp(min=0)], 0).sum(1)


class Interpreter:
    """Runs the steps of one half of a program on one device. `kernel(dtype)` returns the device's grouped product.

    With `is_deterministic`, every rank compiles the fused steps to kernels that round alike.
    """

    def __init__(
        self, program: Program, steps: Steps, device: torch.device, kernel: Callable[[Any], Any], is_deterministic: bool
    ) -> None:
        self._program, self._steps, self._device = program, steps, device
        every = [*steps.urgent, *steps.rest]
        products = [line.writes[0] for step in every for line in step.lines if line.role in GROUPED]
        self._kernels = {result: kernel(result.dtype) for result in products}
        self._compiled = {
            id(step): AnyLength(functools.partial(self._as_one, step), is_deterministic)
            for step in every
            if step.is_fused
        }

    def run(self, steps: Sequence[Step], held: dict[Value, Tensor], arrived: Arrived, count: int) -> None:
        """Run steps on `count` rows. `held` has the values that they read, and receives those that they write."""
        for step in steps:
            if not (step.is_fused and self._run_fused(step, held, arrived, count)):
                for line in step.lines:
                    held.update(zip(line.writes, self._line(line, held, arrived, count), strict=True))
                for value in {value for line in step.lines for value in line.writes}.difference(step.writes):
                    del held[value]
            for value in step.done:
                del held[value]

    def _run_fused(self, step: Step, held: dict[Value, Tensor], arrived: Arrived, count: int) -> bool:
        """Run a step as compiled kernels and return True, unless a length is 1, which would be compiled again."""
        tensors = [held[value] for value in step.reads]
        dims = [0 if x in self._steps.arriving else self._program.row_dim(x) for x in step.reads]
        for line in (line for line in step.lines if line.role in (TAKE, PUT)):
            picking = arrived.pickings[repeats := self._steps.repeats(line)]
            tensors.append(picking.index if line.role == TAKE else picking.table(repeats))
        tensors.append(arrived.keys[:count])
        dims += [0] * (len(tensors) - len(dims))
        if any(dim is not None and tensor.shape[dim] < 2 for tensor, dim in zip(tensors, dims, strict=True)):
            return False
        held.update(zip(step.writes, self._compiled[id(step)](tensors, dims), strict=True))
        return True

    def _as_one(self, step: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run a step on the values that it reads, an index for each TAKE and PUT, and a tensor as long as the rows."""
        held, indices = dict(zip(step.reads, tensors, strict=False)), iter(tensors[len(step.reads) :])
        for line in step.lines:
            if line.role == PLAIN:
                held.update(zip(line.writes, self._plain(line, held, tensors[-1].shape[0]), strict=True))
            else:
                given, index = held[line.reads[0]], next(indices)
                held[line.writes[0]] = given[index] if line.role == TAKE else _sums_by_table(given, index)
        return tuple(held[value] for value in step.writes)

    def _line(self, line: Line, held: Mapping[Value, Tensor], arrived: Arrived, count: int) -> list[Tensor]:
        if line.role == PLAIN:
            return self._plain(line, held, count)
        return [self._by_expert(line, arrived, *map(held.__getitem__, line.reads))]

    def _plain(self, line: Line, held: Mapping[Value, Tensor], count: int) -> list[Tensor]:
        node, reads = line.node, iter(line.reads)
        op, args = node.op, map_args(node.args, lambda _: held[next(reads)])
        if extent := self._program.extents.get(line.writes[0]):
            args |= {name: extent.of(count) for name in SHAPE_ARGUMENTS if isinstance(args.get(name), list | tuple)}
            if node.kind in _VIEWS and "size" in args:
                return [args["self"].reshape(args["size"])]
            if self._program.only_reshapes(line):
                return [args["self"].reshape(extent.of(count))]
        if node.kind in SPLITS and (shape := self._program.shapes.get(line.reads[0])):
            own, whole = shape[args["dim"]], line.reads[0].shape[args["dim"]]
            args |= {"split_size": args["split_size"] * own // whole} if "split_size" in args else {}
            args |= {"split_sizes": [x * own // whole for x in args["split_sizes"]]} if "split_sizes" in args else {}
        if "device" in args or (not node.operands and ops.takes_argument(op, "device")):
            args["device"] = self._device
        positional, keywords = ops.call_arguments(op, args)
        results = op(*positional, **keywords)
        return [results[value.index] for value in node.values] if node.packed else [results]

    def _by_expert(self, line: Line, arrived: Arrived, *tensors: Tensor) -> Tensor:
        (result,), keys, ends = line.writes, arrived.keys, arrived.ends
        if line.role in (TAKE, PUT):
            picking = arrived.pickings[self._steps.repeats(line)]
            return picking.take(tensors[0]) if line.role == TAKE else picking.put_back(tensors[0])
        if line.role == KEYS:
            return (keys + arrived.first).to(result.dtype)
        if line.role == LOOKUP:
            return tensors[0].index_select(0, keys)
        if line.role == TOTAL:
            return _sums_by_expert(tensors[0], ends).view(len(ends), *tensors[0].shape[1:])
        kernel = self._kernels[result]
        offs: Any = np.cumsum(arrived.sizes()) if kernel is kernels.looped_mm else ends
        if line.role == STACK_GRADIENT:
            return matrices_gradient(kernel, tensors[0], tensors[1], tensors[2], offs)
        return kernel(tensors[0], tensors[1].mT if line.role == ROWS_GRADIENT else tensors[1], offs)
