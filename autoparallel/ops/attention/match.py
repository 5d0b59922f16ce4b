"""Restore what tracing hides from attention: `is_causal`, the structure of its mask, and grouped queries."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from autoparallel.ir.kinds import ATTENTION, KERNELS
from autoparallel.ir.nodes import Node, Value, users_of, without_dead
from autoparallel.ops.attention.causal import MaskProver
from autoparallel.ops.attention.formula import CAUSAL, TRUE, all_of, terms_of
from autoparallel.ops.attention.read_formula import FormulaReader

_RESHAPES = ("aten::view", "aten::_unsafe_view", "aten::reshape")


def restore_attention(
    constants: Mapping[str, torch.Tensor], evaluated: set[str], nodes: list[Node], replaced: dict[Value, Value]
) -> list[Node]:
    """Edit the attention nodes, and add to `evaluated` the constants whose values the edits depend on."""
    users, prover = users_of(nodes), MaskProver(nodes, constants)
    reader = FormulaReader(prover)
    for forward in nodes:
        if forward.kind != ATTENTION and forward.kind not in KERNELS:
            continue
        backward = [user for user in users[forward.values[1]] if user.kind == f"{forward.kind}_backward"]
        for node in backward:
            node.leader = forward
        if forward.kind == ATTENTION:
            changes = _mask_changes(forward, backward, prover, reader) | _head_changes(forward, backward, users)
            for node in (forward, *backward):
                node.set_args(node.args | changes)
            forward.args["mask_grad"] = any(node["mask_grad"] for node in backward)  # not every kernel computes one
    evaluated |= prover.evaluated
    return without_dead([each for node in nodes for each in (node, *reader.views.get(node, ()))])


def _mask_changes(node: Node, backward: list[Node], prover: MaskProver, reader: FormulaReader) -> dict[str, object]:
    mask, queries, keys = node["mask"], node["q"].shape[2], node["k"].shape[2]
    if mask is None or node["is_causal"] or any(operand.ragged for operand in node.operands):
        return {}
    if verdict := prover.classify(mask, queries, keys):
        return {"mask": None, "is_causal": verdict == "causal"}
    if min(queries, keys) < 2 or any(each["mask_grad"] for each in backward) or not (found := reader.read(mask)):
        return {}
    terms, vectors = terms_of(found[0]), found[1]
    is_causal = CAUSAL in terms and queries == keys
    formula = all_of(*(term for term in terms if not (is_causal and term == CAUSAL)))
    structure = {} if formula == TRUE else {"formula": formula, "vectors": vectors}
    return {"mask": None, "is_causal": is_causal, **structure}


def _head_changes(forward: Node, backward: list[Node], users: Mapping[Value, list[Node]]) -> dict[str, object]:
    keys, values = _unrepeated(forward["k"]), _unrepeated(forward["v"])
    if keys is None or values is None or keys.shape[1] != values.shape[1]:
        return {}
    gradients = [(node.values[slot], heads) for node in backward for slot, heads in ((1, keys), (2, values))]
    sums = [(gradient, heads, _sum_of_repeats(gradient, heads, users)) for gradient, heads in gradients]
    if any(total is None and users[gradient] for gradient, _, total in sums):
        return {}
    for gradient, heads, total in sums:
        gradient.shape, gradient.stride = heads.shape, None
        if total is not None:
            total.kind, total.op, total.is_view = "aten::view", torch.ops.aten.view.default, True
            total.set_args({"self": gradient, "size": list(total.result.shape)})
    return {"k": keys, "v": values}


def _unrepeated(value: Value) -> Value | None:
    """Return `x` if `value` is `x[:, :, None].expand(...).reshape(...)`, or None."""
    if value.node.kind not in _RESHAPES or value.ragged:
        return None
    expanded = value.node.operands[0]
    if expanded.node.kind == "aten::clone":
        expanded = expanded.node.operands[0]
    if expanded.node.kind != "aten::expand" or expanded.ndim != 5:
        return None
    batch, heads, repeats, length, width = expanded.shape
    lifted = expanded.node.operands[0]
    if lifted.node.kind != "aten::unsqueeze" or value.shape != (batch, heads * repeats, length, width):
        return None
    original = lifted.node.operands[0]
    fits = lifted.shape == (batch, heads, 1, length, width) and original.shape == (batch, heads, length, width)
    return original if fits else None


def _sum_of_repeats(gradient: Value, heads: Value, users: Mapping[Value, list[Node]]) -> Node | None:
    """Return the node that adds up the gradients of repeated heads, or None if anything else reads them."""
    value = gradient
    while len(users[value]) == 1:
        (node,) = users[value]
        if node.kind == "aten::sum":
            grouped = value.ndim == 5 and value.shape[:2] + value.shape[3:] == heads.shape
            return node if grouped and node.args.get("dim") == [2] else None
        if node.kind not in (*_RESHAPES, "aten::clone"):
            break
        value = node.result
    return None
