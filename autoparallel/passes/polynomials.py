"""Polynomials with float coefficients, for proving that two formulas are one function."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable

Monomial = tuple[str, ...]  # the names of its factors, sorted


class Polynomial:
    """A sum of monomials. Arithmetic works between two of them, and with a number on the right."""

    def __init__(self, terms: Iterable[tuple[Monomial, float]]) -> None:
        sums: dict[Monomial, float] = defaultdict(float)
        for monomial, coefficient in terms:
            sums[monomial] += coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}

    @staticmethod
    def of(term: Polynomial | str | float) -> Polynomial:
        """Return a polynomial as it is, a variable of that name, or a constant."""
        if isinstance(term, Polynomial):
            return term
        return Polynomial([((term,), 1.0) if isinstance(term, str) else ((), term)])

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self + other * -1

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        ours, theirs = self.terms.items(), Polynomial.of(other).terms.items()
        return Polynomial((tuple(sorted(left + right)), a * b) for left, a in ours for right, b in theirs)

    def __pow__(self, exponent: int) -> Polynomial:
        return functools.reduce(operator.mul, [self] * exponent, Polynomial.of(1))

    def equals(self, other: Polynomial, tolerance: float) -> bool:
        """Return whether both have the same monomials, with coefficients within a relative `tolerance`."""
        if self.terms.keys() != other.terms.keys():
            return False
        return all(math.isclose(a, other.terms[monomial], rel_tol=tolerance) for monomial, a in self.terms.items())
