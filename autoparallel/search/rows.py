"""Follow the batch from the inputs to what the caller is handed, so that each rank gets back its own rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from autoparallel.cost.memory import local_nbytes
from autoparallel.ir.nodes import HANDED, Node, Value, is_inexact
from autoparallel.ir.sharding.layout import MeshShape, layout_of
from autoparallel.ir.sharding.placements import Codes, by_batch
from autoparallel.ops.stretches import Stretch, through
from autoparallel.search.settings import Constraints
from autoparallel.search.workload import Workload

# Beside a loss, a larger output is rarely read, and gathering it in every step would cost more than the layer did.
_DEFERRED_NBYTES = 64 << 20


class Handed(NamedTuple):
    """The placements of the sinks that no constraint names."""

    fixed: dict[Node, Codes]
    deferred: dict[Node, Codes]  # the solver chooses theirs, and they move to these when a local caller uses them


def handed_layouts(workload: Workload, mesh: MeshShape, constraints: Constraints) -> Handed:
    if workload.whole is not workload:
        own = {(node.kind, node.key): node for kind in HANDED for node in workload.graph.of_kind(kind)}
        found = handed_layouts(workload.whole, mesh, constraints)
        return Handed(*({own[node.kind, node.key]: codes for node, codes in each.items()} for each in found))
    graph, python = workload.graph, workload.joint.python
    inputs = {
        node.result: constraints.inputs.get(int(node.key or 0)) or by_batch(node.result.ndim, len(mesh))
        for node in graph.of_kind("input")
    }
    sinks = [node for node in graph.nodes if node.kind in HANDED]
    outputs = [node.operands[0] for node in sinks if not node.backward and not node.stored]
    has_loss = any(not value.ndim and is_inexact(value.dtype) for value in outputs)
    by_axis = [_follow(workload, inputs, axis, any(node.backward for node in sinks)) for axis in range(len(mesh))]
    handed = Handed({}, {})
    for node in sinks:
        if not node.backward and node.key in constraints.outputs:
            continue
        (value,) = node.operands
        is_whole = value.ragged or node.key in (python.backward if node.backward else python.forward).whole
        codes = tuple("R" if is_whole else _code(node, rows, ranks) for rows, ranks in zip(by_axis, mesh, strict=True))
        is_large = local_nbytes(value, layout_of(codes, value.shape, mesh), mesh) > _DEFERRED_NBYTES
        waits = has_loss and is_large and not (is_whole or node.stored or node.backward)
        (handed.deferred if waits else handed.fixed)[node] = codes
    return handed


def _code(sink: Node, found: Mapping[Value, Stretch], ranks: int) -> str:
    (value,) = sink.operands
    rows = found.get(value)
    if rows is None and sink.backward:  # a gradient may start from a scalar, and is then laid out like its tensor
        rows = next((rows for other, rows in found.items() if other.shape == value.shape), None)
    if rows is None or rows.outer != 1 or (value.shape[rows.dim] != rows.size and rows.size % ranks):
        return "R"
    return f"S{rows.dim}"


def _follow(workload: Workload, inputs: Mapping[Value, Codes], axis: int, backward: bool) -> dict[Value, Stretch]:
    dims = tuple((value, int(codes[axis][1:])) for value, codes in inputs.items() if codes[axis][0] == "S")
    return workload.remembered((_follow, dims, backward), lambda: _stretches(workload, dict(dims), backward))


def _stretches(workload: Workload, dims: Mapping[Value, int], backward: bool) -> dict[Value, Stretch]:
    found = {value: Stretch(dim, 1, value.shape[dim]) for value, dim in dims.items()}
    for node in workload.graph.nodes if found else ():
        if node.backward and not backward:
            break
        rule = workload.analysis.rules[node]
        given = [(at, found[value]) for at, value in enumerate(node.operands) if value in found]
        for value in node.values if given else ():
            if rows := next(filter(None, (through(rule, at, rows, value) for at, rows in given)), None):
                found[value] = rows
    return found
