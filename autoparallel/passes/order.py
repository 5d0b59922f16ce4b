"""Every pass over the graph and over its schedule, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from autoparallel.ir.convert import Converter
from autoparallel.ir.kinds import AXIS_INDEX, ENTER, LEAVE
from autoparallel.ir.nodes import SINKS, Graph, Node, Value
from autoparallel.ir.rewrite import Rewrite, apply_rewrite
from autoparallel.ir.strides import spell_out_strides
from autoparallel.ir.tangents import mark_zero_gradients
from autoparallel.ops.attention.match import restore_attention
from autoparallel.ops.moe.fuse import fuse_experts
from autoparallel.ops.registry import has_rule
from autoparallel.options import CHUNKED_LOSS, FUSED_KERNELS
from autoparallel.passes import cleanup, sharing
from autoparallel.passes.activations import restore_activations
from autoparallel.passes.async_tp import overlap_reductions
from autoparallel.passes.chunked_loss.chunks import run_in_chunks
from autoparallel.passes.chunked_loss.find import find_chunked_losses
from autoparallel.passes.float8.casts import share_casts
from autoparallel.passes.float8.choose import Float8, use_float8
from autoparallel.passes.float8.converted import find_scales
from autoparallel.passes.head_start import start_early
from autoparallel.passes.norms import restore_norms
from autoparallel.passes.unpadding.unpad import Unpadding
from autoparallel.passes.unread import leave_out
from autoparallel.schedule.instructions import Buffer, Phase
from autoparallel.schedule.placed import Placed
from compat import JointGraph

_LEADERS = {
    "parameter_gradient": "parameter",
    "input_gradient": "input",
    "input_update": "input",
    "buffer_update": "buffer",
    "tangent": "output",
}


class Pass(NamedTuple):
    """A named pass over the graph.

    `run` takes the nodes in order and returns the new ones. It records each value that it replaces in the dict.
    """

    name: str
    run: Callable[[list[Node], dict[Value, Value]], list[Node]]
    rewrite: str | None = None  # for a pass that `rewrites=False` leaves out, which of `options.REWRITES` it is


class Savings(NamedTuple):
    """What `parallelize` saves beyond the usual passes: the outputs that it leaves out, and the batch's padding."""

    left_out: frozenset[int] = frozenset()
    unpadding: Unpadding | None = None


NO_SAVINGS = Savings()


def graph_passes(
    joint: JointGraph, stored_dtypes: Mapping[str, torch.dtype], evaluated: set[str], savings: Savings, float8: Float8
) -> list[Pass]:
    """Return the passes that turn a captured graph into the one that is planned."""
    return [
        *([Pass("leave out unread outputs", partial(leave_out, savings.left_out))] if savings.left_out else ()),
        Pass("spell out strides", _on_each_node(spell_out_strides)),
        Pass("drop identities", _on_each_node(cleanup.drop_identity)),
        Pass("drop empty parts", _on_each_node(cleanup.drop_empty_parts)),
        Pass("drop copies for slices", _on_each_node(cleanup.drop_copies_for_slices)),
        Pass("join filled slices", _on_each_node(cleanup.join_filled_slices)),
        Pass("forget templates", _on_each_node(cleanup.forget_template)),
        Pass("divide mean losses", _on_each_node(cleanup.divide_mean_loss)),
        Pass("cast parameters", _on_each_node(cleanup.cast_parameters(stored_dtypes))),
        Pass("widen statistics", cleanup.widen_statistics),
        Pass("restore attention", partial(restore_attention, joint.constants, evaluated)),
        Pass("fuse experts", fuse_experts),
        Pass("fuse norms", restore_norms, FUSED_KERNELS),
        Pass("fuse activations", restore_activations, FUSED_KERNELS),
        Pass("find float8 scales", partial(find_scales, float8.per_rank)),
        *([Pass("unpad", savings.unpadding.run)] if savings.unpadding is not None else ()),
        Pass("find chunked losses", find_chunked_losses, CHUNKED_LOSS),
        *([Pass("use float8", partial(use_float8, float8))] if float8.cluster else ()),
        Pass("redo views in backward", sharing.redo_views_in_backward),
        Pass("drop identities again", _on_each_node(cleanup.drop_identity)),
        Pass("add shares", sharing.add_shares),
        Pass("sink weights", sharing.sink_weights),
    ]


# Each edits a phase, given the buffers that later phases read. `overlap.arrange` then orders the collectives.
SCHEDULE_PASSES = (run_in_chunks, start_early, share_casts, overlap_reductions)


def build_graph(
    joint: JointGraph,
    stored_dtypes: Mapping[str, torch.dtype],
    evaluate: Callable[[Any], Any],
    without: Collection[str],
    savings: Savings,
    float8: Float8,
) -> Graph:
    """Convert a captured graph at the sizes that `evaluate` gives, and run all passes but the rewrites in `without`."""
    converter, evaluated = Converter(joint, evaluate, has_rule), set[str]()
    nodes = converter.run()
    _mark_manual(nodes)
    mark_zero_gradients(nodes)
    outputs = converter.module_outputs()
    for each in graph_passes(joint, stored_dtypes, evaluated, savings, float8):
        if each.rewrite not in without:
            replaced: dict[Value, Value] = {}
            nodes = each.run(nodes, replaced)
            outputs = {path: [replaced.get(value, value) for value in values] for path, values in outputs.items()}
    boundary = {(node.kind, node.key): node for node in nodes if node.is_boundary}
    for (kind, key), node in boundary.items():
        if kind in _LEADERS:
            node.leader = boundary[_LEADERS[kind], key]
    return Graph(nodes, outputs, evaluated)


def run_schedule_passes(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> Phase:
    """Run the schedule passes on a phase, in place, and return it. `wanted` holds what later phases read."""
    for each in SCHEDULE_PASSES:
        each(phase, wanted, placed)
    return phase


def _on_each_node(rewrite: Rewrite) -> Callable[[list[Node], dict[Value, Value]], list[Node]]:
    return lambda nodes, replaced: apply_rewrite(nodes, rewrite, replaced)


def _mark_manual(nodes: list[Node]) -> None:
    for node in nodes:
        inside = any(value.node.manual for value in node.inputs)
        if inside and node.kind in SINKS:
            raise ValueError(
                f"The {node.kind.replace('_', ' ')} {node.key!r} is computed inside local_map but does not pass its "
                "edge. Give every tensor that the region uses as an argument, and return every result."
            )
        node.manual = node.kind in (ENTER, AXIS_INDEX) or (inside and node.kind != LEAVE)
