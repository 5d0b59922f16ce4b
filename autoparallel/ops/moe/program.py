"""The program that experts run on their rows: the model's own ops, applied to however many rows arrive."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ops.stretches import Stretch

# What a line does: its node's op, a grouped product or one of its gradients, a lookup by expert, a sum by expert,
# listing each row's expert, making rows of the elements that have arrived, or summing rows into those that leave.
PLAIN, PRODUCT, ROWS_GRADIENT, STACK_GRADIENT, LOOKUP, TOTAL, KEYS, TAKE, PUT = range(9)
GROUPED = (PRODUCT, ROWS_GRADIENT, STACK_GRADIENT)
# A PLAIN line gets these arguments from its result's extent, and these ops get their lengths from their operand's.
SHAPE_ARGUMENTS = ("size", "shape", "input_sizes")
SPLITS = aten_names("split split_with_sizes")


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


class Hidden(NamedTuple):
    """The experts' hidden units: how many there are, where values have them, and which values are sums over them."""

    size: int
    marks: Mapping[Value, Stretch]
    pending: frozenset[Value]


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
    hidden: Hidden | None = None  # None if the hidden units may not be split
    shapes: Mapping[Value, Shape] = field(default_factory=dict)  # those that a rank's share of the units makes smaller
    _narrowed: dict[int, Program] = field(default_factory=dict, init=False)

    def narrowed(self, units: int) -> Program:
        """Return the program of a rank that has this many of the hidden units."""
        if not (hidden := self.hidden) or units == hidden.size:
            return self

        def narrow(shape: Shape, value: Value) -> Shape:
            dim = hidden.marks[value].dim
            return (*shape[:dim], shape[dim] // hidden.size * units, *shape[dim + 1 :])

        if units not in self._narrowed:
            extents = {
                x: e._replace(shape=narrow(e.shape, x)) if x in hidden.marks else e for x, e in self.extents.items()
            }
            shapes = {value: narrow(value.shape, value) for value in hidden.marks}
            self._narrowed[units] = replace(self, extents=extents, shapes=shapes, hidden=None)
        return self._narrowed[units]

    def expert_numel(self, stack: Value) -> int:
        return math.prod(self.shapes.get(stack, stack.shape)[1:])

    @cached_property
    def kept(self) -> list[Value]:
        """The values of forward that backward reads."""
        made = {*self.forward.tokens, *(value for line in self.forward.lines for value in line.writes)}
        read = [*(value for line in self.backward.lines for value in line.reads), *self.backward.rows]
        return [value for value in dict.fromkeys(read) if value in made]

    def row_nbytes(self, values: Iterable[Value]) -> int:
        """Return the total bytes of one row of each value. A view counts as the value that it views."""
        own = set(map(self.base_of, values))
        return sum(math.prod(self.extents[v].shape) * v.itemsize for v in own if self.has_rows(v))

    def base_of(self, value: Value) -> Value:
        return self._bases.get(value, value)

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
        return self.row_dim(value) is not None

    def row_dim(self, value: Value) -> int | None:
        return self.extents[value].dim if value in self.extents else None

    @cached_property
    def _bases(self) -> dict[Value, Value]:
        found: dict[Value, Value] = {}
        for line in (*self.forward.lines, *self.backward.lines):
            if self.is_view(line):
                found.update(dict.fromkeys(line.writes, found.get(line.reads[0], line.reads[0])))
        return found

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
