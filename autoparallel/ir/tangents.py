"""Find what backward can skip when some outputs get no gradient."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from autoparallel.ir.nodes import Graph, Node


def expected_tangents(graph: Graph) -> frozenset[Node]:
    """Return the tangents that backward is expected to get.

    A model that returns a scalar loss is expected to be trained on it, and any other on all its outputs. Scalars that
    forward stored count as further losses.
    """
    tangents = graph.of_kind("tangent")
    returned = [node for node in tangents if not node.stored]
    side_losses = [node for node in tangents if node.stored and not node.result.ndim]
    return frozenset([*([node for node in returned if not node.result.ndim] or returned), *side_losses] or tangents)


def mark_zero_gradients(nodes: Sequence[Node]) -> None:
    """Record on each `zeros_like` and `new_zeros` in backward which tangents reach it.

    A gradient of zeros is still a gradient, but nothing links it to a tangent once its template operand is dropped.
    """
    reached: dict[Node, frozenset[Any]] = {}
    for node in (node for node in nodes if node.backward):
        own = [node.key] * (node.kind == "tangent")
        reached[node] = frozenset(own).union(*(reached.get(value.node, ()) for value in node.inputs))
        if node.kind in ("aten::zeros_like", "aten::new_zeros"):
            node.zeros_for = reached[node]


def idle_nodes(graph: Graph, present: Collection[Node]) -> set[Node]:
    """Return the nodes that only absent gradients reach. Their results are zero, as backward is linear in those."""
    tangents = graph.of_kind("tangent")
    idle = {node for node in tangents if node not in present and not node.result.ragged}
    if idle:
        keys = {node.key for node in present}
        zeros = [node for node in graph.nodes if node.zeros_for]
        idle.update(node for node in zeros if not node.zeros_for & keys and node.result.is_static)
        dependent = graph.downstream([*tangents, *zeros])
        for node in graph.nodes:
            if node in dependent and node.inputs and all(value.is_static for value in node.values):
                feeding = [value.node for value in node.inputs if value.node in dependent]
                if all(source in idle for source in feeding):
                    idle.add(node)
    return idle
