"""Run a chunked loss's backward in forward, for a gradient of 1, and scale its results once the real one is known.

Nothing of the logits' size is then kept or computed again. It is exact where one number carries all of the gradient
that reaches the loss region, and every op from there on is proportional to it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch

from autoparallel.ir.kinds import SCALE
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.linearity import gives_zeros, is_proportional, needs_loss_scale
from autoparallel.ops.registry import is_heavy
from autoparallel.passes.chunked_loss.region import LossRegion, is_plain
from compat.ops.neutral import ops


def _is_proportional(node: Node, scaled: Container[Value], zeros: Container[Value]) -> bool:
    if not any(value in scaled for value in node.inputs):
        return True
    return not any(map(needs_loss_scale, node.values)) and is_proportional(node, scaled, zeros)


def _from_one_number(region: LossRegion, nodes: Sequence[Node]) -> tuple[Value, list[Node], set[Node]] | None:
    """Find the earliest scalar that carries all of the gradient into the region, or return None.

    Return that scalar, the nodes from there through the region's backward, and all nodes that a tangent reaches.
    """
    dependent, zeros, late = set[Node](), set[Value](), region.late_values(nodes)
    for node in nodes:
        if node.kind == "tangent" or any(value.node in dependent for value in node.inputs):
            dependent.add(node)
        elif gives_zeros(node, zeros):
            zeros.update(node.values)
    scaled = {value for node in dependent for value in node.values}
    needed, taken, found = set(region.backward), list[Node](), None
    for node in (node for node in reversed(nodes) if node in needed):
        if taken and needed == {node} and node in dependent and len(node.values) == 1 and not node.result.ndim:
            found = node.result, taken[::-1], dependent
        is_light = node in region.backward or not is_heavy(node)
        if not (is_light and is_plain(node) and _is_proportional(node, scaled, zeros) and late.isdisjoint(node.inputs)):
            break
        taken.append(node)
        needed.remove(node)
        needed.update(value.node for value in node.inputs if value.node.backward)
    return found


def hoist(region: LossRegion, nodes: list[Node], replaced: dict[Value, Value]) -> list[Node] | None:
    """Return the nodes with the region's backward moved into forward, or None where that would not be exact.

    The replaced nodes stay in the list, for the caller to remove as dead code.
    """
    if not (found := _from_one_number(region, nodes)):
        return None
    number, taken, dependent = found
    one = taken[0].sibling("one", "aten::ones", torch.ops.aten.ones.default, {"size": [], "dtype": number.dtype})
    early, copies, scalings = {number: one.add_result((), number.dtype, ())}, [one], dict[Node, list[Node]]()
    for node in taken:
        copies.append(copy := node.copy())
        copy.substitute(early)
        early.update(zip(node.values, copy.values, strict=True))
        for value in node.values if node in region.backward else ():
            replaced[value] = early[value]
            if node in dependent:
                args = {"x": early[value], "factor": number}
                scaling = node.sibling(f"scaled{value.index}", SCALE, ops.scale.default, args)
                replaced[value] = scaling.add_result(value.shape, value.dtype, value.stride)
                scalings.setdefault(node, []).append(scaling)
    for copy in copies:
        copy.name += ".early"
        copy.backward, copy.checkpointed, copy.hoisted, copy.runs_in_chunks = False, False, True, True
    read = region.forward | {value.node for copy in copies for value in copy.inputs}
    after = 1 + max(at for at, node in enumerate(nodes) if node in read)
    rest = [each for node in nodes[after:] for each in (node, *scalings.get(node, ()))]
    for node in rest:
        node.substitute(replaced)
    return [*nodes[:after], *copies, *rest]
