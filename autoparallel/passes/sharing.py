"""Decide which values backward reads, and give each value that several nodes read one shared layout."""

from __future__ import annotations

from autoparallel.ir.nodes import SHARE, Node, Value, in_order, users_of, without_dead
from autoparallel.ops.registry import is_heavy, is_kernel_state


def redo_views_in_backward(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Give backward its own views of forward tensors, so that what is saved for it is always a whole allocation."""
    rewritten: list[Node] = []
    twins: dict[Value, Value] = {}

    def copy_view(value: Value) -> None:
        view = value.node
        if value in twins or view.backward or not view.is_view:
            return
        copy_view(view.operands[0])
        twin = view.copy()
        twin.name, twin.backward, twin.checkpointed = f"{view.name}.again", True, False
        twin.substitute(twins)
        twins.update(zip(view.values, twin.values, strict=True))
        rewritten.append(twin)

    for node in nodes:
        if node.backward:
            for operand in node.operands:
                copy_view(operand)
            node.substitute(twins)
        rewritten.append(node)
    return rewritten


def add_shares(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Add a `share` node, an identity whose layout all readers start from, after each value with several readers.

    Heavy forward ops get a share too, so that their result can be kept after its pending sum is reduced.
    """
    nodes = without_dead(nodes)
    users = users_of(nodes)
    shares: dict[Value, Value] = {}
    rewritten: list[Node] = []
    for node in nodes:
        node.substitute(shares)
        rewritten.append(node)
        for value in node.values:
            if not value.is_static or node.manual or is_kernel_state(value):
                continue
            if len(users[value]) > 1 or (users[value] and not node.differentiates and is_heavy(node)):
                share = node.sibling(f"share{value.index}", SHARE, None, {"self": value})
                shares[value] = share.add_result(value.shape, value.dtype, value.stride)
                rewritten.append(share)
    return rewritten


def sink_weights(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Move the parameters, with their casts and shares, down to their first use."""
    floating: set[Node] = set()
    for node in nodes:
        follows_source = node.kind == SHARE or node.is_parameter_cast
        if node.kind == "parameter" or (follows_source and node.operands[0].node in floating):
            floating.add(node)
    placed = dict.fromkeys(in_order(node for node in nodes if node not in floating))
    unused = [node for node in nodes if node not in placed]
    return sorted([*unused, *placed], key=lambda node: node.backward)
