"""Mark each head of a graph, and move its backward into forward where that is exact."""

from __future__ import annotations

import contextlib

from autoparallel.graph.kinds import NLL_LOSSES
from autoparallel.graph.nodes import Node, Value, users_of, without_dead
from autoparallel.graph.rewrite import apply_rewrite, total_weight
from autoparallel.heads.head import Head, NoHeadError, is_plain, may_be_head
from autoparallel.heads.hoist import hoist
from autoparallel.rules.registry import is_heavy


def _counting_first(head: Head, nodes: list[Node]) -> list[Node]:
    """What a mean divides by must be known before the first chunk."""

    def rewrite(node: Node, replaced: dict[Value, Value]) -> list[Node]:
        if node not in head.forward or node.kind not in NLL_LOSSES:
            return [node]
        counting = total_weight(node)
        replaced[node.values[1]] = counting[-1].result
        return [*counting, node]

    return apply_rewrite(nodes, rewrite, {})


def _mark_backward(head: Head) -> None:
    """With the light ops that lead to it, some of which make tensors of the logits' size from nothing."""
    waiting = list(head.backward)
    while waiting:
        node = waiting.pop()
        node.in_head = True
        sources = (value.node for value in node.inputs if value.node.backward and not value.node.in_head)
        waiting += [source for source in sources if is_plain(source) and not is_heavy(source)]


def find_heads(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Only gradients are replaced, which nothing names."""
    projections = [node for node in nodes if may_be_head(node)]
    users = users_of(nodes) if projections else {}
    for projection in projections:
        with contextlib.suppress(NoHeadError):
            if projection.in_head:
                continue
            head = Head(projection, users)
            nodes = _counting_first(head, nodes)
            for node in head.forward:
                node.in_head = True
            if not (hoisted := hoist(head, nodes, {})):
                _mark_backward(head)
            nodes = without_dead(hoisted or nodes)
            users = users_of(nodes)
    return nodes
