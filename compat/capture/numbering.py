"""Number a captured graph's nodes by its structure alone.

A model that loops over a `set` runs independent ops, and adds up their results, in an order that differs from one
process to the next. The numbers do not depend on that order, so they identify a node across processes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from compat.capture.slots import Slot
from compat.python.guards import checksum

if TYPE_CHECKING:
    from compat.capture.joint import JointGraph

aten = torch.ops.aten
# These are associative too, so a tree of one of them is a single op on all its terms.
_COMMUTATIVE = {aten.add.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default, aten.bitwise_or.Tensor}
_COMMUTATIVE |= {aten.bitwise_and.Tensor, aten.logical_and.default, aten.logical_or.default}
_REDUCTIONS = {aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim}
_SCALINGS = {aten.div.Scalar, aten.div.Tensor, aten.mul.Scalar, aten.mul.Tensor}


class _Description(NamedTuple):
    """A description of a node that does not depend on the order of tracing.

    Descriptions sort by depth first, so that sizes hardly affect their order.
    """

    negated_depth: int
    module: str
    op: str
    structure: str  # a digest of all the ops that lead to the node
    content: str  # the same digest, with the ops' arguments included


class Numbering:
    """The numbers of one graph's nodes and outputs.

    Nodes are numbered depth first, starting from the outputs. A copy that only changes strides is skipped, because
    the strides of a sum are those of its first term.

    Attributes:
        numbers: The number of each node, except for such copies.
        outputs: The output slots, in their structural order.
        digest: Equal for two graphs that differ only in the order of independent ops and of the terms of sums.
    """

    def __init__(self, joint: JointGraph) -> None:
        *nodes, output = joint.graph.nodes
        self._joint, self._slots = joint, dict(zip(nodes, joint.inputs, strict=False))
        self._results: dict[Slot, fx.Node] = dict(zip(joint.outputs, output.args[0], strict=True))
        self._descriptions: dict[fx.Node, _Description] = {}
        self._operands: dict[fx.Node, list[fx.Node]] = {}
        self._partial: dict[fx.Node, list[fx.Node]] = {}  # by the root of a sum, the partial sums below it
        self._calls: dict[fx.Node, str] = {}
        self.numbers: dict[fx.Node, int] = {}
        self.outputs = sorted(self._results, key=self._output_key)
        for slot in self.outputs:
            self._number_from(self._results[slot])
        for node in sorted(self._slots, key=self._describe):
            self.numbers.setdefault(node, len(self.numbers))

    def number_of(self, node: fx.Node) -> int:
        """Return the node's number. A copy has the number of its source."""
        return self.numbers[_without_copies(node)]

    @property
    def digest(self) -> str:
        described = (node for node in self.numbers if node in self._calls)
        calls = [(self._calls[node], [self.numbers[x] for x in self._operands[node]]) for node in described]
        outputs = [(self._label(slot), self.numbers[self._results[slot]]) for slot in self.outputs]
        return _digest(calls, outputs, len(self.numbers))

    def _output_key(self, slot: Slot) -> tuple[Any, ...]:
        description = self._describe(self._results[slot])
        return slot.role.endswith("gradient"), description.negated_depth, self._label(slot), description

    def _label(self, slot: Slot) -> str:
        """Return a slot's name without its position, which follows the order of a dict or of forward's writes."""
        joint, python = self._joint, self._joint.python
        if slot.role == "constant":
            name = str(slot.name)
            if name in python.constants:
                return f"constant {python.wanted[python.constants[name]].name}"
            if name in joint.number_inputs:
                return f"constant {joint.input_tree.paths[joint.number_inputs[name]]}"
            return f"constant {'' if joint.constants[name].is_meta else checksum(joint.constants[name])}"
        if slot.index is None or slot.role == "observed_gradient":
            return f"{slot.role} {slot.name}"
        paths = (joint.input_tree if slot.role.startswith("input") else joint.output_tree).paths
        return f"{slot.role} {paths[slot.index] if slot.index < len(paths) else 'that forward stores'}"

    def _describe(self, root: fx.Node) -> _Description:
        waiting = [root]
        while waiting:
            node = waiting[-1]
            if node in self._descriptions:
                waiting.pop()
            elif missing := [x for x in self._dependencies(node) if x not in self._descriptions]:
                waiting += missing
            else:
                self._descriptions[node] = self._description(node)
        return self._descriptions[root]

    def _dependencies(self, node: fx.Node) -> list[fx.Node]:
        """Return the nodes whose descriptions make up this node's. A tangent is described by its output."""
        if node not in self._operands:
            self._calls[node], self._operands[node] = self._call(node)
        slot = self._slots.get(node)
        is_tangent = slot and slot.role == "tangent"
        return [self._results[Slot("output", index=slot.index)]] if slot and is_tangent else self._operands[node]

    def _call(self, node: fx.Node) -> tuple[str, list[fx.Node]]:
        """Return the node's op and plain arguments as text, and the nodes that it reads."""
        if node in self._slots:
            return self._label(self._slots[node]), []
        arguments: Any = node.args, node.kwargs
        if _is_commutative(node):
            self._partial[node] = partial = _partial_results(node)
            inner = set(partial)
            terms = [arg for each in (*partial, node) for arg in each.args if arg not in inner]
            arguments = [x for x in terms if isinstance(x, fx.Node)], sorted(repr(x) for x in terms if not _is_node(x))
        elif node.target is aten.select.int and _is_uniform(*node.args[:2]):
            arguments = node.args[:2]
        operands: list[fx.Node] = []
        plain = fx.map_arg(arguments, lambda operand: operands.append(_without_copies(operand)))
        return f"{_op_name(node)}{plain}", operands

    def _description(self, node: fx.Node) -> _Description:
        is_unordered = node in self._partial or _is_reduced_stack(node)
        if is_unordered:
            self._operands[node].sort(key=self._descriptions.__getitem__)
        below = [self._descriptions[operand] for operand in self._dependencies(node)]
        op = _op_name(node) if node not in self._slots else self._calls[node]
        return _Description(
            min((each.negated_depth for each in below), default=1) - 1,
            "" if is_unordered else node.meta.get("module_path", ""),  # a sum's module depends on its last term
            op,
            _digest(op, [each.structure for each in below]),
            _digest(self._calls[node], [each.content for each in below]),
        )

    def _number_from(self, root: fx.Node) -> None:
        waiting: list[tuple[fx.Node, Iterator[fx.Node]]] = [(root, iter(self._operands[root]))]
        while waiting:
            node, operands = waiting[-1]
            if operand := next((each for each in operands if each not in self.numbers), None):
                waiting.append((operand, iter(self._operands[operand])))
            else:
                waiting.pop()
                for each in (*self._partial.get(node, ()), node):
                    self.numbers.setdefault(each, len(self.numbers))


def _digest(*values: Any) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=12).hexdigest()


def _is_node(value: Any) -> bool:
    return isinstance(value, fx.Node)


def _op_name(node: fx.Node) -> str:
    if node.op == "get_attr":  # the functions of higher-order ops are numbered as they were traced
        return node.op
    target = aten.view.default if node.target is aten._unsafe_view.default else node.target
    return str(getattr(target, "__name__", target))


def _without_copies(node: Any) -> fx.Node:
    while node.target is aten.clone.default and all(user.op != "output" for user in node.users):
        node = node.args[0]
    return node


def _is_commutative(node: Any) -> bool:
    return node.target in _COMMUTATIVE and node.kwargs.get("alpha", 1) == 1


def _partial_results(root: fx.Node) -> list[fx.Node]:
    """Return the nodes of the same op that only serve to compute `root`, each after its operands."""

    def kind(node: fx.Node) -> tuple[Any, ...]:
        return node.meta["backward"], node.meta["val"].dtype, str(node.meta["val"].shape)

    found = [root]
    for node in found:
        for operand in node.all_input_nodes:
            is_private = len(operand.users) == 1 and node.args[0] is not node.args[1]
            if (
                operand.target is root.target
                and is_private
                and _is_commutative(operand)
                and kind(operand) == kind(root)
            ):
                found.append(operand)
    return found[:0:-1]


def _is_reduced_stack(node: Any) -> bool:
    """Return whether the node stacks terms only for them to be summed, as in `torch.stack(losses).mean()`."""
    if node.target is not aten.stack.default:
        return False
    ndim = node.meta["val"].ndim
    stacked = (node.args[1] if len(node.args) > 1 else 0) % ndim

    def sums_it(user: Any) -> bool:
        dims = user.args[1] if len(user.args) > 1 else None
        return user.target in _REDUCTIONS and (not dims or stacked in [dim % ndim for dim in dims])

    return all(map(sums_it, node.users))


def _is_uniform(node: Any, dim: Any) -> bool:
    """Return whether all of a tensor's slices along `dim` are equal, as in the gradient of a summed stack."""
    while node.target in _SCALINGS and not _is_node(node.args[1]):
        node = node.args[0]
    stride = node.meta["val"].stride(dim)
    return node.target is aten.expand.default and type(stride) is int and stride == 0
