"""Find where a model computes with a size, as in `x.sum() / len(x)`. A graph holds only the number."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from autoparallel.graph.evaluate import is_elementwise
from autoparallel.graph.kinds import ATTENTION
from autoparallel.graph.nodes import Graph, Node
from compat import JointGraph

_TAKE_NUMBERS = (ATTENTION, "aten::full", "aten::scalar_tensor", "aten::fill")


def counted_size(graphs: tuple[Graph, Graph], joints: tuple[JointGraph, JointGraph]) -> str:
    """Of two captures that differ in one size: an op whose numbers differ too, in words. Or else ""."""
    ours, theirs = map(_numbers, graphs, joints)
    for key, (node, numbers) in ours.items():
        if key in theirs and repr(numbers) != repr(theirs[key][1]):
            return f"{node.kind} in {node.module or 'the model'} ({node.source}) computes with its size"
    return ""


def _numbers(graph: Graph, joint: JointGraph) -> dict[Hashable, tuple[Node, list[Any]]]:
    found: dict[Hashable, tuple[Node, list[Any]]] = {}
    seen: Counter[Hashable] = Counter()
    for node in graph.nodes:
        if node.kind == "constant":
            constant = joint.constants[str(node.key)]
            if constant.numel() <= 1 and constant.device == torch.device("cpu"):
                found[node.key] = node, constant.flatten().tolist()
        elif node.kind in _TAKE_NUMBERS or (node.op is not None and is_elementwise(node)):
            family = node.module, node.kind, node.backward
            found[family, seen[family]] = node, [arg for arg in node.args.values() if isinstance(arg, int | float)]
            seen[family] += 1
    return found
