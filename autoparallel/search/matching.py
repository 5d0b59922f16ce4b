"""Read a plan back onto a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NoReturn

import torch

from autoparallel.cost.memory import local_nbytes
from autoparallel.ir.names import family_of, input_names, node_names, output_names
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import Codes, spell
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.microbatches.placing import as_placed, as_planned, carry_loop, config_of, read_loop
from autoparallel.ops.choices import StrategySet, choice_codes
from autoparallel.ops.registry import is_heavy
from autoparallel.options import AUTO, REWRITES
from autoparallel.plans.data import TensorPlan
from autoparallel.plans.report.plan import Plan
from autoparallel.schedule.placed import Execution, Placed, stored_options
from autoparallel.search.fastest import View, views_of
from autoparallel.search.recompute import may_run_again
from autoparallel.search.restrictions import holder_of, pinned, restrict
from autoparallel.search.rows import handed_layouts
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload
from autoparallel.units import format_dtype, format_nbytes


def boundary(workload: Workload, kind: str) -> dict[str, Node]:
    paths = {"input": input_names(workload.joint), "output": output_names(workload.joint)}.get(kind)
    nodes = (node for node in workload.graph.of_kind(kind) if not node.stored)
    return {paths[int(node.key or 0)] if paths else str(node.key): node for node in nodes}


def delivered(workload: Workload, mesh: MeshShape, constraints: Constraints) -> dict[str, Codes]:
    deferred = handed_layouts(workload, mesh, constraints).deferred
    return {name: deferred[node] for name, node in boundary(workload, "output").items() if node in deferred}


def stored_layouts(plan: Plan, workload: Workload) -> Constraints:
    """Return constraints that hold another graph of the model to the plan's parameters, inputs, outputs and budget."""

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


def _planned_ops(plan: Plan, workload: Workload) -> Sequence[str]:
    """Return the names of the plan's ops as `workload.names` spells them."""
    if not plan.ops_as_traced:
        return plan.ops
    present = dict(
        zip(node_names(workload.graph, workload.joint, as_traced=True), workload.names.values(), strict=True)
    )
    return [present.get(name, f"{name} of an earlier graph") for name in plan.ops]


def planned_views(plan: Plan, workload: Workload, settings: Settings) -> list[View]:
    """Return the views of a workload on the plan's mesh that execute it as the plan does."""
    return [config] if (config := config_of(plan, workload)) else views_of(workload, plan.mesh_shape, settings)


def has_planned_ops(plan: Plan, workload: Workload) -> bool:
    """Return whether the workload runs just the ops that the plan names."""
    return set(plan.ops) == set(as_planned(plan, workload).names.values())


def kept_choices(plan: Plan, workload: Workload) -> dict[str, str]:
    """Return the plan's choices, by op name, for the ops that the workload still has.

    Light ops are left out where a module now runs more or fewer of their kind, since their ordinals no longer tell them
    apart.
    """
    workload = as_planned(plan, workload)
    ops = _planned_ops(plan, workload)
    before, now = (Counter(map(family_of, names)) for names in (ops, workload.names.values()))
    planned = dict(zip(ops, plan.choices, strict=False))
    return {
        name: planned[name]
        for node, name in workload.names.items()
        if name in planned and (is_heavy(node) or before[family_of(name)] == now[family_of(name)])
    }


def _difference(kind: str, planned: Mapping[str, TensorPlan], workload: Workload) -> str:
    found = boundary(workload, kind)
    for name in {**planned, **found}:
        if name not in found or name not in planned:
            has, lacks = ("plan", "model") if name in planned else ("model", "plan")
            return f"the {has} has the {kind} {name}, and the {lacks} does not"
        shape, dtype = shape_and_dtype(found[name])
        if (shape, dtype) != (planned[name].shape, planned[name].dtype):
            return (
                f"its {kind} {name} is {planned[name].dtype} of shape {planned[name].shape}, but here it is {dtype} "
                f"of shape {shape}"
            )
    return ""


def _listed(plan: Plan) -> dict[str, Mapping[str, TensorPlan]]:
    return {"parameter": plan.parameters, "input": plan.inputs, "output": plan.outputs}


def _strategy_sets(plan: Plan, workload: Workload) -> Mapping[Node, StrategySet]:
    return workload.analysis.strategy_sets(SubAxes.of(plan.mesh_shape, plan.sub_axes).shape, plan.joined_axes)


def reduction_name(dtype: torch.dtype | None) -> str:
    return format_dtype(dtype) if dtype else "their own dtype"


def settings_under(plan: Plan, settings: Settings) -> Settings:
    """Return the settings of a module that applies the plan. The plan decides on compiling, rewrites and float8."""
    without = settings.without if plan.rewrites else REWRITES
    if plan.float8 or settings.float8:
        settings = replace(settings, float8=bool(plan.float8), float8_shapes=plan.float8)
    return replace(settings, compile=settings.compile or plan.compiles, without=without)


def mismatch(plan: Plan, workload: Workload, mesh: MeshShape, settings: Settings) -> str:
    """Return why the plan does not apply as it stands, or "" if it does. Raise if it is for another model or mesh."""
    if plan.mesh_shape != mesh:
        raise ValueError(f"The plan is for a mesh of shape {plan.mesh_shape}, but this mesh has shape {mesh}.")
    shapes = {name: shape_and_dtype(node)[0] for name, node in boundary(workload, "parameter").items()}
    if shapes != {name: tensor.shape for name, tensor in plan.parameters.items()}:
        raise ValueError(f"The plan is for another model: {_difference('parameter', plan.parameters, workload)}.")
    for kind, planned in _listed(plan).items():
        if difference := _difference(kind, planned, workload):
            return difference
    if plan.rewrites and settings.without:
        return "it rewrites the model's ops, but here they are to run as written"
    if plan.sub_axes and settings.dynamic:
        return "it divides an axis, which needs fixed sizes"
    if plan.flattens and not settings.can_flatten:
        return "it runs one collective over several axes, which needs the mesh's ranks in ascending order"
    if plan.reduce_dtype not in (None, asked := reduction_name(settings.reduce_dtype)):
        return f"it reduces gradients in {plan.reduce_dtype}, but here they are reduced in {asked}"
    workload = as_planned(plan, workload)
    is_same = plan.graph_digest == workload.graph.digest
    if not (ops := _planned_ops(plan, workload)):
        return "" if is_same else "the model now runs other ops"
    if others := set(ops) ^ set(workload.names.values()):
        return f"the model now runs other ops, such as {min(others)!r}"
    strategy_sets, texts = _strategy_sets(plan, workload), dict(zip(ops, plan.choices, strict=True))
    for node, name in () if is_same else workload.names.items():
        if texts[name] not in strategy_sets[node].by_text:
            return f"{name!r} can no longer be split as planned"
    return ""


def _inherited(strategy_sets: Mapping[Node, StrategySet], text_of: Callable[[Node], str | None]) -> dict[Node, int]:
    """Return each node's nearest choice to its earlier one, or else to the choice of its first operand."""
    choices: dict[Node, int] = {}
    for node, strategies in strategy_sets.items():
        operands = (strategy_sets[value.node].texts[choices[value.node]] for value in node.operands)
        choices[node] = choices[node.leader] if node.leader else strategies.nearest(text_of(node) or next(operands, ""))
    return choices


def adapted(plan: Plan, workload: Workload) -> Plan:
    """Return a plan with the same decisions for another graph of the same model, with no solving.

    An op that the plan lacks is split like its first operand, as far as it can be. It is not recomputed or offloaded.
    """
    workload = as_planned(plan, workload)
    strategy_sets, names = _strategy_sets(plan, workload), workload.names
    planned, redone = dict(zip(plan.ops, plan.choices, strict=True)), {plan.ops[at] for at in plan.recomputed}
    choices = _inherited(strategy_sets, lambda node: planned.get(names[node]))
    texts = {node: strategy_sets[node].texts[at] for node, at in choices.items()}
    recomputed = (at for at, node in enumerate(texts) if names[node] in redone and may_run_again(node))
    ends = {
        f"{kind}s": {
            name: TensorPlan(*shape_and_dtype(node), ("R",) * len(plan.mesh_shape))
            for name, node in boundary(workload, kind).items()
        }
        for kind in ("input", "output")
    }
    fields: dict[str, Any] = {"ops": tuple(map(names.__getitem__, texts)), "choices": tuple(texts.values()), **ends}
    if plan.offload:
        away = {plan.ops[at] for at in plan.offload.nodes}
        fields["offload"] = replace(plan.offload, nodes=tuple(at for at, x in enumerate(fields["ops"]) if x in away))
    return replace(plan, graph_digest=workload.graph.digest, recomputed=tuple(recomputed), **fields)


def read_plan(plan: Plan, workload: Workload, settings: Settings) -> Placed:
    """Return the placed graph for a plan that has no `mismatch`. Raise ValueError if the plan is damaged."""
    workload = as_planned(plan, workload)
    graph, strategy_sets = workload.graph, _strategy_sets(plan, workload)
    by_name = {name: node for node, name in workload.names.items()}
    nodes = [by_name[name] for name in _planned_ops(plan, workload)] or graph.nodes
    if len(nodes) != len(plan.choices):
        raise ValueError(f"The plan is damaged: it has {len(plan.choices)} choices for {len(nodes)} ops.")
    texts = dict(zip(nodes, plan.choices, strict=True))
    choices = {node: strategy_sets[node].by_text.get(texts[node], -1) for node in graph.nodes}
    for node, choice in choices.items():
        if choice < 0 or (node.leader and choice != choices[node.leader]):
            raise ValueError(f"The plan is damaged: {texts[node]!r} is no choice for {node.kind}.")
    redone = {nodes[at] for at in plan.recomputed if 0 <= at < len(nodes)}
    if len(redone) < len(set(plan.recomputed)) or not all(map(may_run_again, redone)):
        raise ValueError("The plan is damaged: it recomputes something that is no op of the forward.")
    away = plan.offload.nodes if plan.offload else ()
    if not all(0 <= at < len(nodes) for at in away):
        raise ValueError("The plan is damaged: it offloads an op that it does not have.")
    sub_axes = SubAxes.of(plan.mesh_shape, plan.sub_axes)
    placed = Placed(
        graph=graph,
        segments=workload.segments,
        sub_axes=sub_axes,
        strategy_sets=strategy_sets,
        choices=choices,
        recomputed=redone,
        offloaded={nodes[at] for at in away},
        execution=Execution(),
        reduce_dtype=settings.reduce_dtype,
        for_gpu=settings.for_gpu,
        **stored_options(replace(plan, compiles=settings_under(plan, settings).compile)),
    )
    placed = read_loop(plan, placed, workload, nodes)
    for node in (node for node in graph.nodes if sub_axes.divides and node.is_boundary):
        codes = choice_codes(strategy_sets[node].choices[choices[node]], strategy_sets[node].rule)
        if not sub_axes.admits(codes, shape_and_dtype(node)[0]):
            raise ValueError(f"The plan is damaged: no DTensor can be laid out as its {workload.names[node]}.")
    for kind, planned in _listed(plan).items():
        for name, node in boundary(workload, kind).items():
            if placed.codes(node) != planned[name].placements:
                raise ValueError(
                    f"The plan contradicts itself: it lists the {kind} {name} as {spell(planned[name].placements)}, "
                    f"but its ops take it as {spell(placed.codes(node))}. To change a placement, pin it and plan again."
                )
    return placed


def require_met(plan: Plan, placed: Placed, workload: Workload, settings: Settings, constraints: Constraints) -> None:
    """Raise ValueError unless a given plan already meets the call's constraints, since it is not solved again."""

    def refuse(what: str) -> NoReturn:
        raise ValueError(f"The plan {what}. Leave out either the plan or that constraint.")

    workload = as_planned(plan, workload)
    if settings.microbatches not in (1, AUTO, plan.microbatches):
        refuse(f"has {plan.microbatches} microbatches")
    if plan.offload and settings.offload != AUTO:
        refuse("offloads tensors to the host")
    if any(asked not in (None, role) for asked, role in zip(settings.roles, plan.roles, strict=False)):
        refuse(f"gives its axes the roles {plan.roles}")
    if constraints.budget_nbytes and plan.peak_memory > constraints.budget_nbytes:
        refuse(f"needs {format_nbytes(plan.peak_memory)}, more than the memory budget")
    masks = restrict(workload, placed.strategy_sets, placed.sub_axes, constraints, _staying(placed))
    for item, codes in pinned(workload, constraints).items():
        node = item if isinstance(item, Node) else holder_of(workload, item).node
        if not masks[node][placed.choices[node]] or placed.home(node) is not None:
            refuse(f"does not have {workload.names[node]} as {spell(codes)}")
    parameters = workload.graph.of_kind("parameter")
    sizes = {node: local_nbytes(node.result, placed.layout(node.result), placed.mesh) for node in parameters}
    held = sum(placed.on_fullest_stage(sizes).values())
    share, (low, high) = held / (workload.graph.parameter_nbytes or 1), constraints.parameter_share or (None, None)
    wants_least = constraints.parameter_share == (None, None)
    is_least = all(masks[node][placed.choices[node]] for node in parameters)
    if not (low or 0) - 1e-9 <= share <= (high or 1) + 1e-9 or (wants_least and not is_least):
        refuse(f"has a rank hold {share:.4g} of the parameter bytes, outside the parameter memory budget")


def _staying(placed: Placed) -> set[Node]:
    return {node for node in placed.graph.of_kind("parameter") if placed.home(node) is not None}


def reuse(placed: Placed, workload: Workload, constraints: Constraints) -> Placed | None:
    """Return the same decisions for another capture, or None if its ops differ or its constraints rule them out."""
    workload = as_placed(placed, workload)
    old, graph = placed.graph, workload.graph
    if old.digest != graph.digest:
        return None
    strategy_sets = workload.analysis.strategy_sets(placed.mesh, placed.joined_axes)
    twins = dict(zip(old.nodes, graph.nodes, strict=True))
    texts = {twins[node]: placed.strategy_sets[node].texts[at] for node, at in placed.choices.items()}
    choices = {node: strategy_sets[node].by_text.get(text, -1) for node, text in texts.items()}
    try:
        masks = restrict(workload, strategy_sets, placed.sub_axes, constraints, {twins[x] for x in _staying(placed)})
    except InfeasibleError:
        return None
    if -1 in choices.values() or not all(mask[choices[node]] for node, mask in masks.items()):
        return None
    if any(a.checkpointed != b.checkpointed or choices[b] != choices[b.leader or b] for a, b in twins.items()):
        return None
    stored = {str(node.key): placed.codes(node) for node in old.of_kind("parameter")}
    if any(stored.get(name, codes) != codes for name, codes in constraints.parameters.items()):  # on another stage
        return None
    return _moved(placed, workload, strategy_sets, choices, {twins[node] for node in placed.recomputed}, twins)


def resize(placed: Placed, workload: Workload) -> Placed:
    """Return the same decisions for the same capture at other sizes.

    A split that the new sizes rule out is dropped on its axis.
    """
    workload = as_placed(placed, workload)
    strategy_sets = workload.analysis.strategy_sets(placed.mesh, placed.joined_axes)
    texts = {node.name: placed.strategy_sets[node].texts[at] for node, at in placed.choices.items()}
    choices = _inherited(strategy_sets, lambda node: texts.get(node.name))
    by_name = {node.name: node for node in workload.graph.nodes}
    twins = {node: by_name[node.name] for node in placed.graph.nodes if node.name in by_name}
    names = {node.name for node in placed.recomputed}
    redone = {node for node in workload.graph.nodes if node.name in names and may_run_again(node)}
    return _moved(placed, workload, strategy_sets, choices, redone, twins)


def _moved(
    placed: Placed,
    workload: Workload,
    strategy_sets: Mapping[Node, StrategySet],
    choices: Mapping[Node, int],
    recomputed: Set[Node],
    twins: Mapping[Node, Node],
) -> Placed:
    """Return `placed` on another workload's graph. `twins` gives the new node for each old one that still exists."""
    graph, segments = workload.graph, workload.segments
    found = replace(
        placed, graph=graph, segments=segments, strategy_sets=strategy_sets, choices=choices, recomputed=recomputed
    )
    found = replace(found, offloaded={twins[node] for node in placed.offloaded if node in twins})
    return carry_loop(placed, found, workload, twins)
