"""The ops behind `with_sharding_constraint` and `local_map`, whose split the user has chosen."""

from __future__ import annotations

from typing import Any

import torch

from autoparallel.ir.kinds import AXIS_INDEX, ENTER, LEAVE, OWN_TERM
from autoparallel.ir.nodes import Node
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import rule, unsplit
from autoparallel.ops.rule import Rule, letters, make

CONSTRAIN, COLLECTIVE = "autoparallel::constrain", "autoparallel::collective"


def _fixed(placements: str) -> tuple[str | None, ...]:
    return tuple({"R": None, "P": "+"}.get(code, f"d{code[1:]}") for code in placements.split(","))


@rule(f"{CONSTRAIN} {ENTER} {LEAVE}")
def edge(node: Node) -> Rule:
    """Return the rule of a sharding constraint, or of an op that enters or leaves a hand-sharded region.

    Inside a region a shard counts as a whole tensor, so that side of the op has no factor to split.
    """
    outside = letters(node.result.ndim)
    inside = ["_"] * len(outside)
    return make(
        node,
        [inside if node.kind == LEAVE else outside],
        [inside if node.kind == ENTER else outside],
        fixed=_fixed(node["placements"]),
        pending_side={ENTER: ("operand",), LEAVE: ("result",)}.get(node.kind, ("operand", "result")),
        adapt=lambda here, args: {"op": torch.ops.aten.alias.default, "self": args["x"]},
    )


@rule(OWN_TERM)
def own_term(node: Node) -> Rule:
    """Return the rule of the op that marks a rank's own gradient as a term of a pending sum.

    It only changes what a tensor means, as leaving a hand-sharded region does.
    """
    return make(node, [["_"] * node.result.ndim], [letters(node.result.ndim)], pending_side=("result",))


@rule(AXIS_INDEX)
def axis_index(node: Node) -> Rule:
    return unsplit(
        node, local=lambda here, anchor, axis: torch.full((), here.rank.coords[axis], device=here.rank.device)
    )


@rule(COLLECTIVE)
def collective(node: Node) -> Rule:
    if not node.manual:
        raise ValueError(
            f"{node['kind']} at {node.source}: collectives work on shards, so they belong inside local_map."
        )

    def local(here: LocalOp, **args: Any) -> torch.Tensor:
        return here.rank.collective(**args)

    return unsplit(node, local=local)
