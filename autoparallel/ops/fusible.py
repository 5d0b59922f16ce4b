"""Which ops a compiler fuses, and the solver's estimate of how much of each op's time remains after fusion."""

from __future__ import annotations

from collections.abc import Mapping

from autoparallel.ir.evaluate import is_elementwise
from autoparallel.ir.kinds import ABS_MAX, SCALE, aten_names
from autoparallel.ir.nodes import SHARE, Graph, Node, Value, viewed
from autoparallel.ops.rule import Rule
from compat import ops

# Each of these ops ends a fused kernel, or makes it pass over its rows again.
REDUCING = {ABS_MAX, "autoparallel::rms_norm", "autoparallel::rms_norm_backward"} | aten_names(
    "sum mean amax amin var var_mean logsumexp nll_loss_forward native_layer_norm native_layer_norm_backward "
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data"
)
_FUSIBLE = {SCALE, *REDUCING} | aten_names(
    "_to_copy clone cat slice_backward select_backward constant_pad_nd zeros ones full nll_loss_backward "
    "gelu gelu_backward silu_backward native_dropout_backward"
)


def is_fusible(node: Node, rule: Rule) -> bool:
    """Return whether a compiler fuses the node. A random op keeps its own kernel, to draw as in eager mode."""
    if node.op is None or node.is_view or rule.opaque or ops.has_tag(node.op, "nondeterministic_seeded"):
        return False
    return node.kind in _FUSIBLE or is_elementwise(node)


def fused_share(node: Node, graph: Graph, rules: Mapping[Node, Rule]) -> float:
    """Return the fraction of the node's memory traffic that remains after fusion.

    Those are the bytes that come from or go to an op that is not fused, or an op in the other phase.
    """
    if not is_fusible(node, rules[node]):
        return 1.0

    def joins(other: Node) -> bool:
        return other.backward == node.backward and is_fusible(other, rules[other])

    def is_written(value: Value) -> bool:
        users = graph.users[value]
        return any(any(map(is_written, u.values)) if u.is_view or u.kind == SHARE else not joins(u) for u in users)

    read = sum(value.nbytes for value in node.operands if not joins(viewed(value).node))
    written = sum(value.nbytes for value in node.values if is_written(value))
    return (read + written) / max(1, sum(value.nbytes for value in (*node.operands, *node.values)))
