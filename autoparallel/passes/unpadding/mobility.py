"""Decide whether another rank could compute a row of this rank's batch, and what that row would cost."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from autoparallel.ir.kinds import DEQUANTIZE
from autoparallel.ir.nodes import Node, Value, map_args
from autoparallel.ops.rule import Rule
from autoparallel.passes.unpadding.demands import TokenSet
from autoparallel.passes.unpadding.take import TAKE
from autoparallel.passes.weightless import Weightless
from compat import ops

_MOST_TAKES = 12  # each would be an all-to-all. A model that leaves its list in every layer has far more.
_LARGEST_CONSTANTS = 1 << 16


class Mobility(NamedTuple):
    """The lists whose rows may move. A loss stays on its own rank, since each rank scales its own.

    Ranks may exchange rows if they have the same `likeness`, and their `constants` hold the same values.
    """

    lists: frozenset[int]
    rows: int
    flops: list[float]  # for one token of each list, and then for one score of each pattern
    constants: list[int]  # by their numbers in `Weightless`
    likeness: str


def mobility_of(
    nodes: Sequence[Node],
    flat: Mapping[Node, int],
    sets: Sequence[TokenSet],
    counts: Sequence[int],
    patterns: Sequence[Sequence[int]],
    masks: Weightless,
    rule: Callable[[Node], Rule],
) -> Mobility | None:
    """Return how the rows of a flat graph may move, or None if they may not.

    `flat` has the list of each node that runs on one, and `patterns` the lists of each pattern's queries and keys.
    """
    lists = frozenset(at for at, each in enumerate(sets) if not each.is_loss)
    rows = {sets[at].grid[0] for at in lists}
    takes = [node for node in nodes if node.kind == TAKE and not lists.isdisjoint(node["take"].lists)]
    if len(rows) != 1 or rows == {1} or len(takes) > _MOST_TAKES or not all(lists.issuperset(x) for x in patterns):
        return None
    moving = [node for node in nodes if flat.get(node) in lists]
    names = _Names({*moving, *takes}, masks)
    lines = list(map(names.line, sorted([*moving, *takes], key={x: at for at, x in enumerate(nodes)}.__getitem__)))
    if not names.are_shared or sum(value.numel for value in names.constants) > _LARGEST_CONSTANTS:
        return None
    flops = [0.0] * (len(sets) + len(patterns))
    for node in moving:
        listed = node.args.get("listed")
        at, each = (len(sets) + listed.pattern, listed.keys) if listed else (flat[node], 1)
        flops[at] += rule(node).flops / (counts[flat[node]] * each)
    constants, text = [masks.number(value) for value in names.constants], "\n".join(lines)
    return Mobility(lists, rows.pop(), flops, constants, hashlib.sha256(text.encode()).hexdigest())


class _Names:
    """Spells out the nodes that would move, with all that they read, but not the batch's sizes."""

    def __init__(self, moving: set[Node], masks: Weightless) -> None:
        self._moving, self._masks = moving, masks
        self._names: dict[Value, str] = {}
        self.constants: list[Value] = []
        self.are_shared = True  # whether what the nodes read besides tokens comes from weights and constants alone

    def line(self, node: Node) -> str:
        if node.kind == TAKE:
            args: object = node["take"].lists
        else:
            args = map_args(node.args, self._name) | {"listed": (each := node.args.get("listed")) and each.pattern}
        text = f"{node.op or node.kind} {node.backward} {args} {[value.dtype for value in node.values]}"
        self._names |= {value: f"%{len(self._names) + at}" for at, value in enumerate(node.values)}
        return text

    def _name(self, value: Value) -> str:
        node = value.node
        if value in self._names:
            return self._names[value]
        if node.kind == "parameter" or str(node.key).startswith("tokens "):
            return f"{node.key} {value.dtype}"
        if self._masks.is_known(node):
            self.constants += [value] * (self._masks.number(value) not in map(self._masks.number, self.constants))
            return f"constant {value} {[*map(self._masks.number, self.constants)].index(self._masks.number(value))}"
        is_plain = node.kind.startswith("aten::") and not ops.has_tag(node.op, "nondeterministic_seeded")
        self.are_shared &= (is_plain or node.kind == DEQUANTIZE) and bool(node.operands)
        text = f"{node.op}{map_args(node.args, self._name)}{value.index}" if self.are_shared else ""
        return self._names.setdefault(value, hashlib.sha256(text.encode()).hexdigest())
