"""Helpers for the passes that edit a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autoparallel.ir.nodes import Node, Value

aten = torch.ops.aten
UNREDUCED, MEAN, SUM = range(3)  # the values of a loss's `reduction` argument
FACTORIES = {
    f"aten::{name}": factory
    for factory in ("zeros", "ones", "full", "empty", "rand", "randn")
    for name in (f"{factory}_like", f"new_{factory}")
} | dict.fromkeys(("aten::empty_strided", "aten::new_empty_strided", "aten::empty_permuted"), "empty")
UNWRITTEN = frozenset({"aten::empty", *(name for name, factory in FACTORIES.items() if factory == "empty")})

# A rewrite returns the nodes that take a node's place, and records the replaced values in the dict.
Rewrite = Callable[[Node, dict[Value, Value]], list[Node]]


def apply_rewrite(nodes: list[Node], rewrite: Rewrite, replaced: dict[Value, Value]) -> list[Node]:
    rewritten: list[Node] = []
    for node in nodes:
        node.substitute(replaced)
        rewritten += rewrite(node, replaced)
    return rewritten


def total_weight(loss: Node) -> list[Node]:
    """Return new nodes that compute the divisor of a mean NLL loss from its targets, without reading its logits."""
    nodes: list[Node] = []
    target, dtype = loss["target"], loss.values[1].dtype

    def add(op: Any, result: torch.dtype | None, **args: Any) -> Value:
        nodes.append(loss.sibling(f"count{len(nodes)}", op.name().partition(".")[0], op, args))
        value = nodes[-1].add_result(() if op is aten.sum.default else target.shape, result)
        value.ragged = target.ragged and bool(value.ndim)
        return value

    if loss["weight"] is None:
        weights = add(aten.ne.Scalar, torch.bool, self=target, other=loss["ignore_index"])
    else:
        ignored = add(aten.eq.Scalar, torch.bool, self=target, other=loss["ignore_index"])
        classes = add(aten.masked_fill.Scalar, target.dtype, self=target, mask=ignored, value=0)
        weights = add(aten.index.Tensor, dtype, self=loss["weight"], indices=[classes])
        weights = add(aten.masked_fill.Scalar, dtype, self=weights, mask=ignored, value=0)
    add(aten.sum.default, dtype, self=weights, dtype=dtype)
    return nodes
