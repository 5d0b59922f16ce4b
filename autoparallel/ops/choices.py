"""The strategies for running one op on a mesh, and the layouts that each needs and gives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import (
    PENDING,
    Coords,
    Layout,
    MeshShape,
    Shape,
    Split,
    Spread,
    local_shape,
    nest,
    share,
    span,
)
from autoparallel.ops.rule import Dims, Rule

ENTIRE = -1  # the ordinal of a part that spans a factor's other parts


class Part(NamedTuple):
    """A stretch of a factor that may be split: the `size` of the factor viewed as (outer, size, rest)."""

    factor: str
    outer: int
    size: int
    ordinal: int = 0
    is_batch: bool = False
    goes_home: bool = False  # the axis splits the rule's `homes` too

    def __str__(self) -> str:
        name = f"{self.factor}/{'all' if self.ordinal == ENTIRE else self.ordinal}" if self.ordinal else self.factor
        return name + ">" * self.goes_home


# What one mesh axis does: split a part, pass a pending sum through a linear group, or repeat the work.
AxisWork: TypeAlias = Part | int | None
Choice: TypeAlias = tuple[AxisWork, ...]


def choice_text(choice: Choice) -> str:
    return " ".join("-" if work is None else f"+{work}" if isinstance(work, int) else str(work) for work in choice)


def _axes_by_part(choice: Choice) -> dict[Part, list[int]]:
    found: dict[Part, list[int]] = {}
    for axis, work in enumerate(choice):
        if isinstance(work, Part):
            found.setdefault(work._replace(goes_home=False) if work.goes_home else work, []).append(axis)
    return found


def _home_axes(choice: Choice) -> tuple[int, ...]:
    return tuple(axis for axis, work in enumerate(choice) if isinstance(work, Part) and work.goes_home)


def factor_splits(choice: Choice, mesh: MeshShape) -> dict[int, tuple[str, Split]]:
    """Return, for each axis that splits a factor, that factor and the split within it."""
    found: dict[int, tuple[str, Split]] = {}
    for part, axes in _axes_by_part(choice).items():
        found |= {axis: (part.factor, split) for axis, split in nest(0, part.outer, part.size, axes, mesh).items()}
    return found


def _places(dims: Dims, sizes: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    places = {}
    for dim, factors in enumerate(dims):
        outer = 1
        for factor in factors:
            places[factor] = (dim, outer)
            outer *= sizes[factor]
    return places


@dataclass(eq=False)
class StrategySet:
    """An op's strategies on one mesh. Nodes with the same rule and the same parts share one set."""

    rule: Rule
    choices: Sequence[Choice]
    mesh: MeshShape
    parts: Sequence[Part] = ()  # all that could be split, even if no axis of this mesh does so

    @cached_property
    def splits(self) -> list[dict[int, tuple[str, Split]]]:
        return [factor_splits(choice, self.mesh) for choice in self.choices]

    @cached_property
    def operand_layouts(self) -> list[tuple[Layout, ...]]:
        """The layouts of the operands, indexed by operand and then by choice."""
        return [self._layouts(dims, at, None) for at, dims in enumerate(self.rule.operands)]

    @cached_property
    def result_layouts(self) -> list[tuple[Layout, ...]]:
        return [self._layouts(dims, None, at) for at, dims in enumerate(self.rule.results)]

    @cached_property
    def work(self) -> list[float]:
        """For each choice, the fraction of the op's work that the busiest rank does."""
        layouts = (tuple(s[axis][1] if axis in s else None for axis in range(len(self.mesh))) for s in self.splits)
        return [share(layout, self.mesh) for layout in layouts]

    @cached_property
    def exchanges(self) -> list[list[int]]:
        """For each choice, the axis of each all-reduce that the op runs between its own passes, in order."""
        rule = self.rule
        return [[axis for axis in sorted(s) if s[axis][0] in rule.synced] * rule.rounds for s in self.splits]

    @cached_property
    def group_axes(self) -> list[tuple[int, ...]]:
        """For each choice, the axes over which the op sends elements."""
        if self.rule.homes:
            return list(map(_home_axes, self.choices))
        return [tuple(axis for axis in sorted(s) if s[axis][0] == self.rule.sends) for s in self.splits]

    @cached_property
    def may_pend(self) -> list[bool]:
        return [any(PENDING in layout for layout in layouts) for layouts in self.result_layouts]

    @cached_property
    def texts(self) -> list[str]:
        return list(map(choice_text, self.choices))

    @cached_property
    def by_text(self) -> dict[str, int]:
        return {text: at for at, text in enumerate(self.texts)}

    def nearest(self, text: str) -> int:
        """Return the choice that is spelled as `text`, or else the one that agrees with it on the most axes."""
        if text in self.by_text:
            return self.by_text[text]
        wanted = text.split()
        return self.by_text[max(self.by_text, key=lambda own: sum(map(str.__eq__, own.split(), wanted)))]

    def _layouts(self, dims: Dims, operand: int | None, result: int | None) -> tuple[Layout, ...]:
        places = _places(dims, self.rule.sizes)
        layouts = []
        for choice, splits in zip(self.choices, self.splits, strict=True):
            layout: list[Spread] = [None] * len(self.mesh)
            if (homes := self.rule.homes) in places:
                housed = nest(0, 1, self.rule.sizes[homes], _home_axes(choice), self.mesh)
                splits = splits | {axis: (homes, split) for axis, split in housed.items()}
            for axis, work in enumerate(choice):
                if axis in splits:
                    factor, split = splits[axis]
                    if factor in places:
                        dim, outer = places[factor]
                        layout[axis] = Split(dim, outer * split.outer, split.size, split.within)
                    elif self._left_pending(factor, operand, result):
                        layout[axis] = PENDING
                elif isinstance(work, int) and self.mesh[axis] > 1 and self._passed_pending(work, operand):
                    layout[axis] = PENDING
            layouts.append(tuple(layout))
        return tuple(layouts)

    def _left_pending(self, factor: str, operand: int | None, result: int | None) -> bool:
        rule = self.rule
        if factor in rule.synced or rule.fixed:
            return False
        if operand is None:
            return (result, factor) not in rule.copies
        return operand in rule.addends and not any(factor in dim for dim in rule.results[0])

    def _passed_pending(self, group: int, operand: int | None) -> bool:
        rule = self.rule
        if rule.pending_side:
            return ("result" if operand is None else "operand") in rule.pending_side
        return bool(rule.linear) and (operand is None or operand in rule.linear[group])


class OpOptions(NamedTuple):
    """The options of a plan that matter to an op which runs several kernels and collectives by itself."""

    compiles: bool = False
    # For each mesh axis, how many members of a process group share a node. If it is empty, no rank relays for another.
    neighbours: tuple[int, ...] = ()


class ShardedOp(NamedTuple):
    """A node under one of its strategies, as the rank with the largest shards runs it."""

    node: Node
    strategies: StrategySet
    choice: int
    only_state: bool = False  # nothing reads its results, except the state that it keeps for backward
    options: OpOptions = OpOptions()
    is_started: bool = False  # its `HeadStart` has run

    @property
    def work(self) -> float:
        return self.strategies.work[self.choice]

    @property
    def group_axes(self) -> tuple[int, ...]:
        """The mesh axes over which the op itself sends elements."""
        return self.strategies.group_axes[self.choice]

    @property
    def group_size(self) -> int:
        return math.prod(self.strategies.mesh[axis] for axis in self.group_axes)

    @property
    def relay_size(self) -> int:
        """How many consecutive members of the op's group share a node and relay for each other, or 1 if none do."""
        neighbours = dict(enumerate(self.options.neighbours))
        together = math.prod(neighbours.get(axis, 1) for axis in self.group_axes)
        return together if together < self.group_size and not self.group_size % together else 1

    def operand_shapes(self, coords: Coords | None = None) -> list[Shape]:
        """Return the shapes of the operands' shards, on the rank at `coords` or else on the first."""
        pairs = zip(self.node.operands, self.strategies.operand_layouts, strict=True)
        return [local_shape(x.shape, layouts[self.choice], self.strategies.mesh, coords) for x, layouts in pairs]


def enumerate_choices(
    rule: Rule, works: Sequence[AxisWork], mesh: MeshShape, joined_axes: Sequence[int] = ()
) -> list[Choice]:
    """Return every way to give each axis one of `works` or nothing, except those that leave most ranks idle."""
    choices: list[Choice] = [()]
    for axis, ranks in enumerate(mesh):
        offered = [None, *works] if ranks > 1 else [None]
        choices = [(*head, work) for head in choices for work in (head[-1:] if axis in joined_axes else offered)]
    return [choice for choice in choices if _is_sensible(rule, choice, mesh)]


def _is_sensible(rule: Rule, choice: Choice, mesh: MeshShape) -> bool:
    last = tuple(ranks - 1 for ranks in mesh)
    parts = _axes_by_part(choice)
    if rule.homes and 2 * rule.sizes[rule.homes] <= math.prod(mesh[axis] for axis in _home_axes(choice)):
        return False
    for part, axes in parts.items():
        if part.ordinal == ENTIRE and any(other != part and other.factor == part.factor for other in parts):
            return False
        if 2 * part.size <= math.prod(mesh[axis] for axis in axes):
            return False
        if not span(part.size, axes, mesh, last)[1] and not _may_be_empty(rule, part.factor):
            return False
    return True


def _may_be_empty(rule: Rule, factor: str) -> bool:
    """Return whether a rank may hold an empty shard of `factor`.

    An op on an empty shard gives zeros without running. That is wrong if the op joins a collective, or has a result
    that is not zero even then.
    """
    adds_to_sum = bool(rule.addends) and not any(factor in dim for dim in rule.results[0])
    return not (factor in rule.synced or adds_to_sum or any(factor == copied for _, copied in rule.copies))


def choice_codes(choice: Choice, rule: Rule) -> tuple[str, ...]:
    """Return a source's or sink's choice as placement codes. The gradient of a pending sum is replicated."""
    pending = "P" if rule.pending_side else "R"
    return tuple(
        "R" if work is None else pending if isinstance(work, int) else f"S{work.factor[1:]}" for work in choice
    )
