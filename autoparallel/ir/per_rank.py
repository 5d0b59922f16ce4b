"""Mark a graph that each rank runs on a batch of its own, as under DDP.

Only weights and their gradients are then split over the mesh. To the planner all other values look replicated, though
every rank has its own, until a parameter's gradient becomes that rank's term of a sum.
"""

from __future__ import annotations

import torch

from autoparallel.ir.kinds import OWN_TERM
from autoparallel.ir.nodes import Graph, Node


def with_own_terms(graph: Graph) -> Graph:
    nodes, waiting = list[Node](), {node.operands[0]: [] for node in graph.of_kind("parameter_gradient")}  # type: ignore[var-annotated]
    for sink in graph.of_kind("parameter_gradient"):
        (value,) = sink.operands
        term = value.node.sibling("", OWN_TERM, torch.ops.aten.alias.default, {"self": value}, is_view=True)
        term.name, term.key, term.backward, term.checkpointed = f"term:{sink.key}", sink.key, True, False
        sink.set_args({"self": term.add_result(value.shape, value.dtype, value.stride)})
        waiting[value].append(term)
    late: list[Node] = []
    for node in graph.nodes:
        terms = [term for value in node.values for term in waiting.get(value, ())]
        nodes += [*late, node, *terms] if node.backward else [node]
        late = [] if node.backward else [*late, *terms]
    return Graph(nodes, graph.module_outputs, graph.evaluated)


def shared_nodes(graph: Graph) -> set[Node]:
    """Return the nodes whose values all ranks have in common: the weights, and the sums of their gradients."""
    terms = graph.of_kind(OWN_TERM)
    return {*graph.weights, *(graph.downstream(terms) if terms else ())}
