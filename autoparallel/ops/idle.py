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
    zeros, others = set[Value](), set[Value]()
    for node in graph.nodes if idle else ():
        if node not in idle:
            for value in others.intersection(node.operands) if node.backward and not node.is_boundary else ():
                if (value.node.module, value.node.source) == (node.module, node.source):
                    raise RuntimeError(
                        f"The backward of {node.module or 'the model'} ({node.source}) is not linear in the gradient "
                        "of an output that gets none. Use that output in the loss, even if with a weight of 0."
                    )
            if node.backward and gives_zeros(node, zeros):  # such as the gradients of the unused results of `unbind`
                zeros.update(node.values)
        elif not (node.inputs and node.values) or spec_of(node).find_nonlinear or gives_zeros(node, zeros):
            zeros.update(node.values)
        else:
            found = result_ranges(node, [ZERO if value in zeros else FINITE for value in node.operands])
            for value, each in zip(node.values, found, strict=True):
                (zeros if each.equals(0) else others).add(value)
