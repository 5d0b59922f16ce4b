"""A joint graph as text, with each node's role, module and source line."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import fx

from autoparallel.ir.names import input_names, output_names
from autoparallel.plans.report.text import columns
from autoparallel.units import format_dtype
from compat import JointGraph, Slot


def list_graph(joint: JointGraph) -> str:
    *nodes, last = joint.graph.nodes
    ops = nodes[len(joint.inputs) :]
    lines = [f"Joint graph of {len(ops)} ops, captured by the {joint.route} route with {joint.tracer}"]
    lines += [*(f"  not by {name}: {reason}" for name, reason in joint.passed_over.items()), "", "inputs"]
    pairs = zip(nodes, joint.inputs, strict=False)
    lines += columns([(f"{node.name}: {_type(node.meta.get('val'))}", _role(joint, slot)) for node, slot in pairs])
    for title, backward in (("forward", False), ("backward", True)):
        lines += ["", title]
        place = ""
        for node in (node for node in ops if node.meta.get("backward", False) == backward):
            previous, place = place, _place(node)
            lines += [f"  # {place}"] * (place != previous) + [f"  {_statement(node)}"]
    results = zip(last.args[0], joint.outputs, strict=True)
    return "\n".join([*lines, "", "outputs", *columns([(str(node), _role(joint, slot)) for node, slot in results])])


def _role(joint: JointGraph, slot: Slot) -> str:
    names = input_names(joint) if slot.role.startswith("input") else output_names(joint)
    name = slot.name if slot.index is None else names[slot.index]
    return f"# {slot.role.replace('_', ' ')}: {name}"


def _place(node: fx.Node) -> str:
    return f"{node.meta.get('module_path') or 'the model'}  {os.path.basename(node.meta.get('source', ''))}".rstrip()


def _statement(node: fx.Node) -> str:
    arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    target = str(node.target)
    target = getattr(node.target, "__name__", target) if target.startswith("<") else target
    return f"{node.name}: {_type(node.meta.get('val'))} = {target}({', '.join(arguments)})"


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{format_dtype(value.dtype)}{list(value.shape)}"
    return f"({', '.join(map(_type, value))})" if isinstance(value, tuple | list) else type(value).__name__
