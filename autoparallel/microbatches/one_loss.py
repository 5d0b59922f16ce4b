"""The graph of a step whose backward starts from its loss alone, and may run before the loss is known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from autoparallel.ir.kinds import NLL_LOSSES, SCALE
from autoparallel.ir.nodes import SINKS, Graph, Node, Value, is_plain_sum, viewed, without_dead
from autoparallel.ir.rewrite import total_weight
from autoparallel.ir.tangents import idle_nodes
from autoparallel.microbatches.loop import NoMicrobatchesError
from autoparallel.ops.idle import require_idle_zeros
from autoparallel.ops.linearity import find_nonlinear, gives_zeros, needs_loss_scale
from autoparallel.ops.registry import rule_of
from autoparallel.ops.rule import Rule

aten = torch.ops.aten


class OneLoss(NamedTuple):
    nodes: list[Node]
    rules: dict[Node, Rule]
    module_outputs: dict[str, list[Value]]
    loss: int | None  # its place among the outputs


def with_one_loss(graph: Graph, rules: Mapping[Node, Rule], tangent: Node | None) -> OneLoss:
    """Return a copy of the graph whose backward starts from `tangent` alone."""
    if graph.of_kind("observed_gradient"):
        raise NoMicrobatchesError("A hook looks at gradients, which microbatches compute before backward is called.")
    dependent = graph.downstream(graph.of_kind("tangent"))
    idle = idle_nodes(graph, [tangent]) if tangent else {node for node in dependent if node.backward}
    if tangent:
        require_idle_zeros(graph, idle)
        _require_scalable(graph.nodes, {tangent.result}, {value for node in idle for value in node.values})
    nodes, copies, now = list[Node](), dict[Node, Node](), dict[Value, Value]()
    for node in graph.nodes:
        if (node in idle or (node.backward and not tangent)) and node.kind != "tangent":
            continue
        live = [value for value in node.operands if value.node not in idle]
        is_times_one = node.kind == SCALE and viewed(node["factor"]).node is tangent
        if is_times_one or (len(live) < len(node.operands) and is_plain_sum(node)):
            now[node.result] = now[live[0]]
            continue
        zeros = {value: _zeros(node, value) for value in node.operands if value.node in idle}
        copy = copies[node] = node.copy()
        copy.leader = node.leader and copies[node.leader]
        copy.substitute({value: zeros[value] if value in zeros else now[value] for value in node.inputs})
        now.update(zip(node.values, copy.values, strict=True))
        nodes += [*(value.node for value in zeros.values()), copy]
        if node.kind in NLL_LOSSES and graph.users[node.values[1]]:
            counting = total_weight(copy)
            nodes, now[node.values[1]] = nodes + counting, counting[-1].result
    known = {copy: rules[node] for node, copy in copies.items()}
    nodes = without_dead(nodes)
    outputs = {path: [now[value] for value in values if value in now] for path, values in graph.module_outputs.items()}
    loss = int(tangent.key or 0) if tangent else None
    return OneLoss(nodes, {node: known.get(node) or rule_of(node) for node in nodes}, outputs, loss)


def _zeros(reader: Node, like: Value) -> Value:
    args = {"size": list(like.shape), "dtype": like.dtype}
    zeros = reader.sibling(f"zeros{reader.operands.index(like)}", "aten::zeros", aten.zeros.default, args)
    return zeros.add_result(like.shape, like.dtype)


def _require_scalable(nodes: Sequence[Node], scaled: set[Value], zeros: set[Value]) -> None:
    """Raise unless every gradient is proportional to the `scaled` values, to which this adds what they reach.

    Microbatches compute the gradients for a loss's gradient of 1, and multiply them by the real one afterwards.
    """
    for node in nodes:
        if node.kind in SINKS:
            if node.backward and not (node.operands[0] in scaled or node.operands[0] in zeros):
                raise _not_proportional(node.operands[0].node)
        elif not zeros.isdisjoint(node.values) or gives_zeros(node, zeros):
            zeros.update(node.values)
        elif not scaled.isdisjoint(node.inputs):
            if any(map(needs_loss_scale, node.values)):
                raise NoMicrobatchesError(
                    "In float16, backward needs the loss's scale, which microbatches do not know in time. Use bfloat16."
                )
            if cause := find_nonlinear(node, scaled, zeros):
                raise _not_proportional(cause)
            scaled.update(node.values)


def _not_proportional(node: Node) -> NoMicrobatchesError:
    return NoMicrobatchesError(
        f"{node.kind} in the backward of {node.module or 'the model'} ({node.source}) is not proportional to the "
        "loss's gradient, as far as its rule says, and microbatches run it before that gradient is known."
    )
