"""The program that experts run on their rows: the model's own ops, applied to however many rows arrive."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autoparallel.ir.nodes import Node, Value, map_args
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ops.moe.groups import matrices_gradient
from compat import kernels, ops

# What a line does: its node's op, a grouped product or one of its gradients, a lookup by expert, a sum by expert, or
# listing each row's expert.
PLAIN, PRODUCT, ROWS_GRADIENT, STACK_GRADIENT, LOOKUP, TOTAL, KEYS = range(7)
GROUPED = (PRODUCT, ROWS_GRADIENT, STACK_GRADIENT)
_SHAPE_ARGUMENTS = ("size", "shape", "input_sizes")
_VIEWS = ("aten::view", "aten::_unsafe_view")


class Extent(NamedTuple):
    """A value's shape for one row, and the dimension that grows with the rows."""

    shape: Shape
    dim: int | None

    def of(self, rows: int) -> list[int]:
        return [size * rows if dim == self.dim else size for dim, size in enumerate(self.shape)]


class Line(NamedTuple):
    """One operation of a program. A PLAIN line runs its node's op with `reads` in place of the node's operands."""

    role: int
    node: Node
    reads: Sequence[Value]
    writes: Sequence[Value]

    def as_node(self) -> Node:
        if self.reads == self.node.operands:
            return self.node
        node = self.node.copy()
        node.replace_inputs(self.reads, [])
        return node


class Arrived(NamedTuple):
    """The rows that have arrived at a rank, sorted by expert."""

    keys: Tensor  # each row's expert, counted from the rank's first
    ends: Tensor  # where each expert's rows end
    first: int  # the number of the rank's first expert
    sizes: Callable[[], Sequence[int]]  # returns each expert's count, for which the host waits at most once


@dataclass(eq=False)
class Half:
    """The forward or the backward of a program, with its inputs and results.

    A stack has the experts as its first dimension. A shared value has neither rows nor experts.
    """

    lines: list[Line] = field(default_factory=list)
    tokens: dict[Value, int] = field(default_factory=dict)  # the input rows, each with how many repeat one token
    stacks: list[Value] = field(default_factory=list)
    shared: list[Value] = field(default_factory=list)
    rows: dict[Value, int] = field(default_factory=dict)  # the result rows, each with how many sum to one token
    stack_sums: list[Value] = field(default_factory=list)
    shared_sums: list[Value] = field(default_factory=list)

    @property
    def sums(self) -> list[Value]:
        return self.stack_sums + self.shared_sums

    @cached_property
    def in_turn(self) -> tuple[list[Line], list[Line]]:
        """The lines that the result rows need, and the other lines, which run while those rows travel."""
        needed, urgent, rest = set(self.rows), list[Line](), list[Line]()
        for line in reversed(self.lines):
            is_urgent = not needed.isdisjoint(line.writes)
            needed.update(line.reads if is_urgent else ())
            (urgent if is_urgent else rest).append(line)
        return urgent[::-1], rest[::-1]


@dataclass(eq=False, repr=False)
class Program:
    """The forward and backward of a layer's experts.

    With `one_by_one`, the lines are those of a single expert, and run for each expert in turn.
    """

    forward: Half
    backward: Half
    extents: Mapping[Value, Extent]
    one_by_one: bool = False

    @cached_property
    def kept(self) -> list[Value]:
        """The values of forward that backward reads."""
        made = {*self.forward.tokens, *(value for line in self.forward.lines for value in line.writes)}
        read = [*(value for line in self.backward.lines for value in line.reads), *self.backward.rows]
        return [value for value in dict.fromkeys(read) if value in made]

    def row_nbytes(self, values: Iterable[Value]) -> int:
        """Return the total bytes of one row of each value. A view counts as the value that it views."""
        own = {self._bases.get(value, value) for value in values}
        return sum(math.prod(self.extents[v].shape) * v.itemsize for v in own if self.has_rows(v))

    def only_reshapes(self, line: Line) -> bool:
        """Return whether a line is a squeeze or a sum that can run as a reshape.

        A real squeeze would also drop the dimension of a single row. A sum over one expert or choice adds nothing.
        """
        if line.role != PLAIN or line.node.kind not in ("aten::squeeze", "aten::sum"):
            return False
        (read,), (written,) = line.reads, line.writes
        forms = [(math.prod(e.shape), e.dim is None, v.dtype) for v in (read, written) if (e := self.extents.get(v))]
        return len(forms) == 2 and forms[0] == forms[1]

    def is_view(self, line: Line) -> bool:
        return line.role == PLAIN and (line.node.is_view or self.only_reshapes(line))

    def has_rows(self, value: Value) -> bool:
        return value in self.extents and self.extents[value].dim is not None

    @cached_property
    def _bases(self) -> dict[Value, Value]:
        found: dict[Value, Value] = {}
        for line in (*self.forward.lines, *self.backward.lines):
            if self.is_view(line):
                found.update(dict.fromkeys(line.writes, found.get(line.reads[0], line.reads[0])))
        return found

    def last_reads(self, half: Half) -> list[list[Value]]:
        """Return, for each line in running order, the values that can be freed after it."""
        seen, found = {*half.sums, *(self.kept if half is self.forward else ())}, []
        urgent, rest = half.in_turn
        for at, line in reversed(list(enumerate([*urgent, *rest]))):
            seen.update(half.rows if at == len(urgent) - 1 else ())
            found.append([value for value in dict.fromkeys([*line.reads, *line.writes]) if value not in seen])
            seen.update(found[-1])
        return found[::-1]

    def most_row_nbytes(self, half: Half) -> int:
        """Return the most bytes per row that are alive at once, besides those that are kept for backward."""
        alive, kept = {*half.tokens}, self.row_nbytes(self.kept)
        most = 0
        for line, done in zip(itertools.chain(*half.in_turn), self.last_reads(half), strict=True):
            alive.update(line.writes)
            most = max(most, self.row_nbytes([*alive, *self.kept]) - kept)
            alive.difference_update(done)
        return most

    @cached_property
    def _text(self) -> str:
        numbers: dict[Value, int] = {}

        def named(value: Value) -> str:
            return f"{numbers.setdefault(value, len(numbers))}:{self.extents.get(value) or value}{value.dtype}"

        parts: list[Any] = [self.one_by_one]
        for half in (self.forward, self.backward):
            groups = half.tokens, half.stacks, half.shared, half.rows, half.stack_sums, half.shared_sums
            parts += [*half.tokens.values(), *half.rows.values(), *([*map(named, group)] for group in groups)]
            for line in half.lines:
                call = (line.node.op, line.node.args) if line.role == PLAIN else line.role
                parts.append((call, [*map(named, line.reads)], [*map(named, line.writes)]))
        return str(parts)

    def __repr__(self) -> str:
        """Return a text that is equal for equal programs, so that a node's signature says all that it computes."""
        return self._text


def _sums_by_expert(rows: Tensor, ends: Tensor) -> Tensor:
    """Sum each expert's rows in float32 and in a fixed order. `index_put_` would round the sum after each row."""
    numbers, starts = torch.arange(len(rows), device=rows.device), F.pad(ends[:-1], (1, 0)).long()
    return F.embedding_bag(numbers, rows.reshape(len(rows), -1), starts, mode="sum")


class Interpreter:
    """Runs one half of a program on one device. `kernel(dtype)` returns the device's grouped product."""

    def __init__(self, program: Program, half: Half, device: torch.device, kernel: Callable[[Any], Any]) -> None:
        self._program, self._half, self._device = program, half, device
        self._kernels = {line.writes[0]: kernel(line.writes[0].dtype) for line in half.lines if line.role in GROUPED}
        lines, turn = list(zip(itertools.chain(*half.in_turn), program.last_reads(half), strict=True)), half.in_turn[0]
        self._urgent, self._rest = lines[: len(turn)], lines[len(turn) :]

    def rows(self, held: dict[Value, Tensor], arrived: Arrived, count: int) -> list[Tensor]:
        """Run the lines that the result rows need, and return those rows.

        `held` has the half's inputs, and receives what the lines write.
        """
        self._run(self._urgent, held, arrived, count)
        return [held[value] for value in self._half.rows]

    def sums(self, held: dict[Value, Tensor], arrived: Arrived, count: int) -> list[Tensor]:
        self._run(self._rest, held, arrived, count)
        return [held[value] for value in self._half.sums]

    def _run(
        self, lines: Sequence[tuple[Line, list[Value]]], held: dict[Value, Tensor], arrived: Arrived, count: int
    ) -> None:
        for line, done in lines:
            if line.role == PLAIN:
                held.update(zip(line.writes, self._plain(line, held, count), strict=True))
            else:
                held[line.writes[0]] = self._by_expert(line, arrived, *map(held.__getitem__, line.reads))
            for value in done:
                del held[value]

    def _plain(self, line: Line, held: Mapping[Value, Tensor], count: int) -> list[Tensor]:
        node, reads = line.node, iter(line.reads)
        op, args = node.op, map_args(node.args, lambda _: held[next(reads)])
        if extent := self._program.extents.get(line.writes[0]):
            args |= {name: extent.of(count) for name in _SHAPE_ARGUMENTS if isinstance(args.get(name), list | tuple)}
            if node.kind in _VIEWS and "size" in args:
                return [args["self"].reshape(args["size"])]
            if self._program.only_reshapes(line):
                return [args["self"].reshape(extent.of(count))]
        if "device" in args or (not node.operands and ops.takes_argument(op, "device")):
            args["device"] = self._device
        positional, keywords = ops.call_arguments(op, args)
        results = op(*positional, **keywords)
        return [results[value.index] for value in node.values] if node.packed else [results]

    def _by_expert(self, line: Line, arrived: Arrived, *tensors: Tensor) -> Tensor:
        (result,), keys, ends = line.writes, arrived.keys, arrived.ends
        if line.role == KEYS:
            return (keys + arrived.first).to(result.dtype)
        if line.role == LOOKUP:
            return tensors[0].index_select(0, keys)
        if line.role == TOTAL:
            return _sums_by_expert(tensors[0], ends).view(len(ends), *result.shape[1:])
        kernel = self._kernels[result]
        offs: Any = np.cumsum(arrived.sizes()) if kernel is kernels.looped_mm else ends
        if line.role == STACK_GRADIENT:
            return matrices_gradient(kernel, tensors[0], tensors[1], tensors[2], offs)
        return kernel(tensors[0], tensors[1].mT if line.role == ROWS_GRADIENT else tensors[1], offs)
