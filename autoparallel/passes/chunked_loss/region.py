"""The nodes of one head, found by following its tokens through the rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.registry import is_heavy, rule_of
from autoparallel.ops.stretches import Stretch, through
from compat import ops

_LEAST_WIDTH, _LEAST_WIDENING = 1024, 3


class NotChunkableError(Exception):
    """The projection's results are needed whole."""


def is_vocabulary_projection(node: Node) -> bool:
    """By the sizes of a weight alone, so that every size of the batch gets the same graph."""
    if node.kind not in ("aten::mm", "aten::addmm") or node.differentiates or node.in_chunked_loss:
        return False
    depth, width = node.operands[-1].shape
    source = node.operands[-1].node
    while source.is_view or source.kind == "aten::_to_copy":
        source = source.operands[0].node
    return source.kind == "parameter" and width >= max(_LEAST_WIDTH, _LEAST_WIDENING * depth) and is_plain(node)


def is_plain(node: Node) -> bool:
    """Whether it may run at another time and on fewer rows."""
    is_known = node.kind.startswith("aten::") and not ops.has_tag(node.op, "nondeterministic_seeded")
    return is_known and not node.manual and all(value.is_static for value in (*node.inputs, *node.values))


class LossRegion:
    """`forward` has the nodes that work on its tokens, and `backward` those that read as much as the logits."""

    def __init__(self, projection: Node, users: Mapping[Value, list[Node]]) -> None:
        self._logits = projection.result
        self._tokens = {projection.result: Stretch(0, 1, projection.result.shape[0])}
        self.forward, self.backward = {projection}, set[Node]()
        waiting = [projection.result]
        while waiting:
            value = waiting.pop()
            for user in users[value]:
                is_followed = is_plain(user) and (user.backward or not is_heavy(user))
                if self.is_wide(value) and not is_followed:
                    raise NotChunkableError
                if is_followed and (self.is_wide(value) or not (user.backward or value.node.backward)):
                    (self.backward if user.backward else self.forward).add(user)
                    waiting += self._follow(user, value)

    def _follow(self, node: Node, value: Value) -> list[Value]:
        rule, at = rule_of(node), node.operands.index(value)
        found = {result: through(rule, at, self._tokens[value], result) for result in node.values}
        new = {result: tokens for result, tokens in found.items() if tokens and result not in self._tokens}
        self._tokens |= new
        return list(new)

    def is_wide(self, value: Value) -> bool:
        """A shift of the labels may leave half of the logits, and a token's features are at most a third."""
        return value in self._tokens and 5 * value.numel > 2 * self._logits.numel

    def late_values(self, nodes: Sequence[Node]) -> set[Value]:
        """Those of forward that need all of its tokens."""
        late: set[Value] = set()
        for node in (node for node in nodes if not node.backward):
            if any(value in late for value in node.inputs):
                late.update(node.values)
            elif any(value in self._tokens for value in node.inputs):
                late.update(value for value in node.values if value not in self._tokens)
        return late
