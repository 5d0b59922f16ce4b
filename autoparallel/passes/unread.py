"""Take the outputs that nobody reads out of a graph, with all that is computed only for them."""

from __future__ import annotations

from collections.abc import Collection

import torch

from autoparallel.ir.nodes import Graph, Node, Value, is_plain_sum, without_dead
from autoparallel.ir.tangents import idle_nodes
from autoparallel.ops.idle import require_idle_zeros


def leave_out(outputs: Collection[int], nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Return the nodes without these outputs and their tangents, and without the part of backward that only they reach.

    Raises:
        RuntimeError: If that part would not have given zeros.
    """
    graph, kept = Graph(nodes, {}, signatures={nodes[0]: ""}), list[Node]()
    idle = idle_nodes(graph, [node for node in graph.of_kind("tangent") if node.key not in outputs])
    require_idle_zeros(graph, idle)
    for node in nodes:
        if node in idle or (node.kind == "output" and node.key in outputs):
            continue
        live = [value for value in node.operands if value.node not in idle]
        if len(live) < len(node.operands) and is_plain_sum(node):
            replaced[node.result] = replaced.get(live[0], live[0])
            continue
        for value in (x for x in node.operands if x.node in idle and x not in replaced):
            args = {"size": list(value.shape), "dtype": value.dtype}
            kept.append(node.sibling(f"zeros{len(kept)}", "aten::zeros", torch.ops.aten.zeros.default, args))
            replaced[value] = kept[-1].add_result(value.shape, value.dtype)
        node.substitute(replaced)
        kept.append(node)
    return without_dead(kept)
