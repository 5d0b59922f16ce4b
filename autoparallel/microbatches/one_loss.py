"""The graph of a step whose backward starts from its loss alone, and may run before the loss is known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from autoparallel.experts.program import PLAIN
from autoparallel.graph.evaluate import is_elementwise
from autoparallel.graph.kinds import EXPERTS_BACKWARD, NLL_LOSSES, SCALE, aten_names
from autoparallel.graph.nodes import SHARE, SINKS, Graph, Node, Value, is_plain_sum, viewed, without_dead
from autoparallel.graph.rewrite import total_weight
from autoparallel.graph.tangents import idle_nodes
from autoparallel.microbatches.loop import NoMicrobatchesError
from autoparallel.rules.registry import rule_of
from autoparallel.rules.rule import Rule

aten = torch.ops.aten
_SUMS = aten_names("add sub rsub")
_SCALINGS = aten_names("mul div neg where masked_fill clone _to_copy copy conj_physical complex addcmul addcdiv lerp")
_EXTREMES = aten_names("amax amin max min argmax argmin linalg_vector_norm std var any all sort topk median")


class OneLoss(NamedTuple):
    nodes: list[Node]
    rules: dict[Node, Rule]
    module_outputs: dict[str, list[Value]]
    loss: int | None  # its place among the outputs


def loss_tangent(graph: Graph, output_names: Sequence[str]) -> Node | None:
    """That of the returned scalar whose name is `loss`, or else of the first."""
    scalars = [node for node in graph.of_kind("tangent") if not node.stored and not node.result.ndim]
    named = [node for node in scalars if output_names[int(node.key or 0)].endswith((".loss", "['loss']"))]
    return next(iter(named or scalars), None)


def with_one_loss(graph: Graph, rules: Mapping[Node, Rule], tangent: Node | None) -> OneLoss:
    if graph.of_kind("observed_gradient"):
        raise NoMicrobatchesError("A hook looks at gradients, which microbatches compute before backward is called.")
    dependent = graph.downstream(graph.of_kind("tangent"))
    idle = idle_nodes(graph, [tangent]) if tangent else {node for node in dependent if node.backward}
    if tangent:
        _require_scalable(graph.nodes, dependent - idle, idle)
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


def _require_scalable(nodes: Sequence[Node], dependent: set[Node], zero: set[Node]) -> None:
    """Gradients are computed for a loss's gradient of 1, and scaled by the real one."""
    zero = set(zero)
    for node in (node for node in nodes if node.backward and node.kind != "tangent"):
        if node.kind == EXPERTS_BACKWARD:
            _require_scalable(*_inside_experts(node, dependent), set())
        scaled = [value for value in node.inputs if value.node in dependent]
        if node.kind == "aten::zeros" or (not scaled and any(value.node in zero for value in node.inputs)):
            zero.add(node)
        elif scaled and any(value.dtype == torch.float16 for value in node.values):
            raise NoMicrobatchesError(
                "In float16, backward needs the loss's scale, which microbatches do not know in time. Use bfloat16."
            )
        elif not _is_scalable(node, scaled, zero):
            raise NoMicrobatchesError(
                f"{node.kind} in the backward of {node.module or 'the model'} ({node.source}) is not proportional to "
                "the loss's gradient, and microbatches run it before that is known."
            )


def _inside_experts(node: Node, dependent: set[Node]) -> tuple[list[Node], set[Node]]:
    half = node["program"].backward
    scaled = {inner.node for inner, given in zip(half.tokens, node["tokens"], strict=True) if given.node in dependent}
    for line in half.lines:
        scaled.update([line.node] * any(value.node in scaled for value in line.reads))
    return [line.as_node() for line in half.lines if line.role == PLAIN], scaled


def _is_scalable(node: Node, scaled: list[Value], zero: set[Node]) -> bool:
    if not scaled:
        return node.kind not in SINKS
    if node.kind in _SUMS:
        terms = [node["self"], node["other"]]
        return all(term in scaled or (term.node in zero if isinstance(term, Value) else not term) for term in terms)
    if node.kind in ("aten::mul", "aten::div"):
        return len(scaled) == 1 and (node.kind == "aten::mul" or node["self"] in scaled)
    is_linear = node.kind in _SCALINGS or node.kind.endswith("_backward") or node.kind in (SHARE, *SINKS)
    return is_linear or not (is_elementwise(node) or node.kind in _EXTREMES)
