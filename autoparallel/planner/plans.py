"""Write a candidate down as a Plan, and read a Plan back onto a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autoparallel.ir.graph import Node
from autoparallel.ir.layout import MeshShape
from autoparallel.ir.names import input_names, output_names
from autoparallel.ir.plan import Plan, TensorPlan
from autoparallel.lower.placed import Placed
from autoparallel.planner.details import write_details
from autoparallel.planner.planner import Candidate, Planner
from autoparallel.planner.settings import Settings
from autoparallel.planner.workload import Workload
from autoparallel.rules.choices import choice_text
from autoparallel.units import format_dtype


def _boundary(workload: Workload, kind: str) -> dict[str, Node]:
    paths = {"input": input_names(workload.joint), "output": output_names(workload.joint)}.get(kind)
    return {paths[int(node.key or 0)] if paths else str(node.key): node for node in workload.graph.of_kind(kind)}


def _describe(node: Node) -> tuple[tuple[int, ...], str]:
    value = node.operands[0] if node.operands else node.result
    return value.shape, format_dtype(value.dtype)


def write_plan(planner: Planner, candidate: Candidate, axis_names: Sequence[str]) -> Plan:
    workload, placed = planner.workload, candidate.placed
    graph = workload.graph

    def tensors(kind: str) -> dict[str, TensorPlan]:
        return {
            name: TensorPlan(*_describe(node), placed.codes(node)) for name, node in _boundary(workload, kind).items()
        }

    by_name = tensors("parameter")
    return Plan(
        model=type(workload.model).__name__,
        mesh_shape=placed.mesh,
        axis_names=tuple(axis_names),
        cluster=planner.settings.cluster.name,
        step_time=float(candidate.simulation.step_time),
        peak_memory=candidate.simulation.peak_memory,
        memory_budget=planner.budget,
        gap=candidate.solution.gap,
        parameters={name: by_name[name] for name, _ in workload.model.named_parameters()},
        inputs=tensors("input"),
        outputs=tensors("output"),
        graph_digest=graph.digest(),
        choices=tuple(choice_text(placed.menus[node].choices[placed.choices[node]]) for node in graph.nodes),
        recomputed=tuple(sorted(graph.position[node] for node in placed.recomputed)),
        prefetch=placed.prefetch,
        bucket_nbytes=placed.bucket_nbytes,
        details=dict(write_details(planner, candidate, axis_names)),
    )


def _check_tensors(kind: str, planned: Mapping[str, TensorPlan], found: Mapping[str, Node]) -> None:
    for name in {**planned, **found}:
        if name not in found or name not in planned:
            has, lacks = ("plan", "model") if name in planned else ("model", "plan")
            raise ValueError(
                f"The plan is for another model: the {has} has the {kind} {name}, and the {lacks} does not."
            )
        shape, dtype = _describe(found[name])
        if (shape, dtype) != (planned[name].shape, planned[name].dtype):
            raise ValueError(
                f"The plan is for another model: its {kind} {name} is {planned[name].dtype} of shape "
                f"{planned[name].shape}, but here it is {dtype} of shape {shape}."
            )


def read_plan(plan: Plan, workload: Workload, mesh: MeshShape, settings: Settings) -> Placed:
    """Raises ValueError, naming the difference, if the plan is for another model or mesh."""
    graph = workload.graph
    if plan.mesh_shape != mesh:
        raise ValueError(f"The plan is for a mesh of shape {plan.mesh_shape}, but this mesh has shape {mesh}.")
    for kind, planned in (("parameter", plan.parameters), ("input", plan.inputs), ("output", plan.outputs)):
        _check_tensors(kind, planned, _boundary(workload, kind))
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
    return Placed(graph, workload.segments, mesh, menus, choices, redone, *lowering)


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
