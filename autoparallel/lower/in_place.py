"""Let an elementwise op write over a temporary that nothing reads afterwards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from autoparallel.graph.kinds import MATRIX_PRODUCTS, aten_names
from autoparallel.graph.nodes import Node
from autoparallel.lower.pieces import Piece
from autoparallel.schedule.phases import COMPUTE, Buffer, Step
from autoparallel.schedule.placed import Placed
from compat import ops

_COMMUTING = aten_names("add mul")
_OVERWRITING = _COMMUTING | aten_names(
    "sub div neg exp sqrt rsqrt silu gelu relu tanh sigmoid "
    "silu_backward gelu_backward tanh_backward sigmoid_backward threshold_backward"
)
# Their results are dense, and share no memory with what they read.
_FRESH = _OVERWRITING | MATRIX_PRODUCTS | aten_names("cat slice_backward pow embedding_dense_backward")
_RELABELLING = aten_names("view _unsafe_view t transpose permute squeeze unsqueeze")


def overwritten(piece: Piece, placed: Placed) -> dict[Step, int]:
    """The operand that each such step may write over. Only memory whose every use is in plain sight counts."""
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    fresh, whole = set[Buffer](), set[Buffer]()
    for step in piece.steps:
        for buffer in step.inputs:
            readers[buffer.root].append(step)
        if _is_plain(step, placed) and step.node.kind in _FRESH:
            fresh.update(step.outputs)
        elif step.kind == COMPUTE and step.node.kind in _RELABELLING and not {*step.inputs}.isdisjoint(fresh | whole):
            whole.update(step.outputs)
    fresh -= {buffer.root for buffer in piece.outputs}

    def is_spent(buffer: Buffer, step: Step) -> bool:
        others = readers[buffer.root]
        if not (buffer.root in fresh and (buffer in fresh or buffer in whole) and others[-1] is step):
            return False
        is_alike = (buffer.value.shape, buffer.dtype) == (step.node.result.shape, step.node.result.dtype)
        is_seen = (_is_plain(each, placed) and (each.node.is_view or each.node.kind in _FRESH) for each in others)
        return is_alike and others.count(step) == 1 and all(is_seen)

    found = {}
    for step in piece.steps:
        if step.node.kind in _OVERWRITING and _is_plain(step, placed):
            commutes = step.node.kind in _COMMUTING and step.node.args.get("alpha", 1) == 1
            spent = [at for at, buffer in enumerate(step.inputs[: 1 + commutes]) if is_spent(buffer, step)]
            if spent:
                found[step] = spent[0]
    return found


def _is_plain(step: Step, placed: Placed) -> bool:
    if step.kind != COMPUTE or step.node.manual or not all(value.is_static for value in step.node.values):
        return False
    rule = placed.menus[step.node].rule
    return step.node.is_view or not (rule.foreign or rule.opaque)


def in_place_call(node: Node, args: Mapping[str, Any], operand: int) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The operator that writes over that operand, and its arguments."""
    if operand:
        args = {**args, "self": args["other"], "other": args["self"]}
    positional, keywords = ops.call_arguments(node.op, args)
    if node.kind.endswith("_backward"):
        return node.op.overloadpacket.grad_input, positional, keywords | {"grad_input": positional[0]}
    return ops.in_place_variant(node.op), positional, keywords
