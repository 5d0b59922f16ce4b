"""Find the nodes of one chunked loss, by following the projection's tokens through the sharding rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.registry import is_heavy, rule_of
from autoparallel.ops.stretches import Stretch, through
from compat import ops

_LEAST_WIDTH, _LEAST_WIDENING = 1024, 3


class NotChunkableError(Exception):
    """Raised when a projection's results are needed whole, so that its loss cannot run in chunks."""


def is_vocabulary_projection(node: Node) -> bool:
    """Return whether the node is a matmul with a weight that is wide enough to project to a vocabulary.

    Only the weight's sizes count, so that every batch size gets the same graph.
    """
    if node.kind not in ("aten::mm", "aten::addmm") or node.differentiates or node.runs_in_chunks:
        return False
    depth, width = node.operands[-1].shape
    source = node.operands[-1].node
    while source.is_view or source.kind == "aten::_to_copy":
        source = source.operands[0].node
    return source.kind == "parameter" and width >= max(_LEAST_WIDTH, _LEAST_WIDENING * depth) and is_plain(node)


def is_plain(node: Node) -> bool:
    """Return whether the node can safely run at another time and on fewer rows."""
    is_known = node.kind.startswith("aten::") and not ops.has_tag(node.op, "nondeterministic_seeded")
    return is_known and not node.manual and all(value.is_static for value in (*node.inputs, *node.values))


def is_like_logits(numel: int, logits: int) -> bool:
    """Return whether a tensor with this many elements is about as large as logits that have `logits` of them.

    The threshold is 2/5: shifting the labels may leave half of the logits, and the features are at most a third.
    """
    return 5 * numel > 2 * logits


class LossRegion:
    """The nodes of a vocabulary projection and its loss.

    `forward` has the forward nodes that work on the projection's tokens, and `backward` has the backward nodes that
    read a tensor about as large as the logits.
    """

    def __init__(self, projection: Node, users: Mapping[Value, list[Node]]) -> None:
        self._logits = projection.result
        self._tokens = {projection.result: Stretch(0, 1, projection.result.shape[0])}
        self.forward, self.backward = {projection}, set[Node]()
        waiting, leaving = [projection.result], set[Value]()
        while waiting:
            value = waiting.pop()
            for user in users[value]:
                is_followed = is_plain(user) and (user.backward or not is_heavy(user))
                if self.is_wide(value) and not is_followed:
                    raise NotChunkableError
                if is_followed and (self.is_wide(value) or not (user.backward or value.node.backward)):
                    (self.backward if user.backward else self.forward).add(user)
                    waiting += self._follow(user, value)
                elif not user.backward:
                    leaving.add(value)
        if is_like_logits(sum(value.numel for value in leaving), self._logits.numel):  # a fused QKV leaves in thirds
            raise NotChunkableError

    def _follow(self, node: Node, value: Value) -> list[Value]:
        rule, at = rule_of(node), node.operands.index(value)
        found = {result: through(rule, at, self._tokens[value], result) for result in node.values}
        new = {result: tokens for result, tokens in found.items() if tokens and result not in self._tokens}
        self._tokens |= new
        return list(new)

    def is_wide(self, value: Value) -> bool:
        """Return whether the value has the tokens and is about as large as the logits."""
        return value in self._tokens and is_like_logits(value.numel, self._logits.numel)

    def late_values(self, nodes: Sequence[Node]) -> set[Value]:
        """Return the forward values that are known only after all of the region's tokens have been processed."""
        late: set[Value] = set()
        for node in (node for node in nodes if not node.backward):
            if any(value in late for value in node.inputs):
                late.update(node.values)
            elif any(value in self._tokens for value in node.inputs):
                late.update(value for value in node.values if value not in self._tokens)
        return late
