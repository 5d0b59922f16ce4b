"""Turn a captured FX graph into nodes with plain sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from autoparallel.ir.nodes import Node, Value
from compat import JointGraph, Slot, ops
from compat.capture.sizes import SYMBOLIC

_MAX_DECOMPOSITION_DEPTH = 3


class Subgraph:
    """A function passed to a higher-order op. It prints as its code, so that equal ones have equal signatures."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def __repr__(self) -> str:
        return str(self.module.code)

    def on(self, device: torch.device) -> torch.nn.Module:
        """Return the function for `device`. It was traced on the CPU, so it is moved for any other device.

        Its factory ops, its constants and its nested functions all name the CPU.
        """
        return self.module if device.type == "cpu" else _moved(self.module, device)


def embeds_function(node: Node) -> bool:
    """Return whether the node is a higher-order op that takes a function.

    Two functions with the same code may hold different tensors, so such a node never counts as equal to another.
    """
    return not ops.is_operator(node.op) and any(isinstance(arg, Subgraph) for arg in _flat(node.args.values()))


def _flat(args: Iterable[Any]) -> Iterator[Any]:
    for arg in args:
        yield from _flat(arg) if isinstance(arg, list | tuple) else (arg,)


def _moved(function: Any, device: torch.device) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(function.graph, {}))
    attributes = {}
    for node in graph.nodes:
        if "_for_cpu" in str(node.target):
            raise ValueError(
                f"Attention inside torch.cond was traced as the CPU's kernel, which cannot run on {device.type}. "
                "Call it outside the branches, or write it there as matrix products and a softmax."
            )
        node.meta = {}
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: device if isinstance(arg, torch.device) else arg
        )
        if ops.takes_argument(node.target, "device") and not node.all_input_nodes:
            node.update_kwarg("device", device)
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(function)
            attributes[node.target] = held.to(device) if isinstance(held, torch.Tensor) else _moved(held, device)
    return fx.GraphModule(attributes, graph)


class Converter:
    """Converts a captured joint FX graph to a list of nodes.

    `evaluate` returns the value of a symbolic size, or None where that depends on data.
    """

    def __init__(self, joint: JointGraph, evaluate: Callable[[Any], Any], has_rule: Callable[[Node], bool]) -> None:
        self.joint, self.evaluate, self.has_rule = joint, evaluate, has_rule
        self.nodes: list[Node] = []
        self.converted: dict[fx.Node, Any] = {}
        self.layouts: dict[int, tuple[Any, ...]] = {}  # keyed by the id of a sample tensor, which nodes share
        self.guesses: dict[str, int] = {}

    def run(self) -> list[Node]:
        slots, numbering = iter(self.joint.inputs), self.joint.numbering
        for fx_node in self.joint.graph.nodes:
            first_new = len(self.nodes)
            if fx_node.op == "placeholder":
                node = self._boundary(next(slots), {})
                self.converted[fx_node] = self._add_results(node, fx_node.meta["val"])
                self.nodes.append(node)
            elif fx_node.op == "get_attr":
                self.converted[fx_node] = Subgraph(self.joint.root.get_submodule(fx_node.target))
            elif fx_node.op == "output":
                numbers = {slot: at for at, slot in enumerate(numbering.outputs, len(numbering.numbers))}
                for slot, result in zip(self.joint.outputs, fx_node.args[0], strict=True):
                    self.nodes.append(sink := self._boundary(slot, {"self": self.converted[result]}))
                    sink.number = numbers[slot]
                break
            else:
                self.converted[fx_node] = self._call(fx_node, fx_node.name, fx_node.meta, 0)
            for node in self.nodes[first_new:]:
                node.number = numbering.number_of(fx_node)
        return sorted(self.nodes, key=lambda node: node.backward)

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            return self.converted[arg]
        if isinstance(arg, list | tuple):
            return (tuple if isinstance(arg, tuple) else list)(self._argument(item) for item in arg)
        return self.evaluate(arg) if isinstance(arg, SYMBOLIC) else arg

    def _call(self, fx_node: fx.Node, name: str, origin: dict[str, Any], depth: int) -> Any:
        target, sample = fx_node.target, fx_node.meta.get("val")
        args = self._argument(fx_node.args)
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if target is torch.ops.aten._conj.default and isinstance(args[0], complex):  # autograd conjugates scalars
            return args[0].conjugate()
        if isinstance(sample, (*SYMBOLIC, int, float)):
            known = self.evaluate(sample) if isinstance(sample, SYMBOLIC) else sample
            if known is not None:
                return known
        kwargs = {key: self._argument(arg) for key, arg in fx_node.kwargs.items()}
        node = Node(
            name,
            ops.operator_name(target),
            target,
            ops.name_arguments(target, args, kwargs),
            module=origin["module_path"],
            source=origin["source"],
            backward=origin["backward"],
            checkpointed=origin["checkpointed"],
            packed=isinstance(sample, list | tuple),
            is_view=ops.is_view(target),
        )
        results = self._add_results(node, sample)
        if depth < _MAX_DECOMPOSITION_DEPTH and not self.has_rule(node):
            decomposition = ops.decompose(target, fx_node.args, fx_node.kwargs)
            if decomposition:
                return self._inline(*decomposition, name, origin, depth + 1)
        self.nodes.append(node)
        return results

    def _inline(self, graph: fx.Graph, operands: list[fx.Node], name: str, origin: dict[str, Any], depth: int) -> Any:
        supply = iter(operands)
        *body, output = graph.nodes
        for inner in body:
            if inner.op == "placeholder":
                self.converted[inner] = self.converted[next(supply)]
            else:
                self.converted[inner] = self._call(inner, f"{name}.{inner.name}", origin, depth)
        results = self._argument(output.args[0])
        return list(results) if isinstance(results, tuple) else results

    def _add_results(self, node: Node, sample: Any) -> Any:
        """Add the node's results from `sample`, and return them in the same nested structure as `sample`."""
        if isinstance(sample, list | tuple):
            return [self._add_results(node, item) for item in sample]
        known = self.evaluate(sample) if isinstance(sample, SYMBOLIC) else sample
        if sample is None or isinstance(known, int | float):
            node.results.append(None)
            return known
        if not isinstance(sample, torch.Tensor):
            return node.add_result((), None)
        if id(sample) not in self.layouts:
            found = self._sizes(sample.shape), self._sizes((sample.storage_offset(), *sample.stride()))
            self.layouts[id(sample)] = sample, sample.dtype, *found
        _, dtype, shape, place = self.layouts[id(sample)]
        if None not in shape:
            value = node.add_result(shape, dtype)
            if None not in place:
                value.offset, value.stride = place[0], place[1:]
            return value
        guess = min((operand.numel for operand in node.operands), default=1)
        sizes = zip(shape, sample.shape, strict=True)
        value = node.add_result(
            [self.guesses.setdefault(str(symbol), guess) if size is None else size for size, symbol in sizes],
            sample.dtype,
        )
        value.ragged = True
        return value

    def _sizes(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(size if type(size) is int else self.evaluate(size) for size in sizes)

    def module_outputs(self) -> dict[str, list[Value]]:
        return {
            path: [value for node in returned if isinstance(value := self.converted.get(node), Value)]
            for path, returned in self.joint.module_outputs.items()
        }

    def _boundary(self, slot: Slot, args: dict[str, Any]) -> Node:
        key = slot.index if slot.name is None else slot.name
        module = slot.name.rpartition(".")[0] if slot.name and slot.role != "constant" else ""
        backward = slot.role == "tangent" or slot.role.endswith("gradient")
        stored = slot.role in ("output", "tangent") and (slot.index or 0) >= len(self.joint.output_leaves)
        return Node(
            f"{slot.role}:{key}", slot.role, args=args, key=key, module=module, backward=backward, stored=stored
        )
