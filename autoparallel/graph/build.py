"""From a captured joint graph to the graph that is planned."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autoparallel.graph import rewrite, sharing
from autoparallel.graph.convert import Converter
from autoparallel.graph.nodes import SINKS, Graph, Node, Value, without_dead
from autoparallel.graph.restore_attention import restore_attention
from autoparallel.graph.strides import spell_out_strides
from autoparallel.graph.tangents import mark_zero_gradients
from compat import JointGraph

ENTER, LEAVE = "autoparallel::enter_local", "autoparallel::leave_local"
AXIS_INDEX = "autoparallel::axis_index"
_LEADERS = {
    "parameter_gradient": "parameter",
    "input_gradient": "input",
    "input_update": "input",
    "buffer_update": "buffer",
    "tangent": "output",
}
# It may put other nodes in the place of several, and records which values that changes.
Fusion = Callable[[list[Node], dict[Value, Value]], list[Node]]


def build_graph(
    joint: JointGraph,
    stored_dtypes: Mapping[str, torch.dtype],
    evaluate: Callable[[Any], Any],
    has_rule: Callable[[Node], bool],
    is_heavy: Callable[[Node], bool],
    fusions: Sequence[Fusion],
) -> Graph:
    converter = Converter(joint, evaluate, has_rule)
    nodes = converter.run()
    _mark_manual(nodes)
    mark_zero_gradients(nodes)
    outputs = converter.module_outputs()
    edits = (
        spell_out_strides,
        rewrite.drop_identity,
        rewrite.drop_empty_parts,
        rewrite.drop_copies_for_slices,
        rewrite.join_filled_slices,
        rewrite.forget_template,
        rewrite.divide_mean_loss,
    )
    for edit in (*edits, rewrite.cast_parameters(stored_dtypes)):
        replaced: dict[Value, Value] = {}
        nodes = rewrite.apply_rewrite(nodes, edit, replaced)
        outputs = {path: [replaced.get(value, value) for value in values] for path, values in outputs.items()}
    rewrite.widen_statistics(nodes)
    evaluated = restore_attention(nodes, joint.constants)
    nodes = without_dead(nodes)
    for fuse in fusions:
        replaced = {}
        nodes = fuse(nodes, replaced)
        outputs = {path: [replaced.get(value, value) for value in values] for path, values in outputs.items()}
    nodes = sharing.redo_views_in_backward(nodes)
    nodes = without_dead(rewrite.apply_rewrite(nodes, rewrite.drop_identity, {}))
    nodes = sharing.sink_weights(sharing.add_shares(nodes, is_heavy))
    boundary = {(node.kind, node.key): node for node in nodes if node.is_boundary}
    for (kind, key), node in boundary.items():
        if kind in _LEADERS:
            node.leader = boundary[_LEADERS[kind], key]
    return Graph(nodes, outputs, evaluated)


def _mark_manual(nodes: list[Node]) -> None:
    for node in nodes:
        inside = any(value.node.manual for value in node.inputs)
        if inside and node.kind in SINKS:
            raise ValueError(
                f"The {node.kind.replace('_', ' ')} {node.key!r} is computed inside local_map but does not pass its "
                "edge. Give every tensor that the region uses as an argument, and return every result."
            )
        node.manual = node.kind in (ENTER, AXIS_INDEX) or (inside and node.kind != LEAVE)
