"""The names of a model's inputs, outputs and ops, as plans and errors give them."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from autoparallel.graph.nodes import SHARE, Graph, Node
from compat import JointGraph
from compat.trees import Tree


def input_names(joint: JointGraph) -> list[str]:
    """One per leaf: `args[0]`, `input_ids`, `batch['x']`."""
    return argument_names(joint.input_tree)


def argument_names(tree: Tree) -> list[str]:
    """Of the leaves of a call's `(args, kwargs)`."""
    return [re.sub(r"^\[1\]\['(\w+)'\]", r"\1", re.sub(r"^\[0\]", "args", path)) for path in tree.paths]


def output_names(joint: JointGraph) -> list[str]:
    """One per leaf: `output`, `output[0]`, `output.loss`."""
    return [f"output{path}" for path in joint.output_tree.paths]


def node_names(graph: Graph, joint: JointGraph) -> list[str]:
    """One per node, which stays when sizes, keywords or other modules' code change: `layers.0.up aten::mm #0`."""
    inputs, outputs = dict(enumerate(input_names(joint))), dict(enumerate(output_names(joint)))
    names: dict[Node, str] = {}
    seen: Counter[str] = Counter()
    for node in graph.nodes:
        if node.kind == SHARE:
            family = f"{names[node.operands[0].node]} share {node.operands[0].index}"
            names[node] = family + " again" * seen[family]  # the prologue and the loop may each have one
            seen[family] += 1
        elif node.is_boundary:
            leaves: dict[Any, str] = outputs if node.kind in ("output", "tangent") else inputs
            names[node] = (
                f"{node.kind} {node.key if node.kind == 'observed_gradient' else leaves.get(node.key, node.key)}"
            )
        else:
            family = f"{node.module} {node.kind}{' backward' * node.differentiates}".lstrip()
            names[node] = f"{family} #{seen[family]}"
            seen[family] += 1
    return list(names.values())


def family_of(name: str) -> str:
    """What the ops of one kind, in one module and direction, have in common."""
    return name.partition(" #")[0]
