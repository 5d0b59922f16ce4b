"""Mark each loss region of a graph for chunking, and move its backward into forward where that is exact."""

from __future__ import annotations

import contextlib

from autoparallel.ir.kinds import NLL_LOSSES
from autoparallel.ir.nodes import Node, Value, users_of, without_dead
from autoparallel.ir.rewrite import apply_rewrite, total_weight
from autoparallel.ops.registry import is_heavy
from autoparallel.passes.chunked_loss.hoist import hoist
from autoparallel.passes.chunked_loss.region import LossRegion, NotChunkableError, is_plain, is_vocabulary_projection


def _counting_first(region: LossRegion, nodes: list[Node]) -> list[Node]:
    """Compute each NLL loss's total weight from its targets, since a mean's divisor is needed by the first chunk."""

    def rewrite(node: Node, replaced: dict[Value, Value]) -> list[Node]:
        if node not in region.forward or node.kind not in NLL_LOSSES:
            return [node]
        counting = total_weight(node)
        replaced[node.values[1]] = counting[-1].result
        return [*counting, node]

    return apply_rewrite(nodes, rewrite, {})


def _mark_backward(region: LossRegion) -> None:
    """Mark the region's backward nodes as part of the chunked loss, with the light ops that lead to them.

    Some of those light ops make tensors of the logits' size from nothing.
    """
    waiting = list(region.backward)
    while waiting:
        node = waiting.pop()
        node.runs_in_chunks = True
        sources = (value.node for value in node.inputs if value.node.backward and not value.node.runs_in_chunks)
        waiting += [source for source in sources if is_plain(source) and not is_heavy(source)]


def find_chunked_losses(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Mark the nodes of each chunked loss, and hoist their backward into forward where that is exact.

    `replaced` is left as it is: only gradients are replaced, and nothing refers to those by name.
    """
    projections = [node for node in nodes if is_vocabulary_projection(node)]
    users = users_of(nodes) if projections else {}
    for projection in projections:
        with contextlib.suppress(NotChunkableError):
            if projection.runs_in_chunks:
                continue
            region = LossRegion(projection, users)
            nodes = _counting_first(region, nodes)
            for node in region.forward:
                node.runs_in_chunks = True
            if not (hoisted := hoist(region, nodes, {})):
                _mark_backward(region)
            nodes = without_dead(hoisted or nodes)
            users = users_of(nodes)
    return nodes
