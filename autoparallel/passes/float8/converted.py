"""The pass for a model that casts to float8 itself, as torchao's layers do. It changes none of the model's numbers."""

from __future__ import annotations

import torch

from autoparallel.ir.evaluate import is_elementwise
from autoparallel.ir.kinds import ABS_MAX, SCALED_PRODUCT, aten_names
from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.rewrite import apply_rewrite
from autoparallel.passes.float8.cost import is_float8
from autoparallel.passes.float8.ops import own

_COPIES = aten_names("_to_copy clone constant_pad_nd")


def find_scales(per_rank: bool, nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Make each `max(abs(x))` one op that may be split, and mark the ops that cast a weight as that weight's own."""
    if not any(is_float8(value) for node in nodes for value in node.values):
        return nodes
    rewritten, weights = list[Node](), dict[Node, Node]()
    for node in nodes:
        node.substitute(replaced)
        made = _maxima(node, weights, per_rank)
        if made:
            replaced[node.result] = made[-1].result
        for each in made or [node]:
            rewritten.append(each)
            if parameter := _only_parameter(each, weights):
                weights[each] = parameter
    _mark_casts(rewritten, weights)
    is_float32 = {node.result.dtype for node in rewritten if node.kind == ABS_MAX} == {torch.float32}
    return apply_rewrite(rewritten, _round_last, replaced) if is_float32 and not per_rank else rewritten


def _round_last(node: Node, replaced: dict[Value, Value]) -> list[Node]:
    """Round a product to half precision only once the ranks have added their terms, as one process does.

    With scales for rows, torchao asks for bfloat16 results even in a model that computes in float32.
    """
    if node.kind != SCALED_PRODUCT or node.result.itemsize != 2 or node.args.get("bias") or node.manual:
        return [node]
    narrow, node.results = node.result, []
    node.args["out_dtype"] = torch.float32
    args = {"self": node.add_result(narrow.shape, torch.float32, narrow.stride), "dtype": narrow.dtype}
    rounding = node.sibling("round", "aten::_to_copy", torch.ops.aten._to_copy.default, args)
    replaced[narrow] = rounding.add_result(narrow.shape, narrow.dtype, narrow.stride)
    return [node, rounding]


def _only_parameter(node: Node, weights: dict[Node, Node]) -> Node | None:
    """Return the parameter that a light op depends on, if it depends on nothing else."""
    if node.kind == "parameter":
        return node
    sources = {weights.get(value.node) for value in node.inputs}
    if len(sources) > 1 or node.is_boundary or node.manual or len(node.results) != 1:
        return None
    is_light = node.is_view or node.kind == ABS_MAX or node.kind in _COPIES or is_elementwise(node)
    return sources.pop() if sources and is_light else None


def _maxima(node: Node, weights: dict[Node, Node], per_rank: bool) -> list[Node]:
    """Return the nodes that take the place of a maximum of absolute values, or none for any other node.

    A whole weight's maximum is first taken row by row, so that the ranks can gather those ahead of time. Under
    `parallelize` the ranks' graphs may differ, so no op may hide a collective.
    """
    if node.kind not in ("aten::max", "aten::amax") or len(node.operands) != 1 or len(node.results) != 1:
        return []
    absolute, dims = node.operands[0].node, node.args.get("dim") or []
    if absolute.kind != "aten::abs" or len(dims) > 1 or node.scalars or node.manual:
        return []
    (x,), like, made = absolute.operands, node.result, list[Node]()
    if not (x.is_static and x.dtype and x.dtype.is_floating_point and x.ndim):
        return []

    def add(x: Value, dim: int | None, keepdim: bool, may_split: bool) -> Node:
        args = {"x": x, "dim": dim, "keepdim": keepdim, "may_split": may_split}
        made.append(node.sibling(f"abs_max{len(made)}", ABS_MAX, own.abs_max.default, args))
        return made[-1]

    is_weight = x.node in weights
    if is_weight and not like.ndim and x.ndim == 2:
        inner = int(not x.stride or x.stride[1] == 1)
        x = add(x, inner, False, not per_rank).add_result((x.shape[1 - inner],), x.dtype, (1,))
    last = add(x, dims[0] % x.ndim if dims else None, node.args.get("keepdim", False), not (per_rank or made))
    last.add_result(like.shape, like.dtype, like.stride)
    return made


def _mark_casts(nodes: list[Node], weights: dict[Node, Node]) -> None:
    """Mark the ops that lead from a parameter to its float8 values, and those that follow from their scale."""
    marked: set[Node] = set()
    for node in (node for node in nodes if node in weights):
        if node.kind == ABS_MAX or is_float8(node.result) or any(value.node in marked for value in node.operands):
            marked.add(node)
    for node in (node for node in reversed(nodes) if node in marked):
        marked.update(value.node for value in node.operands)
        node.prepares_weight = bool(node.operands) and not node.is_view and not node.is_parameter_cast
