"""The ops by which values enter and leave the loop over microbatches."""

from __future__ import annotations

import math

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import stream_seconds
from autoparallel.cost.moves import Cost
from autoparallel.ir.nodes import ADD_PART, PUT_PART, TAKE_PART, Node
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import shard_shapes
from autoparallel.ops.registry import along, rule
from autoparallel.ops.rule import LINEAR, Pattern, Rule, letters, make


def _cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the cost of taking, storing or adding a microbatch, which reads and writes only its own rows."""
    if not (shapes := shard_shapes(op)):
        return Cost(cluster.launch_seconds)
    value, shape = min(shapes, key=lambda pair: math.prod(pair[1]))
    traffic = value.itemsize + op.node.result.itemsize * (1 + (op.node.kind == ADD_PART))
    return Cost(cluster.launch_seconds + stream_seconds(math.prod(shape) * traffic, cluster))


@rule(f"{TAKE_PART} {PUT_PART}", cost=_cost, may_recompute=False)
def rows(node: Node) -> Rule:
    """Return the rule for taking a microbatch's rows from a whole value, or putting them into one.

    A microbatch has the same few rows of each of the batch's `ways` groups, so those may be split.
    """
    is_taken, dim = node.kind == TAKE_PART, node["dim"]
    whole, part = (node["self"], node.result) if is_taken else (node.result, node["self"])
    inner = whole.shape[dim] // (node["outer"] * node["rows"])
    sizes = {"outer": node["outer"], "ways": node["ways"], "all": node["rows"] // node["ways"], "inner": inner}
    sizes["few"] = sizes["all"] * part.shape[dim] // whole.shape[dim]

    def pattern(factor: str) -> Pattern:
        labels = letters(whole.ndim)
        return [*labels[:dim], ("outer", "ways", factor, "inner"), *labels[dim + 1 :]]

    operand, result = map(pattern, ("all", "few") if is_taken else ("few", "all"))
    return make(node, [operand], [result], sizes=sizes, whole=("all", "few"))


@rule(ADD_PART, cost=_cost, may_recompute=False)
def total(node: Node) -> Rule:
    return along(node, [], linear=LINEAR)
