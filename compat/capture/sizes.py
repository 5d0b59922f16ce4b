"""Create symbolic sizes, and evaluate them for the inputs of a later call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Evaluator = Callable[[Any], int | float | bool | None]
Shapes = tuple[tuple[int, ...], ...]
# A name for each dimension of each input tensor. Equal names share a symbol, and None stands for a fixed size.
Names = tuple[tuple[Hashable, ...], ...]


class Sizes:
    """The symbols that stand for the dimensions of one capture's input tensors."""

    def __init__(self, shape_env: Any, dynamic: bool | Names) -> None:
        self.are_named = not isinstance(dynamic, bool)
        self._named: dict[Hashable, Any] = {}
        self._shape_env = shape_env
        self._dynamic = dynamic
        self._dims: list[tuple[Any, ...]] = []
        self.sample: Shapes = ()
        self.evaluator = functools.lru_cache(maxsize=256)(self._evaluator)

    def add_input(self, shape: Sequence[int]) -> list[Any]:
        """Register the next input tensor, and return the shape to trace it with. Sizes of 0 and 1 stay static."""
        count = len(self._dims)
        own = [(count, dim) if self._dynamic else None for dim in range(len(shape))]
        names = own if isinstance(self._dynamic, bool) else self._dynamic[count]
        for dim, (name, size) in enumerate(zip(names, shape, strict=True)):
            if name is not None and size > 1 and name not in self._named:
                self._named[name] = self._symbol(size, dim)
        traced = [self._named.get(name, size) for name, size in zip(names, shape, strict=True)]
        self._dims.append(tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in traced))
        self.sample += (tuple(shape),)
        return traced

    def _symbol(self, size: int, dim: int) -> Any:
        from torch._dynamo.source import LocalSource, TensorProperty, TensorPropertySource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = TensorPropertySource(LocalSource(f"input{len(self._dims)}"), TensorProperty.SIZE, dim)
        symbol = self._shape_env.create_symbol(size, source, dynamic_dim=DimDynamic.DYNAMIC)
        return self._shape_env.create_symintnode(symbol, hint=size, source=source)

    def symbol(self, tensor: int, dim: int) -> sympy.Symbol | None:
        """Return the symbol that a dimension of an input grows with, or None if the graph holds for one size only."""
        size = self._shape_env.replace(sympy.sympify(self._dims[tensor][dim]))
        return next((symbol for symbol in size.free_symbols if (size - symbol).is_number), None)

    def values(self, shapes: Shapes) -> dict[sympy.Symbol, sympy.Integer]:
        """Return the value of each symbol for inputs of these shapes."""
        pairs = (pair for dims, shape in zip(self._dims, shapes, strict=True) for pair in zip(dims, shape, strict=True))
        return {dim: sympy.Integer(size) for dim, size in pairs if isinstance(dim, sympy.Symbol)}

    def _evaluator(self, shapes: Shapes) -> Evaluator | None:
        if [len(shape) for shape in shapes] != [len(dims) for dims in self._dims]:
            return None
        values: dict[sympy.Symbol, sympy.Integer] = {}
        for dims, shape in zip(self._dims, shapes, strict=True):
            for dim, size in zip(dims, shape, strict=True):
                if isinstance(dim, sympy.Symbol):
                    bounds = self._shape_env.var_to_range[dim]
                    if not bounds.lower <= size <= bounds.upper:
                        return None
                    if values.setdefault(dim, sympy.Integer(size)) != size:
                        return None
                elif dim != size:
                    return None

        @functools.cache
        def substitute(expression: Any) -> int | float | bool | None:
            return number_of(expression.xreplace(values))

        def evaluate(value: Any) -> int | float | bool | None:
            return substitute(value.node.expr) if isinstance(value, SYMBOLIC) else value

        conditions = [guard.expr for guard in self._shape_env.guards]
        conditions += [sympy.Eq(symbol, value) for symbol, value in self._shape_env.replacements.items()]
        try:
            return None if any(substitute(condition) is False for condition in conditions) else evaluate
        except ZeroDivisionError:  # a later guard may divide by what an earlier one keeps from zero
            return None


def symbolic_size(expression: str) -> int:
    """Stand in for a number that depends on the inputs' sizes, in a graph that is only read. Calling it raises."""
    raise RuntimeError(f"This graph does not say how to compute {expression}.")


def known_value(value: Any) -> int | float | bool | None:
    """Return the number that a symbolic value always has, or None if it can vary."""
    return number_of(value.node.expr)


def layout_of(tensor: torch.Tensor) -> list[Any]:
    """Return a tensor's strides and offset in a form that can be compared without adding a guard."""
    return [
        size.node.expr if isinstance(size, SYMBOLIC) else size for size in (*tensor.stride(), tensor.storage_offset())
    ]


def number_of(expression: Any) -> int | float | bool | None:
    """Return the Python number that a sympy expression equals, or None if it has free symbols."""
    expression = sympy.sympify(expression)
    if expression.free_symbols:
        return None
    if isinstance(expression, sympy.logic.boolalg.Boolean):
        return bool(expression)
    return int(expression) if expression.is_integer else float(expression)


def declare_size(count: int) -> None:
    """Allow `count` to be used as a tensor's length, even if it was read from a tensor and is unknown in a trace."""
    from torch.fx.experimental import symbolic_shapes

    torch._check(count >= 0, lambda: f"A number of rows cannot be negative, but one is {count}.")
    if advise := getattr(symbolic_shapes, "_advise_is_size", None):
        advise(count)
