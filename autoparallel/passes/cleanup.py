"""Local rewrites that leave fewer ops, or ops that split better."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from autoparallel.ir.kinds import NLL_LOSSES, NORMS_WITH_STATISTICS
from autoparallel.ir.nodes import Node, Value, users_of
from autoparallel.ir.rewrite import FACTORIES, MEAN, SUM, Rewrite

aten = torch.ops.aten
_ALIASES = frozenset({"aten::detach", "aten::alias", "aten::lift_fresh"})
_RESHAPES = frozenset({"aten::view", "aten::_unsafe_view", "aten::reshape", "aten::expand", "aten::slice"})
_NORMS_BACKWARD = ("aten::native_layer_norm_backward", "aten::native_batch_norm_backward")


def drop_identity(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    if not node.is_view or node.scalars or node.packed:
        return [node]
    operand, result = node.operands[0], node.result
    unchanged = node.kind in _RESHAPES and (operand.shape, operand.dtype) == (result.shape, result.dtype)
    if node.kind in _ALIASES or (unchanged and not result.ragged):
        replaced[result] = operand
    elif node.kind == operand.node.kind == "aten::t":
        replaced[result] = operand.node.operands[0]
    else:
        return [node]
    return []


def drop_empty_parts(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    """Drop the empty operands of a `cat`.

    A key-value cache starts by joining the keys to an empty tensor, which only copies them.
    """
    if node.kind != "aten::cat" or node.result.ragged:
        return [node]
    parts = [value for value in node.operands if value.numel]
    if 0 < len(parts) < len(node.operands) and all(value.dtype == node.result.dtype for value in parts):
        if len(parts) == 1:
            replaced[node.result] = parts[0]
            return []
        node.set_args(node.args | {"tensors": parts})
    return [node]


def _copied(value: Value) -> Value:
    """Return the value that `value` is a copy of, with no cast and no broadcast, or else `value` itself."""
    source = value.node["src"] if value.node.kind == "aten::copy" else value
    is_alike = value.is_static and source.is_static and (source.shape, source.dtype) == (value.shape, value.dtype)
    return source if is_alike else value


def drop_copies_for_slices(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    """Drop the copies that tracing adds to a write into a slice: of what is written, and of the gradient."""
    if node.kind == "aten::slice_scatter":
        node.set_args(node.args | {"src": _copied(node["src"])})
    elif node.kind == "aten::copy" and node.backward:
        source = _copied(node.result)
        if source is not node.result and source.stride == node.result.stride:
            replaced[node.result] = source
            return []
    return [node]


def join_filled_slices(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    """Replace writes into slices that together cover a tensor with one `cat`, since each write copies all of it."""
    if node.kind != "aten::slice_scatter":
        return [node]
    dim, parts, write = node["dim"] % node.result.ndim, dict[range, Value](), node
    while write.kind == node.kind and write.result.is_static and not write.scalars and write["dim"] == node["dim"]:
        if write["step"] != 1 or write["src"].dtype != node.result.dtype:
            break
        parts.setdefault(range(node.result.shape[dim])[write["start"] : write["end"]], write["src"])
        write = write["self"].node
        while write.kind == node.kind and write["src"].shape == write.result.shape:  # an older torch traces each `:`
            write = write["src"].node
    spans = sorted(parts, key=lambda span: span.start)
    if len(spans) > 1 and [0, *(x.stop for x in spans)] == [*(x.start for x in spans), node.result.shape[dim]]:
        node.kind, node.op = "aten::cat", aten.cat.default
        node.set_args({"tensors": [parts[span] for span in spans], "dim": dim})
    return [node]


def forget_template(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    """Replace `zeros_like(x)` and the like with a call that takes a shape, so that `x` need not be moved or kept."""
    factory = FACTORIES.get(node.kind)
    if factory and not node.result.ragged:
        fill = {"fill_value": node["fill_value"]} if factory == "full" else {}
        packet = getattr(aten, factory)
        node.kind, node.op = f"aten::{factory}", packet.memory_format if factory == "empty" else packet.default
        node.set_args({"size": list(node.result.shape), **fill, "dtype": node.result.dtype})
    return [node]


def divide_mean_loss(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    """Rewrite a mean NLL loss as a sum divided by a total weight, so that each of the two may be a pending sum."""
    if node.kind not in NLL_LOSSES or node["reduction"] != MEAN:
        return [node]
    node.args["reduction"] = SUM
    total, weight = node.values
    divide = node.sibling("mean", "aten::div", aten.div.Tensor, {"self": total, "other": weight})
    replaced[total] = divide.add_result((), total.dtype)
    return [node, divide]


def widen_statistics(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Keep a norm's mean and deviation in float32, as a GPU does, though the CPU's kernels traced them narrower."""
    narrow = [
        value
        for node in nodes
        if node.kind in _NORMS_BACKWARD
        for name, value in zip(node.operand_names, node.operands, strict=True)
        if name in ("mean", "rstd", "save_mean", "save_invstd") and value.dtype in (torch.float16, torch.bfloat16)
        if value.node.kind in NORMS_WITH_STATISTICS and not node["input"].ragged
    ]
    users = users_of(nodes) if narrow else {}
    for value in narrow:
        if all(user.kind in _NORMS_BACKWARD for user in users[value]):
            value.dtype = torch.float32
    return nodes


def cast_parameters(stored_dtypes: Mapping[str, torch.dtype]) -> Rewrite:
    """Return a rewrite that gives each parameter its stored dtype, and casts it to the dtype it was captured in."""

    def rewrite(node: Node, replaced: dict[Value, Value]) -> list[Node]:
        if node.kind != "parameter" or node.result.dtype == stored_dtypes[str(node.key)]:
            return [node]
        computed = node.result
        node.results = []
        stored = node.add_result(computed.shape, stored_dtypes[str(node.key)], computed.stride)
        cast = node.sibling("cast", "aten::_to_copy", aten._to_copy.default, {"self": stored, "dtype": computed.dtype})
        cast.leader = node  # each rank casts its own shard, before any gather
        replaced[computed] = cast.add_result(computed.shape, computed.dtype, computed.stride)
        return [node, cast]

    return rewrite
