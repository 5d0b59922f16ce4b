"""Turn the user's constraints into the choices that each node is left with."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence, Set

import numpy as np

from autoparallel.cost.memory import local_nbytes
from autoparallel.ir.nodes import HANDED, SHARE, Node, Value
from autoparallel.ir.sharding.layout import MeshShape, layout_of, within_stage
from autoparallel.ir.sharding.placements import Codes, at_home, by_batch, for_ndim, spell
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.ops.choices import StrategySet, choice_codes
from autoparallel.plans.report.text import suggestion
from autoparallel.search.rows import handed_layouts
from autoparallel.search.settings import Constraints, InfeasibleError
from autoparallel.search.workload import Workload

# Shards this close to the smallest count as fully sharded, so that an odd vocabulary may still split by row.
_UNEVEN_SLACK = 1.01


def match_pin(workload: Workload, pattern: str) -> tuple[list[Node], list[Value]]:
    """Return the parameters, or else the module outputs, that `pattern` names. It may omit a name's leading parts."""
    model, graph = workload.model, workload.graph
    nodes = {node.key: node for node in graph.of_kind("parameter")}
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = {name: nodes[first_names[p]] for name, p in model.named_parameters(remove_duplicate=False)}
    for glob in (pattern, f"*.{pattern}"):
        matched = [node for name, node in parameters.items() if fnmatch.fnmatchcase(name, glob)]
        if matched:
            return matched, []
        outputs = [
            values[0] for path, values in graph.module_outputs.items() if values and fnmatch.fnmatchcase(path, glob)
        ]
        if outputs:
            return [], outputs
    hint = suggestion(pattern, [*parameters, *graph.module_outputs])
    raise ValueError(f"The pin {pattern!r} matches no parameter and no module's output.{hint}")


def pinned(workload: Workload, constraints: Constraints) -> dict[Node | Value, Codes]:
    """Return the placements that the user asks for: of sources and sinks by node, and of module outputs by value."""
    graph = workload.graph
    asked: dict[Node | Value, Codes] = {}
    for pattern, codes in constraints.pins.items():
        parameters, outputs = match_pin(workload, pattern)
        if parameters and "P" in codes:
            raise ValueError(f"The pin {pattern!r} names a parameter, which cannot be stored as Partial().")
        asked |= {node: for_ndim(codes, node.result.ndim, f"The parameter {node.key}") for node in parameters}
        asked |= {value: for_ndim(codes, value.ndim, f"The output of {pattern}") for value in outputs}
    for node in graph.nodes:
        if node.kind == "parameter" and node.key in constraints.parameters:
            asked[node] = constraints.parameters[str(node.key)]
        elif node.kind == "input" and node.key in constraints.inputs:
            asked[node] = constraints.inputs[int(node.key)]
        elif node.kind == "output" and node.key in constraints.outputs:
            asked[node] = constraints.outputs[int(node.key)]
    return asked


def on_one_stage(workload: Workload, constraints: Constraints) -> set[Node]:
    """Return the parameters that one stage of the pipeline holds alone, with their gradients and optimizer state.

    Those are all that have a dimension, unless they are asked to be placed otherwise. A bound on the share of the
    parameters that a rank holds leaves the stages' axis to the solver, which can meet it exactly.
    """
    if (axis := workload.stage_axis) is None:
        return set()
    asked, is_free = pinned(workload, constraints), not any(constraints.parameter_share or ())
    return {
        node
        for node in workload.graph.of_kind("parameter")
        if (at_home(asked[node])[axis] != asked[node][axis] if node in asked else is_free and node.result.ndim)
    }


def restrict(
    workload: Workload,
    strategy_sets: Mapping[Node, StrategySet],
    sub_axes: SubAxes,
    constraints: Constraints,
    staying: Set[Node],
    joined_axes: Sequence[int] = (),
) -> dict[Node, np.ndarray]:
    """Return a mask over the strategies of each node that may not choose freely.

    The parameters that are `staying` on one stage of a pipeline are not split over the stages' axis.
    """
    asked = pinned(workload, constraints)
    asked.update(handed_layouts(workload, sub_axes.mesh, constraints).fixed.items())
    asked |= {node: at_home(asked[node]) for node in staying if node in asked}
    masks: dict[Node, np.ndarray] = {}
    codes_of: dict[StrategySet, list[Codes]] = {}
    sensible: dict[tuple[StrategySet, MeshShape], np.ndarray] = {}
    for node in workload.graph.nodes:
        if node.kind not in ("parameter", "input", *HANDED):
            continue
        strategies = strategy_sets[node]
        if strategies not in codes_of:
            codes_of[strategies] = [choice_codes(choice, strategies.rule) for choice in strategies.choices]
        wanted = asked.get(node)
        if wanted is None and node.kind == "input":
            wanted = by_batch(node.result.ndim, len(sub_axes.mesh))
        if wanted is not None:
            if at_home(wanted) != wanted:
                raise InfeasibleError(f"{node.name} is placed as {spell(wanted)}, but that axis is no pipeline here.")
            masks[node] = np.array([codes == sub_axes.spread(wanted) for codes in codes_of[strategies]])
            if not sub_axes.admits(sub_axes.spread(wanted), _tensor_of(node).shape):
                raise InfeasibleError(f"{node.name} is sharded unevenly, so its axis cannot be divided.")
            if not masks[node].any():
                raise InfeasibleError(f"The size of {node.name} depends on data, so it cannot be {spell(wanted)}.")
        else:
            key = strategies, within_stage(strategies.mesh, workload.stage_axis if node in staying else None)
            if key not in sensible:
                sensible[key] = _sensible(node, *key, codes_of[strategies], constraints, sub_axes, joined_axes)
            masks[node] = sensible[key]
    for value, codes in asked.items():
        if isinstance(value, Value):
            node, mask = _pin_value(workload, value, sub_axes.spread(codes), strategy_sets, sub_axes.shape)
            masks[node] = mask
    for node, name in workload.names.items() if constraints.kept else ():
        choice = strategy_sets[node].by_text.get(constraints.kept.get(name, ""))
        if choice is not None and not (node in masks or node.is_boundary or node.leader):
            masks[node] = np.arange(len(strategy_sets[node].choices)) == choice
    return masks


def _tensor_of(node: Node) -> Value:
    return (node.operands or node.values)[0]


def _sensible(
    node: Node,
    strategies: StrategySet,
    holders: MeshShape,
    all_codes: list[Codes],
    constraints: Constraints,
    sub_axes: SubAxes,
    joined_axes: Sequence[int],
) -> np.ndarray:
    """Return a mask over the strategies of a parameter or an output that has no placement asked of it.

    Such a tensor is never a pending sum, and is sharded only where that makes it smaller. `holders` is the shape
    of the ranks that may hold a part of it.
    """
    value = _tensor_of(node)
    useful = [
        all(code == "R" or (code != "P" and ranks > 1 and value.shape[int(code[1:])] > 1) for code, ranks in pairs)
        for pairs in (zip(codes, holders, strict=True) for codes in all_codes)
    ]
    mask = np.array(useful) & [all(codes[axis] == codes[axis - 1] for axis in joined_axes) for codes in all_codes]
    mask &= [sub_axes.admits(codes, value.shape) for codes in all_codes]
    if node.kind == "parameter" and constraints.parameter_share == (None, None):
        nbytes = np.array([local_nbytes(value, layout, strategies.mesh) for layout in strategies.result_layouts[0]])
        mask &= nbytes <= nbytes[np.array(useful) if sub_axes.divides else mask].min() * _UNEVEN_SLACK
        if not mask.any():
            raise InfeasibleError(f"{node.name} is smallest when sharded unevenly, so its axis cannot be divided.")
    return mask


def holder_of(workload: Workload, value: Value) -> Value:
    """Return the value that a pin on a module's output applies to: its share if it has one, or else itself."""
    users = workload.graph.users[value]
    return users[0].result if len(users) == 1 and users[0].kind == SHARE else value


def _pin_value(
    workload: Workload, value: Value, codes: Codes, strategy_sets: Mapping[Node, StrategySet], mesh: MeshShape
) -> tuple[Node, np.ndarray]:
    shared = holder_of(workload, value)
    wanted = layout_of(codes, value.shape, mesh)
    mask = np.array([layout == wanted for layout in strategy_sets[shared.node].result_layouts[shared.index]])
    if not mask.any():
        raise InfeasibleError(
            f"The output of {value.node.module or 'the model'}, {value}, cannot be pinned to {spell(codes)}: "
            f"{value.node.kind} has no split that gives it."
        )
    return shared.node, mask
