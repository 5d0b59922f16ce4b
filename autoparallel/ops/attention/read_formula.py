"""Read a mask's formula from the ops that build it, so that nothing of its full size need be computed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value, is_inexact
from autoparallel.ops.attention.causal import MaskProver
from autoparallel.ops.attention.formula import CAUSAL, FALSE, TRUE, Comparison, Flag, Formula, all_of, any_of, negation

Places: TypeAlias = tuple[int | None, ...]  # for each dimension of a value, the mask's dimension that it follows
_QUERIES, _KEYS = 2, 3
_MIRRORED = {"le": "ge", "ge": "le", "lt": "gt", "gt": "lt", "eq": "eq", "ne": "ne"}
_LARGEST_OFFSET = 1 << 40

_COPIES, _REGROUPINGS = aten_names("expand clone"), aten_names("unsqueeze squeeze view _unsafe_view reshape")
_ANDS, _ORS = aten_names("bitwise_and logical_and mul minimum"), aten_names("bitwise_or logical_or maximum")
_NOTS, _TRIANGLES = aten_names("bitwise_not logical_not"), {"aten::tril": "le", "aten::triu": "ge"}


class _ShapelessError(Exception):
    """The mask cannot be written as a formula."""


class _Sum(NamedTuple):
    """An integer expression: a constant, plus or minus vectors.

    The vectors `_QUERIES` and `_KEYS` are the positions.
    """

    constant: int
    signs: dict[tuple[Value, Places] | int, int]

    def plus(self, other: _Sum, sign: int) -> _Sum:
        signs = {v: self.signs.get(v, 0) + sign * other.signs.get(v, 0) for v in self.signs | other.signs}
        return _Sum(self.constant + sign * other.constant, {vector: n for vector, n in signs.items() if n})


_ZERO = _Sum(0, {})


class FormulaReader:
    def __init__(self, prover: MaskProver) -> None:
        self._prover = prover
        self.views: dict[Node, list[Node]] = {}  # the new view nodes, keyed by the node that each reads
        self._found: dict[Value, tuple[Formula, list[Value]] | None] = {}
        self._vectors: list[Value] = []  # the vectors of the mask that is being read
        self._lifted: dict[tuple[Value, Places], Value] = {}

    def read(self, mask: Value) -> tuple[Formula, list[Value]] | None:
        """Return the mask's formula and its vectors, some of which are new views.

        Return None unless each key is simply shown or hidden.
        """
        if mask not in self._found:
            self._vectors = []
            try:
                formula = self._shown(mask, _varying(mask, (0, 1, _QUERIES, _KEYS)))
                self._found[mask] = None if formula == FALSE else (formula, self._vectors)
            except _ShapelessError:
                self._found[mask] = None
        return self._found[mask]

    def _shown(self, value: Value, places: Places) -> Formula:
        """Return the formula for where a boolean is true, or where a float is 0 and not minus infinity."""
        value, places = _source(value, places)
        node, is_matrix = value.node, _QUERIES in places and _KEYS in places
        if (uniform := self._prover.uniform(value)) is not None:
            return _of_number(uniform, value.dtype)
        if value.dtype == torch.bool and not is_matrix:
            return Flag(self._vector(value, places))
        if node.scalars:
            raise _ShapelessError

        def of(name: str) -> Formula:
            operand = node[name]
            if not isinstance(operand, Value):
                return _of_number(operand, value.dtype)
            if value.dtype == torch.bool or name in ("condition", "mask"):
                return self._nonzero(operand, _broadcast(operand, places))
            if not is_inexact(operand.dtype):
                raise _ShapelessError
            return self._shown(operand, _broadcast(operand, places))

        if node.kind in ("aten::where", "aten::masked_fill"):
            names = ("condition", "self", "other") if node.kind == "aten::where" else ("mask", "value", "self")
            return _either(*map(of, names))
        if node.kind in _TRIANGLES and places[-2:] == (_QUERIES, _KEYS):
            return _either(_triangle(node), of("self"), _of_number(0, value.dtype))
        if value.dtype != torch.bool:
            if node.kind == "aten::add" and node.args.get("alpha", 1) == 1:
                return all_of(of("self"), of("other"))
            if node.kind == "aten::_to_copy":
                return of("self")
        elif node.kind in _ANDS or node.kind in _ORS:
            return (all_of if node.kind in _ANDS else any_of)(of("self"), of("other"))
        elif node.kind in _NOTS:
            return negation(of("self"))
        elif node.kind == "aten::_to_copy":
            return of("self")
        elif (relation := node.kind.removeprefix("aten::")) in _MIRRORED:
            return self._compared(relation, node["self"], node["other"], places)
        elif places[-2:] == (_QUERIES, _KEYS) and self._prover.classify(value, *value.shape[-2:]) == "causal":
            return CAUSAL
        raise _ShapelessError

    def _nonzero(self, value: Value, places: Places) -> Formula:
        value, places = _source(value, places)
        if value.dtype == torch.bool:
            return self._shown(value, places)
        if (uniform := self._prover.uniform(value)) is not None:
            return TRUE if uniform else FALSE
        if _QUERIES not in places or _KEYS not in places:
            return Flag(self._vector(value, places))
        node = value.node
        if node.kind in _TRIANGLES and places[-2:] == (_QUERIES, _KEYS) and not node.scalars:
            return all_of(_triangle(node), self._nonzero(node["self"], places))
        if node.kind == "aten::_to_copy" and node["self"].dtype == torch.bool:
            return self._shown(node["self"], places)
        raise _ShapelessError

    def _compared(self, relation: str, left: Any, right: Any, places: Places) -> Formula:
        if relation in ("eq", "ne") and isinstance(right, int | float) and not right:
            try:
                nonzero = self._nonzero(left, _broadcast(left, places))
                return nonzero if relation == "ne" else negation(nonzero)
            except _ShapelessError:
                pass
        if relation in ("eq", "ne"):
            equal = all_of(*(self._compared(each, left, right, places) for each in ("le", "ge")))
            return equal if relation == "eq" else negation(equal)
        if left.node.kind == "aten::abs" and left.dtype == torch.int64 and type(right) is int:
            join: Callable[..., Formula] = all_of if relation in ("le", "lt") else any_of
            inner = left.node["self"]
            bounds = (relation, right), (_MIRRORED[relation], -right)
            return join(*(self._compared(each, inner, bound, places) for each, bound in bounds))
        difference = self._sum(left, places).plus(self._sum(right, places), -1)
        by_side = {_side_of(vector): (vector, sign) for vector, sign in difference.signs.items()}
        if len(difference.signs) != 2 or set(by_side) != {_QUERIES, _KEYS}:
            raise _ShapelessError
        (key, sign), (query, other_sign) = by_side[_KEYS], by_side[_QUERIES]
        if abs(sign) != 1 or other_sign != -sign:
            raise _ShapelessError
        relation, offset = relation if sign == 1 else _MIRRORED[relation], -sign * difference.constant
        key_at, query_at = (None if isinstance(each, int) else self._vector(*each) for each in (key, query))
        return Comparison(relation, key_at, query_at, offset)

    def _sum(self, term: Any, around: Places) -> _Sum:
        if not isinstance(term, Value):
            if type(term) is not int or abs(term) > _LARGEST_OFFSET:
                raise _ShapelessError
            return _Sum(term, {})
        if term.dtype is None or is_inexact(term.dtype):
            raise _ShapelessError
        value, places = _source(term, _broadcast(term, around))
        node, along = value.node, [place for place in places if place is not None]
        if (uniform := self._prover.uniform(value)) is not None:
            return self._sum(int(uniform), places)
        if _QUERIES not in places or _KEYS not in places:
            side = _side_of((value, places))
            start = self._prover.first_position(value, places.index(side)) if side in along else None
            return _Sum(0, {(value, places): 1}) if start is None else _Sum(start, {side: 1})
        if value.dtype == torch.int64 and node.kind in ("aten::add", "aten::sub") and node.args.get("alpha", 1) == 1:
            sign = 1 if node.kind == "aten::add" else -1
            return self._sum(node["self"], places).plus(self._sum(node["other"], places), sign)
        if value.dtype == torch.int64 and node.kind == "aten::neg":
            return _ZERO.plus(self._sum(node["self"], places), -1)
        raise _ShapelessError

    def _vector(self, value: Value, places: Places) -> int:
        """Add a value to the mask's vectors, viewed with the mask's four dimensions, and return its index there."""
        if (value, places) not in self._lifted:
            shape = [value.shape[places.index(dim)] if dim in places else 1 for dim in range(4)]
            lifted = value
            if list(value.shape) != shape:
                name = f"vector{len(self._lifted)}"
                view = value.node.sibling(
                    name, "aten::view", torch.ops.aten.view.default, {"self": value, "size": shape}, is_view=True
                )
                lifted = view.add_result(shape, value.dtype)
                self.views.setdefault(value.node, []).append(view)
            self._lifted[value, places] = lifted
        if (lifted := self._lifted[value, places]) not in self._vectors:
            self._vectors.append(lifted)
        return self._vectors.index(lifted)


def _of_number(number: Any, dtype: torch.dtype | None) -> Formula:
    if dtype == torch.bool:
        return TRUE if number else FALSE
    if number not in (0, -math.inf):  # under a finite penalty, a query whose keys are all hidden sees them all
        raise _ShapelessError
    return FALSE if number else TRUE


def _triangle(node: Node) -> Formula:
    return Comparison(_TRIANGLES[node.kind], offset=node["diagonal"])


def _either(condition: Formula, if_true: Formula, if_false: Formula) -> Formula:
    if if_true == TRUE:
        return any_of(condition, if_false)
    if if_false == TRUE:
        return any_of(negation(condition), if_true)
    return any_of(all_of(condition, if_true), all_of(negation(condition), if_false))


def _side_of(vector: tuple[Value, Places] | int) -> int:
    return vector if isinstance(vector, int) else _QUERIES if _QUERIES in vector[1] else _KEYS


def _varying(value: Value, places: Places) -> Places:
    return tuple(place if size != 1 else None for place, size in zip(places, value.shape, strict=True))


def _broadcast(operand: Value, places: Places) -> Places:
    if not operand.is_static:
        raise _ShapelessError
    return _varying(operand, places[len(places) - operand.ndim :])


def _source(value: Value, places: Places) -> tuple[Value, Places]:
    """Look through ops that only repeat a value or change its dimensions of size 1, and return that value."""
    while not value.node.scalars and value.node.kind in _COPIES | _REGROUPINGS:
        operand = value.node.operands[0]
        if value.node.kind in _COPIES:
            places = _broadcast(operand, places)
        elif operand.dtype == value.dtype and _long_sizes(operand) == _long_sizes(value) and operand.is_static:
            along = (place for place in places if place is not None)
            places = tuple(next(along) if size != 1 else None for size in operand.shape)
        else:
            break
        value = operand
    return value, places


def _long_sizes(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]
