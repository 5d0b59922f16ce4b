"""The roles of mesh axes, such as "data" and "tensor": which strategies each allows, and which a plan's axes play."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from autoparallel.ir.nodes import Graph, Node
from autoparallel.ops.choices import AxisWork, Part, StrategySet
from autoparallel.ops.registry import is_heavy, spec_of
from autoparallel.ops.rule import Dims, Rule
from autoparallel.schedule.placed import Placed
from autoparallel.search.workload import Workload

DATA, FSDP, TENSOR, CONTEXT, EXPERT, PIPELINE = ROLES = ("data", "fsdp", "tensor", "context", "expert", "pipeline")
Roles = tuple[str | None, ...]


def weight_dims(node: Node, rule: Rule, graph: Graph) -> Dims | None:
    """Return the factors of the weight that a node multiplies by, and not of its bias or scale, or None."""
    weights = [dims for value, dims in zip(node.operands, rule.operands, strict=True) if value.node in graph.weights]
    return max(reversed(weights), key=lambda dims: sum(rule.sizes[x] > 1 for dim in dims for x in dim), default=None)


def role_in(node: Node, rule: Rule, work: AxisWork, graph: Graph) -> str | None:
    """Return the role of an axis that does `work` in a heavy op.

    Return None if the axis splits nothing, and "" if the op alone does not tell.
    """
    if not isinstance(work, Part):
        return None
    if work.goes_home:
        return EXPERT
    if rule.homes and work.factor != rule.sends:
        return TENSOR
    spec = spec_of(node)
    if spec.positions and not work.is_batch:
        return CONTEXT if work.factor == spec.positions else TENSOR
    weight = weight_dims(node, rule, graph)
    if weight and any(work.factor in dim for dim in weight):
        return EXPERT if spec.takes_stacks and len(weight) == 3 and work.factor in weight[0] else TENSOR
    return DATA if work.is_batch else "" if weight is None else CONTEXT


def _fits(role: str, node: Node, strategies: StrategySet, axis: int, graph: Graph, is_stack: bool) -> np.ndarray:
    """Return a mask over the node's strategies in which `axis` plays `role`.

    A stack of experts gives its first dimension to the experts' axes, and may be sharded along any other.
    """
    works = [choice[axis] for choice in strategies.choices]
    if node.kind == "parameter":
        is_split = np.array([work is not None for work in works])
        if role in ((EXPERT,) if is_stack else (FSDP, CONTEXT, EXPERT)) and node.result.shape[:1] > (1,):
            return np.array([isinstance(work, Part) and work.factor == "d0" for work in works])
        return ~is_split if role == DATA else is_split | (role == TENSOR)
    found = np.array([role_in(node, strategies.rule, work, graph) for work in works], dtype=object)
    if role == EXPERT or (role == TENSOR and strategies.rule.homes):
        return (found == (EXPERT if EXPERT in found else DATA)) | (found == role)
    return found == DATA if role in (DATA, FSDP) else (found == role) | (found == "")


def hold_to_roles(
    workload: Workload, strategy_sets: Mapping[Node, StrategySet], roles: Roles, masks: dict[Node, np.ndarray]
) -> None:
    """Narrow the `masks` of parameters and heavy ops to the roles, as far as shapes and other constraints allow."""
    known: dict[tuple[object, ...], np.ndarray] = {}
    graph, stacks = workload.graph, workload.stacks if EXPERT in roles else set()
    for node in graph.nodes if any(roles) else ():
        if node.kind == "parameter" or (is_heavy(node) and not node.leader):
            strategies = strategy_sets[node]
            mask = masks.get(node, np.ones(len(strategies.choices), dtype=bool))
            key = strategies, mask.tobytes(), node in stacks, *(value.node in graph.weights for value in node.operands)
            if key not in known:
                for axis, role in enumerate(roles):
                    if role and strategies.mesh[axis] > 1:
                        narrower = mask & _fits(role, node, strategies, axis, graph, node in stacks)
                        mask = narrower if narrower.any() else mask
                known[key] = mask
            masks[node] = known[key]


def roles_of(placed: Placed, asked: Sequence[str | None]) -> tuple[str, ...]:
    """Return each mesh axis's role: the one it was given, or else the one it has in most of the arithmetic."""
    graph, votes = placed.graph, [Counter[str]() for _ in placed.sub_axes.mesh]
    for node in graph.nodes:
        weights = [graph.weights[value.node] for value in node.operands if value.node in graph.weights]
        if weights and not node.differentiates and is_heavy(node):
            strategies, stored = placed.strategy_sets[node], placed.codes(weights[-1])
            for axis, work in zip(placed.sub_axes.parents, strategies.choices[placed.choices[node]], strict=True):
                role = role_in(node, strategies.rule, work, graph) or DATA
                votes[axis][FSDP if role == DATA and stored[axis] != "R" else role] += int(strategies.rule.flops) + 1
    found = [max(counts, key=counts.__getitem__, default=DATA) for counts in votes]
    given = dict(enumerate(asked)) | {placed.stage_axis: PIPELINE}
    return tuple(given.get(axis) or role for axis, role in enumerate(found))
