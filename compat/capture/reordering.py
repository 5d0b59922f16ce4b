"""Reorder a captured graph to match the order in which another process traced the same model."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from compat.capture.joint import JointGraph
from compat.capture.sizes import layout_of
from compat.capture.tracer.annotate import Origin

aten = torch.ops.aten
# Whether a reshape needs a copy depends on strides, so these ops come from the other process.
_RESHAPING = {str(op): op for op in (aten.clone.default, aten.view.default, aten._unsafe_view.default)}


class _Earlier(NamedTuple):
    position: int


class _Step(NamedTuple):
    number: int | None  # None for a copy that has no number of its own
    op: str
    arguments: list[Any]  # flattened: earlier steps, numbers and memory formats, and None for all else
    origin: Origin


class Order(NamedTuple):
    """The order in which one process traced a graph, as plain data."""

    digest: str
    steps: list[_Step]
    outputs: list[tuple[int, int]]  # for each, its place among `Numbering.outputs` and the position of its step
    module_outputs: dict[str, list[int]]


def order_of(joint: JointGraph) -> Order:
    *nodes, output = joint.graph.nodes
    numbering, positions = joint.numbering, {node: at for at, node in enumerate(nodes)}

    def step(node: fx.Node) -> _Step:
        arguments: list[Any] = []

        def note(arg: Any) -> None:
            is_plain = isinstance(arg, int | float | complex | torch.memory_format)
            arguments.append(_Earlier(positions[arg]) if isinstance(arg, fx.Node) else arg if is_plain else None)

        fx.node.map_aggregate((node.args, node.kwargs), note)
        origin = Origin(**{field: node.meta[field] for field in Origin._fields if field in node.meta})
        return _Step(
            numbering.numbers.get(node), str(node.target) * (node.target in _RESHAPING.values()), arguments, origin
        )

    places = {slot: at for at, slot in enumerate(numbering.outputs)}
    return Order(
        numbering.digest,
        list(map(step, nodes)),
        [(places[slot], positions[node]) for slot, node in zip(joint.outputs, output.args[0], strict=True)],
        {path: [positions[node] for node in returned] for path, returned in joint.module_outputs.items()},
    )


def reordered(joint: JointGraph, order: Order) -> JointGraph:
    """Return `joint` with its nodes in `order`, or unchanged if the two graphs differ in more than order.

    Slots keep their names and indices, which are this process's own.
    """
    numbering = joint.numbering
    if numbering.digest != order.digest:
        return joint
    own_nodes, slots = list(numbering.numbers), dict(zip(joint.graph.nodes, joint.inputs, strict=False))
    graph, nodes, inputs = fx.Graph(), list[fx.Node](), []
    for step in order.steps:
        own = None if step.number is None else own_nodes[step.number]
        if own and own in slots:
            inputs.append(slots[own])
            nodes.append(graph.node_copy(own))
        else:
            arguments = [nodes[arg.position] if type(arg) is _Earlier else arg for arg in step.arguments]
            nodes.append(_add_call(graph, own, step, arguments))
    graph.output(tuple(nodes[position] for _, position in order.outputs))
    names = [slot.name for slot in inputs if slot.role == "constant" and slot.name]

    def in_that_order(constants: dict[str, Any]) -> dict[str, Any]:
        return {name: constants[name] for name in names if name in constants}

    return dataclasses.replace(
        joint,
        graph=graph,
        inputs=tuple(inputs),
        outputs=tuple(numbering.outputs[place] for place, _ in order.outputs),
        module_outputs={path: [nodes[at] for at in returned] for path, returned in order.module_outputs.items()},
        constants=in_that_order(joint.constants),
        number_inputs=in_that_order(joint.number_inputs),
        python=dataclasses.replace(joint.python, constants=in_that_order(joint.python.constants)),
    )


def _add_call(graph: fx.Graph, own: fx.Node | None, step: _Step, arguments: list[Any]) -> fx.Node:
    if own is None:
        source, *memory_format = arguments
        node = graph.call_function(
            aten.clone.default, (source,), dict(zip(["memory_format"], memory_format, strict=False))
        )
    else:
        supply = iter(arguments)
        args, kwargs = fx.node.map_aggregate(
            (own.args, own.kwargs), lambda arg: arg if (theirs := next(supply)) is None else theirs
        )
        node = graph.create_node(own.op, _RESHAPING.get(step.op, own.target), args, kwargs)
        node.meta = dict(own.meta)
    node.meta.update(step.origin._asdict())
    if own is None or (_follows_strides(node) and _operand_layouts(node) != _operand_layouts(own)):
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
        with torch.no_grad():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    return node


def _follows_strides(node: fx.Node) -> bool:
    """Return whether the node's fake value can be recomputed. A size that depends on data would get a new symbol."""
    is_plain = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
    return is_plain and "unbacked_bindings" not in node.meta


def _operand_layouts(node: fx.Node) -> list[Any]:
    samples: list[Any] = []
    fx.map_arg((node.args, node.kwargs), lambda operand: samples.append(operand.meta.get("val")))
    return [layout_of(sample) for sample in tree_leaves(samples) if isinstance(sample, torch.Tensor)]
