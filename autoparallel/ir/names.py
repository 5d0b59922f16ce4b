"""The names of a model's inputs, outputs and ops, as plans and errors give them."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from autoparallel.ir.nodes import SHARE, Graph, Node, is_plain_sum
from compat import JointGraph
from compat.trees import Tree


def input_names(joint: JointGraph) -> list[str]:
    """Return a name for each input leaf, such as `args[0]`, `input_ids` or `batch['x']`."""
    return argument_names(joint.input_tree)


def argument_names(tree: Tree) -> list[str]:
    """Return a name for each leaf of a call's `(args, kwargs)`."""
    return [re.sub(r"^\[1\]\['(\w+)'\]", r"\1", re.sub(r"^\[0\]", "args", path)) for path in tree.paths]


def output_names(joint: JointGraph) -> list[str]:
    """Return a name for each output leaf, such as `output`, `output[0]` or `output.loss`."""
    return [f"output{path}" for path in joint.output_tree.paths]


def node_names(graph: Graph, joint: JointGraph, as_traced: bool = False) -> list[str]:
    """Return a name for each node, such as `layers.0.up aten::mm #0`.

    A name stays when sizes, keywords, other modules' code or the order of independent ops change. With `as_traced`,
    names follow that order instead, as they do in plans of format version 2.
    """
    inputs, outputs = dict(enumerate(input_names(joint))), dict(enumerate(output_names(joint)))
    names: dict[Node, str] = {}
    seen: Counter[str] = Counter()
    others = (node for node in graph.nodes if node.kind != SHARE)
    for node in others if as_traced else sorted(others, key=lambda node: node.number):
        if node.is_boundary and (as_traced or not _is_nameless(node)):
            leaves: dict[Any, str] = outputs if node.kind in ("output", "tangent") else inputs
            key = node.key if node.kind == "observed_gradient" else leaves.get(node.key, node.key)
            names[node] = f"{node.kind} {key}"
            continue
        family = name_family(node, as_traced)
        names[node] = f"{family} #{seen[family]}"
        seen[family] += 1
    for node in graph.of_kind(SHARE):
        family = f"{names[node.operands[0].node]} share {node.operands[0].index}"
        names[node] = family + " again" * seen[family]  # the prologue and the loop may each have one
        seen[family] += 1
    return [names[node] for node in graph.nodes]


def name_family(node: Node, as_traced: bool = False) -> str:
    """Return an op's name without the ordinal that tells it from the others of its kind."""
    # A sum of gradients is traced in the module whose term arrived last, so its name leaves the module out.
    module = "" if node.differentiates and is_plain_sum(node) and not as_traced else node.module
    return f"{module} {node.kind}{' backward' * node.differentiates}".lstrip()


def _is_nameless(node: Node) -> bool:
    """Return whether the key of a source or sink is only a counter, which follows the order of tracing."""
    return node.stored or node.kind == "observed_gradient" or str(node.key).startswith("_constant")


def family_of(name: str) -> str:
    """Return a node's name without its ordinal, which ops of one kind, module and direction have in common."""
    return name.partition(" #")[0]
