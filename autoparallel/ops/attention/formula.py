"""Describe a mask as a formula over vectors, each of which varies along the queries or along the keys.

A vector has the mask's four dimensions. A formula names a vector by its index in a list, and None stands for the
positions 0, 1, 2, ...
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

_OPPOSITES = {"le": "gt", "gt": "le", "lt": "ge", "ge": "lt"}


@dataclass(frozen=True)
class Flag:
    """A formula that is true where a vector is nonzero, or with `is_negated` where it is zero."""

    vector: int
    is_negated: bool = False


@dataclass(frozen=True)
class Comparison:
    """A formula that compares integers, such as `key <= query + offset`."""

    relation: str  # "le", "lt", "ge" or "gt"
    key: int | None = None
    query: int | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        if self.relation == "lt" and self.is_positional:  # so that a causal mask has one spelling
            object.__setattr__(self, "relation", "le")
            object.__setattr__(self, "offset", self.offset - 1)

    @property
    def is_positional(self) -> bool:
        return self.key is None and self.query is None


@dataclass(frozen=True)
class Junction:
    is_all: bool  # True for a conjunction of the terms, and False for a disjunction
    terms: tuple[Formula, ...]


Formula: TypeAlias = Flag | Comparison | Junction
TRUE, FALSE = Junction(True, ()), Junction(False, ())
CAUSAL = Comparison("le")


def terms_of(formula: Formula, is_all: bool = True) -> tuple[Formula, ...]:
    return formula.terms if isinstance(formula, Junction) and formula.is_all == is_all else (formula,)


def _joined(is_all: bool, formulas: Sequence[Formula]) -> Formula:
    terms = tuple(dict.fromkeys(term for formula in formulas for term in terms_of(formula, is_all)))
    if (decisive := FALSE if is_all else TRUE) in terms:
        return decisive
    return terms[0] if len(terms) == 1 else Junction(is_all, terms)


def all_of(*formulas: Formula) -> Formula:
    return _joined(True, formulas)


def any_of(*formulas: Formula) -> Formula:
    return _joined(False, formulas)


def negation(formula: Formula) -> Formula:
    if isinstance(formula, Flag):
        return replace(formula, is_negated=not formula.is_negated)
    if isinstance(formula, Comparison):
        return replace(formula, relation=_OPPOSITES[formula.relation])
    return Junction(not formula.is_all, tuple(map(negation, formula.terms)))


def bounds_of(formula: Formula) -> list[Comparison]:
    """Return the comparisons that must all hold, except pairs that together say that two vectors are equal."""
    found = [term for term in terms_of(formula) if isinstance(term, Comparison)]
    sides = {term: {replace(term, relation="le"), replace(term, relation="ge")} for term in found}
    return [term for term in found if term.is_positional or not sides[term] <= sides.keys()]


def has_documents(formula: Formula) -> bool:
    """Return whether the formula keeps a row's documents apart, by requiring two vectors to be equal."""
    return len(bounds_of(formula)) < sum(isinstance(term, Comparison) for term in terms_of(formula))


def is_packing(formula: Formula) -> bool:
    """Return whether the formula is that of packed rows: documents, with no padding and no exceptions."""
    return has_documents(formula) and all(isinstance(term, Comparison) for term in terms_of(formula))


def literals(formula: Formula) -> Iterator[Flag | Comparison]:
    if isinstance(formula, Junction):
        for term in formula.terms:
            yield from literals(term)
    else:
        yield formula


def depends_on_data(formula: Formula) -> bool:
    """Return whether the formula reads a vector, and so may differ from batch to batch."""
    return not all(isinstance(each, Comparison) and each.is_positional for each in literals(formula))


@dataclass(frozen=True)
class Mask:
    """A formula together with its vectors, on one rank."""

    formula: Formula
    vectors: Sequence[Tensor]
    queries: int
    keys: int
    device: torch.device

    def sides(self, comparison: Comparison) -> tuple[Tensor, Tensor]:
        """Return the two sides of a comparison as tensors: the keys' side, and the queries' with the offset added."""

        def side(vector: int | None, *shape: int) -> Tensor:
            if vector is None:
                return torch.arange(max(shape), device=self.device).view(1, 1, *shape)
            return self.vectors[vector].long()

        key, query = side(comparison.key, 1, self.keys), side(comparison.query, self.queries, 1)
        return key, query + comparison.offset if comparison.offset else query

    def flags(self, flag: Flag) -> Tensor:
        flags = self.vectors[flag.vector].bool()
        return ~flags if flag.is_negated else flags

    def evaluate(self, rows: slice = slice(None), queries: slice = slice(None), keys: slice = slice(None)) -> Tensor:
        """Return a rectangle of the mask, with size 1 in the dimensions in which it does not vary."""

        def cut(x: Tensor) -> Tensor:
            cuts = zip((rows, slice(None), queries, keys), x.shape, strict=True)
            return x[tuple(each if size > 1 else slice(None) for each, size in cuts)]

        def visit(formula: Formula) -> Tensor:
            if isinstance(formula, Flag):
                return cut(self.flags(formula))
            if isinstance(formula, Comparison):
                return getattr(operator, formula.relation)(*map(cut, self.sides(formula)))
            return functools.reduce(operator.and_ if formula.is_all else operator.or_, map(visit, formula.terms))

        return visit(self.formula)
