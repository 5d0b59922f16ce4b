"""The names of a model's inputs and outputs, as plans and errors give them."""

from __future__ import annotations

import re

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
