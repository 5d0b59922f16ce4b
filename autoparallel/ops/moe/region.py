"""The nodes of one layer of routed experts, as they are found, and the three nodes that take their place."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.moe.choices import chosen_groups
from autoparallel.ops.moe.hidden import find_hidden
from autoparallel.ops.moe.kinds import EXPERTS, EXPERTS_BACKWARD, ROUTE
from autoparallel.ops.moe.program import Extent, Half, Line, Program
from autoparallel.ops.moe.rules import IMBALANCE
from compat import ops


class NotExpertsError(Exception):
    """The nodes could not be proved to compute the same results when tokens are sent to their experts."""


def require(condition: object) -> None:
    if not condition:
        raise NotExpertsError


class Outer(NamedTuple):
    """The graph that is searched for experts, as each value's users and each node's position."""

    users: Mapping[Value, Sequence[Node]]
    position: Mapping[Node, int]


class Region:
    """One layer of routed experts, whose two halves are filled in by the code that finds it.

    `sources` says which value of the graph each input of the halves is.
    """

    def __init__(self, choices: Value, experts: int, one_by_one: bool = False) -> None:
        self.choices, self.experts, self.one_by_one = choices, experts, one_by_one
        self.halves = Half(), Half()
        self.extents: dict[Value, Extent] = {}
        self.sources: dict[Value, Value] = {}
        self.covered: set[Node] = set()  # the graph's nodes that the region replaces
        self.added: list[Node] = []
        self.results: tuple[dict[Value, Value], dict[Value, Value]] = {}, {}
        self.replaced: dict[Value, Value] = {}
        self.position = 0  # the position in the graph of the node whose lines are being added
        self._lines: list[tuple[int, bool, Line]] = []

    def add(self, line: Line, backward: bool) -> None:
        self._lines.append((self.position, backward, line))

    def leave(self, rows: Value, repeats: int, backward: bool) -> None:
        """Make `rows` a result. The rows go back to their slots, or are summed over each token's `repeats` slots."""
        require(self.halves[backward].rows.setdefault(rows, repeats) == repeats)
        require(repeats == 1 or (rows.dtype and rows.dtype.is_floating_point))

    def call(self, like: Node, op: Any, shape: Sequence[int], dtype: torch.dtype | None, /, **args: Any) -> Value:
        """Add a node to the outer graph, attributed to the same place as `like`, and return its result."""
        node = like.sibling(f"routed{len(self.added)}", ops.operator_name(op), op, args, ops.is_view(op))
        self.added.append(node)
        return node.add_result(shape, dtype)

    def fuse(self, like: Node, per_token: int) -> None:
        """Add the nodes for routing, forward and backward.

        Afterwards `results` maps, for each half, each result of the program to its value in the graph.
        """
        for _, is_backward, line in sorted(self._lines, key=lambda entry: entry[0]):
            self.halves[is_backward].lines.append(line)
        program, slots = Program(*self.halves, self.extents, self.one_by_one), self.choices.numel
        program.hidden = find_hidden(program)
        common: dict[str, Any] = {"per_token": per_token, "experts": self.experts, "one_by_one": self.one_by_one}
        common["row_nbytes"] = program.row_nbytes(program.forward.tokens)
        common["hidden"] = program.hidden.size if program.hidden else 1
        common["groups"] = chosen_groups(self.choices, self.experts)
        route = like.sibling("route", ROUTE, None, {"choices": self.choices, **common})
        route.add_result((slots,), torch.int64)
        self.added.append(route)
        kept: dict[str, Value] = {}
        for backward, half in enumerate(self.halves):
            if backward and not (half.rows or half.sums):
                break
            groups = {"tokens": half.tokens, "stacks": half.stacks, "shared": half.shared}
            given = {name: [self.sources.get(value, value) for value in group] for name, group in groups.items()}
            kind = EXPERTS_BACKWARD if backward else EXPERTS
            args = {"route": route.result, **given, **kept, **common, "program": program}
            node = like.sibling(kind.partition("::")[2], kind, None, args)
            node.backward, node.packed, node.leader = bool(backward), True, route
            node.checkpointed &= not backward
            shapes = [(slots // repeats, *value.shape[1:]) for value, repeats in half.rows.items()]
            shapes += [(self.experts, *value.shape[1:]) for value in half.stack_sums]
            shapes += [value.shape for value in half.shared_sums]
            for value, shape in zip([*half.rows, *half.sums], shapes, strict=True):
                self.results[backward][value] = node.add_result(shape, value.dtype)
            if not backward:
                # The state is shaped as if each expert got its share of each token, so that it is split as the rows
                # are.
                nbytes = math.ceil(IMBALANCE * program.row_nbytes(program.kept) * per_token / self.experts)
                kept["kept"] = node.add_result((self.experts, slots // per_token, max(nbytes, 2)), torch.uint8)
            self.added.append(node)

    def span(self, outer: Outer, backward: bool) -> range:
        positions = [outer.position[node] for node in self.covered if node.backward == backward]
        return range(min(positions, default=0), max(positions, default=-1) + 1)

    def require_convex(self, outer: Outer) -> None:
        """Raise NotExpertsError if a result of a half leads back into that half through nodes outside the region."""
        for backward in (False, True):
            span = self.span(outer, backward)
            waiting = [value for value in self.replaced if value.node.backward == backward]
            seen: set[Node] = set()
            while waiting:
                value = waiting.pop()
                for user in outer.users[value]:
                    if outer.position[user] < span.stop and user not in seen:
                        require(user not in self.covered)
                        seen.add(user)
                        waiting += user.values
