"""Check that the part of backward which is skipped, because no gradient reaches it, would have given zeros."""

from __future__ import annotations

from collections.abc import Collection

from autoparallel.ir.nodes import Graph, Node, Value
from autoparallel.ops.linearity import gives_zeros
from autoparallel.ops.ranges import FINITE, ZERO, result_ranges
from autoparallel.ops.registry import spec_of


def require_idle_zeros(graph: Graph, idle: Collection[Node]) -> None:
    """Raise if a skipped op that may turn zeros into something else is part of a backward that runs.

    Autograd passes zeros to a function for those of its outputs that get no gradient, if another one gets one.
    """
    others: set[Value] = set()
    for node in graph.nodes if idle else ():
        if node not in idle:
            for value in others.intersection(node.operands) if node.backward and not node.is_boundary else ():
                if (value.node.module, value.node.source) == (node.module, node.source):
                    raise RuntimeError(
                        f"The backward of {node.module or 'the model'} ({node.source}) is not linear in the gradient "
                        "of an output that gets none. Use that output in the loss, even if with a weight of 0."
                    )
        elif node.inputs and node.values and not spec_of(node).find_nonlinear:
            zeros = {value for value in node.operands if value.node in idle and value not in others}
            if not gives_zeros(node, zeros):
                found = result_ranges(node, [ZERO if value in zeros else FINITE for value in node.operands])
                others.update(value for value, each in zip(node.values, found, strict=True) if not each.equals(0))
