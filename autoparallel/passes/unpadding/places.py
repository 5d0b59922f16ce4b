"""Where a batch's tokens lie in a value, and how they pass through an op by its rule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from autoparallel.ir.kinds import ATTENTION, aten_names
from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ops.registry import rule_of
from autoparallel.ops.rule import Rule
from autoparallel.ops.slots import Slot, may_split, slot_of, stretch_of
from autoparallel.ops.stretches import Stretch

# These take sizes as arguments, which lowering adapts to any count of tokens.
_RESIZED = aten_names(
    "view _unsafe_view reshape squeeze unsqueeze expand slice slice_backward slice_scatter select_backward "
    "split split_with_sizes unsafe_split unsafe_split_with_sizes"
)
SLICES = aten_names("slice slice_backward")


class Place(NamedTuple):
    """The stretches of a value that count the batch's rows and their positions. `rows` is None if there is only one.

    Position `p` of a set of tokens is position `p + shift` of the value.
    """

    rows: Stretch | None
    positions: Stretch
    shift: int = 0

    @staticmethod
    def at(value: Value, rows: int, positions: int) -> Place:
        """Return the place whose rows and positions are these two whole dimensions of a value."""
        first = Stretch(rows, 1, value.shape[rows]) if value.shape[rows] > 1 else None
        return Place(first, Stretch(positions, 1, value.shape[positions]))

    @property
    def grid(self) -> tuple[int, int]:
        return self.rows.size if self.rows else 1, self.positions.size

    def is_along(self, value: Value, dim: int) -> bool:
        """Return whether the positions are all of that dimension of the value."""
        return self.positions == (dim % value.ndim, 1, value.shape[dim])

    def flat_shape(self, shape: Shape, count: int) -> Shape:
        """Return a value's shape when it has one row of `count` tokens."""
        sizes = list(shape)
        for stretch, size in ((self.rows, 1), (self.positions, count)):
            if stretch:
                sizes[stretch.dim] = sizes[stretch.dim] // stretch.size * size
        return tuple(sizes)

    def flat(self, count: int) -> Stretch:
        """Return where the tokens lie in a value of `flat_shape`."""
        (dim, outer, _), rows = self.positions, self.rows
        return Stretch(dim, outer // rows.size if rows and rows.dim == dim and rows.outer < outer else outer, count)


def tokens_first(tensor: Tensor, *stretches: Stretch | None) -> Tensor:
    """Return a view whose first dimensions are the stretches, with size 1 for None, and then come all the others."""
    shape, found = list[int](), {}
    for dim, size in enumerate(tensor.shape):
        done = 1
        for stretch in sorted(each for each in stretches if each and each.dim == dim):
            shape += [stretch.outer // done, stretch.size]
            found[stretch], done = len(shape) - 1, stretch.outer * stretch.size
        shape.append(size // done)
    first = [found[each] if each else len(shape) + at for at, each in enumerate(stretches)]
    return tensor.view(*shape, *[1] * len(stretches)).movedim(first, tuple(range(len(stretches))))


class Passage(NamedTuple):
    """The slots of an op's rule through which the rows and the positions of a place pass."""

    node: Node
    rule: Rule
    rows: Slot | None
    positions: Slot
    start: Place

    def _place(self, dims: tuple[tuple[str, ...], ...]) -> tuple[Stretch | None, Stretch | None]:
        rows = self.rows and stretch_of(self.rule, dims, self.rows, self.start.grid[0])
        return rows, stretch_of(self.rule, dims, self.positions, self.start.grid[1])

    def _of(self, at: int | Value) -> tuple[Stretch | None, Stretch | None]:
        return self._place(self.rule.results[at.index] if isinstance(at, Value) else self.rule.operands[at])

    def place(self, at: int | Value) -> Place | None:
        """Return the place in a result, or in the operand at a position, if that has both rows and positions."""
        rows, positions = self._of(at)
        return Place(rows, positions, self.start.shift) if positions and (rows or not self.rows) else None

    def broadcast_place(self, at: int) -> Place | None:
        """Return the place in an operand that has the positions, whether or not it is the same in all rows."""
        rows, positions = self._of(at)
        return Place(rows, positions, self.start.shift) if positions else None

    def lacks_tokens(self, at: int | Value) -> bool:
        return self._of(at) == (None, None)

    @property
    def is_independent(self) -> bool:
        """Whether the op treats each token by itself, and the same at any position, or at most sums over them."""
        slots = [slot for slot in (self.rows, self.positions) if slot]
        return all(may_split(self.node, self.rule, slot) and slot.factor not in self.rule.averaged for slot in slots)

    @property
    def takes_any_count(self) -> bool:
        """Whether the op's code runs on a list of tokens of any length."""
        node, rule = self.node, self.rule
        is_cut = node.kind in _RESIZED and "unit" in (self.positions.factor, self.rows and self.rows.factor)
        is_ours, is_aten = node.kind.startswith("autoparallel::"), node.kind.startswith("aten::")
        is_plain = is_ours or (rule.adapt is None and (is_aten or rule.local is None)) or node.kind in _RESIZED
        places = [self.broadcast_place(at) for at in range(len(node.operands)) if not self.lacks_tokens(at)]
        return self.is_independent and is_plain and bool(places) and all(places) and not (is_cut or rule.foreign)


class Places:
    """The rules of a graph's nodes, and a guess at the places of each forward value that depends on a weight.

    Nothing is proved by that guess: it only says which places are worth a proof. Scores have two places.
    """

    def __init__(self, nodes: Sequence[Node], is_known: Callable[[Node], bool]) -> None:
        self._rules: dict[str, Rule] = {}
        self.rule = functools.cache(self._rule)
        self._found: dict[Value, list[Place]] = {}
        inputs = (node.result for node in nodes if node.kind == "input")
        grids = {value.shape[:2] for value in inputs if value.ndim in (2, 3) and value.shape[1] > 1}
        fed = set[Node]()  # a table of biases may have the batch's shape by chance, but it reads no input
        for node in nodes:
            if node.kind == "input" or any(value.node in fed for value in node.operands):
                fed.add(node)
        for node in (node for node in nodes if node in fed and not (is_known(node) or node.backward) and node.operands):
            passages = [] if node.is_boundary else list(self._passages(node))
            for value in (value for value in node.values if value.is_static):
                found = [place for each in passages if (place := each.place(value))]
                found += [x for x in self._along(node, value) if all(x.positions.dim != y.positions.dim for y in found)]
                is_embedded = node.kind == "aten::embedding" and value.ndim == 3 and value.shape[1] > 1
                is_like_input = not found and (is_embedded or value.shape[:2] in grids)
                self._found[value] = [Place.at(value, 0, 1)] if is_like_input else list(dict.fromkeys(found))

    def _rule(self, node: Node) -> Rule:
        signature = node.signature
        return self._rules.get(signature) or self._rules.setdefault(signature, rule_of(node))

    def __getitem__(self, value: Value) -> list[Place]:
        return self._found.get(value, [])

    def only(self, value: Value) -> Place | None:
        """Return a value's place if it has exactly one."""
        return self[value][0] if len(self[value]) == 1 else None

    def _passages(self, node: Node) -> Iterable[Passage]:
        found = (self.passage(node, at, place) for at, value in enumerate(node.operands) for place in self[value])
        return filter(None, found)

    def _along(self, node: Node, value: Value) -> list[Place]:
        if node.kind == ATTENTION and value.index == 0 and value.shape[2] > 1:
            return [Place.at(value, 0, 2)]
        operands = node.operands if node.kind in ("aten::slice", "aten::cat") and value.shape[node["dim"]] > 1 else ()
        return [resized(place, value) for each in operands for place in self[each] if place.is_along(each, node["dim"])]

    def passage(self, node: Node, at: int | Value, place: Place) -> Passage | None:
        """Return how a place in a result, or in the operand at a position, passes through the node."""
        if not all(value.is_static and value.numel for value in node.inputs):
            return None
        rule = self.rule(node)
        dims = rule.results[at.index] if isinstance(at, Value) else rule.operands[at]
        rows, positions = place.rows and slot_of(rule, dims, place.rows), slot_of(rule, dims, place.positions)
        return Passage(node, rule, rows, positions, place) if positions and (rows or not place.rows) else None


def resized(place: Place, value: Value, shift: int = 0) -> Place:
    """Return the place in a value that has another number of positions, with `shift` more before the first."""
    return Place(place.rows, place.positions._replace(size=value.shape[place.positions.dim]), place.shift + shift)


def slice_start(node: Node, place: Place) -> int | None:
    """Return where a slice or its backward starts, if it takes neighbouring positions of a place and nothing else."""
    if node.kind not in SLICES or node.scalars or node["step"] != 1:
        return None
    dim, tensors = node["dim"] % node.result.ndim, (node.operands[0], node.result)
    if place.positions[:2] != (dim, 1) or (place.rows and place.rows.dim == dim):
        return None
    sizes = [value.shape[dim] for value in tensors]
    return slice(node["start"], node["end"]).indices(max(sizes))[0] if min(sizes) > 1 else None
