"""Find out which of a dynamic capture's sizes and numbers depend on one dimension of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import sympy

from compat.capture.sizes import SYMBOLIC, number_of

# A prime that is far larger than any real size. A dimension of `3 * (n - 1)` elements can be read back from its value.
HUGE = 2**61 - 1
Values = Mapping[sympy.Symbol, sympy.Integer]


class _Evaluated:
    expression: Any


class Grown(int, _Evaluated):
    """A whole number that depends on the dimension that grows."""


class OtherInt(int, _Evaluated):
    """A whole number that depends on other sizes of the inputs, at its value for the sample."""


class OtherFloat(float, _Evaluated):
    """A float that depends on other sizes of the inputs, at its value for the sample."""


class Growth:
    """Evaluates symbolic values with one symbol set to `HUGE`, and the others as in the sample.

    A value that is no polynomial in that symbol, such as `n // 2`, is None. A comparison, minimum or maximum is decided
    as for the sample, and `conditions` collects what must hold for that.
    """

    def __init__(self, symbol: sympy.Symbol, sample: Values) -> None:
        self._symbol, self._sample = symbol, sample
        self._known: dict[Any, Any] = {}
        self.conditions: set[Any] = set()

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        expression = value.node.expr
        if expression not in self._known:
            self._known[expression] = found = self._evaluate(sympy.sympify(expression))
            if isinstance(found, _Evaluated):
                found.expression = expression
        return self._known[expression]

    def size(self, values: Values) -> int:
        return int(values[self._symbol])

    def holds(self, values: Values) -> bool:
        """Return whether every condition that was decided for the sample also holds at the sizes in `values`."""
        return all(bool(condition.xreplace(values)) for condition in self.conditions)

    def _evaluate(self, expression: Any) -> Any:
        if not expression.free_symbols:
            return number_of(expression)
        sampled = number_of(expression.xreplace(self._sample))
        if sampled is None:
            return None
        if isinstance(sampled, bool):
            self.conditions.add(expression if sampled else sympy.Not(expression))
            return sampled
        expression = sympy.expand(expression.replace(self._is_choice, self._chosen))
        if self._symbol not in expression.free_symbols:
            return (
                sampled if not expression.free_symbols else (OtherInt if type(sampled) is int else OtherFloat)(sampled)
            )
        if type(sampled) is not int or not expression.is_polynomial(self._symbol):
            return None
        grown = expression.xreplace({**self._sample, self._symbol: sympy.Integer(HUGE)})
        return Grown(grown) if grown.is_integer else None

    def _is_choice(self, expression: Any) -> bool:
        return type(expression).__name__ in ("Min", "Max") and self._symbol in expression.free_symbols

    def _chosen(self, choice: Any) -> Any:
        value = choice.xreplace(self._sample)
        chosen = next(arg for arg in choice.args if arg.xreplace(self._sample) == value)
        self.conditions.add(sympy.Eq(choice - chosen, 0))
        return chosen


def _replaced(argument: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_replaced(each, convert) for each in argument]
    return convert(argument.expression) if isinstance(argument, _Evaluated) else argument


def at_sizes(argument: Any, values: Values) -> Any:
    """Re-evaluate at other sizes a number that a `Growth` has evaluated, or a list of such numbers."""
    return _replaced(argument, lambda expression: number_of(expression.xreplace(values)))


def as_symbols(argument: Any) -> Any:
    """Return the formula, as text, of a number that a `Growth` has evaluated, or of each one in a list."""
    return _replaced(argument, str)
