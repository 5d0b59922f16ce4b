"""Rules for losses. A mean over a split batch divides by the global count."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from autoparallel.ir.kinds import ELEMENTWISE_LOSSES
from autoparallel.ir.nodes import Node
from autoparallel.ir.rewrite import MEAN, UNREDUCED
from autoparallel.ops.local import LocalOp, contiguous_call
from autoparallel.ops.registry import rule
from autoparallel.ops.rule import Rule, letters, make


@rule("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")
def nll_loss(node: Node) -> Rule | None:
    """Return the rule of an NLL loss. If the classes are split, each rank ignores the targets that it does not hold."""
    forward = "grad_output" not in node.args
    if node["self"].ndim < 2 or (forward and node["reduction"] == MEAN):
        return None
    tokens = letters(node["target"].ndim)
    scores = [tokens[0], "v", *tokens[1:]]
    loss = tokens if node["reduction"] == UNREDUCED else []

    def local(here: LocalOp, **args: Any) -> Any:
        if here.is_split("v"):
            classes, elsewhere = here.locate(args["target"], "v", args["ignore_index"])
            args |= {"target": classes.masked_fill_(elsewhere, -1), "ignore_index": -1}
        return contiguous_call(node.op)(here, **args)

    operands = {"self": scores, "target": tokens, "weight": "v", "grad_output": loss, "total_weight": []}
    results = [loss, []] if forward else [scores]
    return make(node, operands, results, indexed="v", local=local, always_local=True)


@rule(" ".join(ELEMENTWISE_LOSSES))
def elementwise_loss(node: Node) -> Rule:
    found = make(node, ["..."] * len(node.operands), ["..."])
    count = math.prod(found.sizes.values())

    def local(here: LocalOp, **args: Any) -> torch.Tensor:
        held = torch.broadcast_shapes(args["self"].shape, args["target"].shape).numel()
        return node.op(*args.values()) * (held / count)

    is_averaged = node["reduction"] == MEAN and count
    return replace(found, local=local, averaged=frozenset(found.sizes)) if is_averaged else found
