"""Propose values to pad a region's inputs with. One is used only if the proof passes with it, so none is a guess."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from compat import JointGraph, ops

_PASS_ON = (
    "view _unsafe_view reshape expand slice squeeze unsqueeze transpose t permute clone _to_copy constant_pad_nd cat"
)
_PASSING = {f"aten::{name}" for name in _PASS_ON.split()}


def proposed_fills(joint: JointGraph) -> Iterator[dict[int, Any]]:
    """Yield sets of fill values, the most likely first. Each maps an input tensor's leaf index to its value."""
    nodes = zip(joint.inputs, joint.graph.find_nodes(op="placeholder"), strict=True)
    inputs = {int(slot.index or 0): node for slot, node in nodes if slot.role == "input"}
    ignored, tested = (
        {at: next(_numbers(node, kinds), None) for at, node in inputs.items()} for kinds in (True, False)
    )
    usual: dict[int, Any] = {at: ignored[at] or 0 for at in inputs}
    samples = {at: node.meta["val"] for at, node in inputs.items()}
    variants: list[dict[int, Any]] = [
        {at: number for at, number in tested.items() if number and ignored[at] is None and number != 1},
        {at: number for at, number in tested.items() if number and ignored[at] is None},
        {at: torch.finfo(x.dtype).min for at, x in samples.items() if x.is_floating_point() and x.ndim == 4},
        {at: True for at, x in samples.items() if x.dtype == torch.bool},
    ]
    yield usual
    yield from (usual | variant for at, variant in enumerate(variants) if variant and variant not in variants[:at])


def _numbers(node: fx.Node, are_ignored: bool) -> Iterator[int]:
    """Yield the numbers that a loss ignores in a value, or else those that the value is compared with."""
    for user in (user for user in node.users if ops.is_operator(user.target)):
        kind, args = ops.operator_name(user.target), ops.name_arguments(user.target, user.args, user.kwargs)
        if kind in _PASSING:
            yield from _numbers(user, are_ignored)
        elif are_ignored and args.get("target") is node and "ignore_index" in args:
            yield args["ignore_index"]
        elif not are_ignored and kind in ("aten::eq", "aten::ne") and type(args["other"]) is int:
            yield args["other"]
