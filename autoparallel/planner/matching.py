"""Read a plan back onto a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autoparallel.graph.names import input_names, output_names
from autoparallel.graph.nodes import Node
from autoparallel.planner.restrictions import restrict
from autoparallel.planner.rows import handed_layouts
from autoparallel.planner.settings import Constraints, Settings
from autoparallel.planner.workload import Workload
from autoparallel.plans.data import TensorPlan
from autoparallel.report.plan import Plan
from autoparallel.rules.choices import choice_text
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.layout import MeshShape
from autoparallel.sharding.placements import Codes, spell
from autoparallel.units import format_dtype


def boundary(workload: Workload, kind: str) -> dict[str, Node]:
    paths = {"input": input_names(workload.joint), "output": output_names(workload.joint)}.get(kind)
    nodes = (node for node in workload.graph.of_kind(kind) if not node.stored)
    return {paths[int(node.key or 0)] if paths else str(node.key): node for node in nodes}


def delivered(workload: Workload, mesh: MeshShape, constraints: Constraints) -> dict[str, Codes]:
    deferred = handed_layouts(workload, mesh, constraints).deferred
    return {name: deferred[node] for name, node in boundary(workload, "output").items() if node in deferred}


def stored_layouts(plan: Plan, workload: Workload) -> Constraints:
    """What holds another graph of the same model to the plan's parameters, inputs, outputs and budget."""

    def by_key(kind: str, planned: Mapping[str, TensorPlan]) -> dict[Any, Codes]:
        nodes = {name: node for name, node in boundary(workload, kind).items() if name in planned}
        return {
            node.key: planned[name].placements
            for name, node in nodes.items()
            if len(shape_and_dtype(node)[0]) == len(planned[name].shape) and name not in plan.delivered
            if not any(value.ragged for value in node.operands)
        }

    inputs, outputs = by_key("input", plan.inputs), by_key("output", plan.outputs)
    return Constraints(inputs, outputs, {}, by_key("parameter", plan.parameters), budget_nbytes=plan.memory_budget)


def shape_and_dtype(node: Node) -> tuple[tuple[int, ...], str]:
    value = node.operands[0] if node.operands else node.result
    return value.shape, format_dtype(value.dtype)


def _check_tensors(kind: str, planned: Mapping[str, TensorPlan], found: Mapping[str, Node]) -> None:
    for name in {**planned, **found}:
        if name not in found or name not in planned:
            has, lacks = ("plan", "model") if name in planned else ("model", "plan")
            raise ValueError(
                f"The plan is for another model: the {has} has the {kind} {name}, and the {lacks} does not."
            )
        shape, dtype = shape_and_dtype(found[name])
        if (shape, dtype) != (planned[name].shape, planned[name].dtype):
            raise ValueError(
                f"The plan is for another model: its {kind} {name} is {planned[name].dtype} of shape "
                f"{planned[name].shape}, but here it is {dtype} of shape {shape}."
            )


def _listed(plan: Plan) -> dict[str, Mapping[str, TensorPlan]]:
    return {"parameter": plan.parameters, "input": plan.inputs, "output": plan.outputs}


def check_boundary(plan: Plan, workload: Workload, mesh: MeshShape) -> None:
    if plan.mesh_shape != mesh:
        raise ValueError(f"The plan is for a mesh of shape {plan.mesh_shape}, but this mesh has shape {mesh}.")
    for kind, planned in _listed(plan).items():
        _check_tensors(kind, planned, boundary(workload, kind))


def read_plan(plan: Plan, workload: Workload, mesh: MeshShape, settings: Settings) -> Placed:
    """Raises ValueError, naming the difference, if the plan is for another model or mesh."""
    graph = workload.graph
    check_boundary(plan, workload, mesh)
    if plan.graph_digest != graph.digest() or len(plan.choices) != len(graph.nodes):
        raise ValueError(
            f"The plan is for another graph ({len(plan.choices)} ops; this one has {len(graph.nodes)}), though the "
            "parameters and inputs match. The model's code, its train or eval mode, mp_policy, or the version of torch "
            "or of the model's library differs. Plan again."
        )
    menus = workload.analysis.menus(mesh)
    choices = {node: menus[node].by_text.get(text, -1) for node, text in zip(graph.nodes, plan.choices, strict=True)}
    for node, choice in choices.items():
        if choice < 0 or (node.leader and choice != choices[node.leader]):
            raise ValueError(
                f"The plan is damaged: {plan.choices[graph.position[node]]!r} is no choice for {node.kind}."
            )
    redone = {graph.nodes[at] for at in plan.recomputed if 0 <= at < len(graph.nodes)}
    if len(redone) < len(set(plan.recomputed)) or any(node.backward or node.is_boundary for node in redone):
        raise ValueError("The plan is damaged: it recomputes something that is no op of the forward.")
    lowering = (settings.reduce_dtype, plan.prefetch, plan.bucket_nbytes, settings.for_gpu)
    placed = Placed(graph, workload.segments, mesh, menus, choices, redone, *lowering)
    for kind, planned in _listed(plan).items():
        for name, node in boundary(workload, kind).items():
            if placed.codes(node) != planned[name].placements:
                raise ValueError(
                    f"The plan contradicts itself: it lists the {kind} {name} as {spell(planned[name].placements)}, "
                    f"but its ops take it as {spell(placed.codes(node))}. To change a placement, pin it and plan again."
                )
    return placed


def reuse(placed: Placed, workload: Workload, constraints: Constraints) -> Placed | None:
    """The same decisions for another capture, if that has the same ops and they meet its constraints."""
    old, graph = placed.graph, workload.graph
    if len(old.nodes) != len(graph.nodes) or old.digest() != graph.digest():
        return None
    menus, twins = workload.analysis.menus(placed.mesh), dict(zip(old.nodes, graph.nodes, strict=True))
    texts = {twins[node]: choice_text(placed.menus[node].choices[at]) for node, at in placed.choices.items()}
    choices = {node: menus[node].by_text.get(text, -1) for node, text in texts.items()}
    masks = restrict(workload, menus, placed.mesh, constraints)
    if -1 in choices.values() or not all(mask[choices[node]] for node, mask in masks.items()):
        return None
    if any(a.checkpointed != b.checkpointed or choices[b] != choices[b.leader or b] for a, b in twins.items()):
        return None
    redone = {twins[node] for node in placed.recomputed}
    return replace(placed, graph=graph, segments=workload.segments, menus=menus, choices=choices, recomputed=redone)


def resize(placed: Placed, workload: Workload) -> Placed:
    """The same decisions for the same capture at other sizes. A split that those rule out is dropped on its axis."""
    menus = workload.analysis.menus(placed.mesh)
    texts = {node.name: choice_text(placed.menus[node].choices[at]).split() for node, at in placed.choices.items()}
    redone = {node.name for node in placed.recomputed}
    choices: dict[Node, int] = {}
    for node in workload.graph.nodes:
        inherited = texts.get(node.name) or next((texts.get(v.node.name) for v in node.operands), None) or []
        choices[node] = choices[node.leader] if node.leader else _nearest(inherited, menus[node].by_text)
    recomputed = {node for node in workload.graph.nodes if node.name in redone}
    return replace(
        placed, graph=workload.graph, segments=workload.segments, menus=menus, choices=choices, recomputed=recomputed
    )


def _nearest(steps: Sequence[str], by_text: Mapping[str, int]) -> int:
    exact = by_text.get(" ".join(steps))
    if exact is not None:
        return exact
    return by_text[max(by_text, key=lambda text: sum(a == b for a, b in zip(text.split(), steps, strict=False)))]
