"""The layouts that people write by hand, as restrictions of the same problem.

The solver's costs are additive and the simulator's are not, so these compete with its optimum in the simulator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ops.choices import Choice, Part
from autoparallel.ops.registry import is_heavy, spec_of
from autoparallel.search.roles import weight_dims
from autoparallel.search.variables import Variables
from autoparallel.search.workload import Workload

Style = Callable[[Node, Choice], bool]


def sharded_data_parallel(
    workload: Workload,
    mesh: MeshShape,
    replicated_axis: int | None,
    tensor_axis: int | None,
    context_axis: int | None = None,
) -> Style:
    axes = [axis for axis, ranks in enumerate(mesh) if ranks > 1]
    batch_axes = {*axes} - {tensor_axis, context_axis}

    def allows(node: Node, choice: Choice) -> bool:
        if node.kind == "parameter":
            data_axes = [axis for axis in axes if axis != tensor_axis]
            return all(_factor(choice[axis]) == (None if axis == replicated_axis else "d0") for axis in data_axes)
        if not all(isinstance(work := choice[axis], Part) and work.is_batch == (axis in batch_axes) for axis in axes):
            return False
        if positions := spec_of(node).positions:
            return all(_factor(choice[axis]) != positions for axis in axes if axis != context_axis)
        if any(isinstance(work, Part) and work.goes_home for work in choice):
            return False
        weight = weight_dims(node, workload.analysis.rules[node], workload.graph)
        return weight is None or all(
            any(_factor(choice[axis]) in dim for dim in weight) == (axis == tensor_axis)
            for axis in (tensor_axis, context_axis)
            if axis is not None
        )

    return allows


def _factor(work: Part | int | None) -> str | None:
    return work.factor if isinstance(work, Part) else None


def standard_styles(workload: Workload, mesh: MeshShape) -> Iterator[tuple[str, Style]]:
    """Yield the name and the style of each standard layout for whose ranks the batch has enough rows."""
    axes, rows = [axis for axis, ranks in enumerate(mesh) if ranks > 1], workload.rows
    if axes and 2 * rows > math.prod(mesh):
        yield "FSDP", sharded_data_parallel(workload, mesh, None, None)
        if len(axes) > 1:
            yield "HSDP", sharded_data_parallel(workload, mesh, axes[0], None)
    if len(axes) > 1 and 2 * rows > math.prod(mesh) // mesh[axes[-1]]:
        yield "FSDP with tensor parallelism", sharded_data_parallel(workload, mesh, None, axes[-1])


def candidates_in_style(variables: Variables, style: Style) -> list[np.ndarray]:
    """Return, for each variable, the indices of the candidates that the style allows.

    A style binds parameters and heavy ops, as far as their shapes and the user's constraints allow.
    """
    kept = [np.arange(size) for size in variables.sizes]
    examples = {
        binding: node for node, binding in variables.bindings.items() if node.kind == "parameter" or is_heavy(node)
    }
    for binding, node in examples.items():
        candidates = [
            at for at in kept[binding.variable] if style(node, binding.strategies.choices[binding.choices[at]])
        ]
        if candidates:
            kept[binding.variable] = np.array(candidates)
    return kept
