"""Rules for attention, which splits by batch, head and query. The keys stay whole, so every query sees them all."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from autoparallel.cost.kernels import BACKWARD_PASSES
from autoparallel.ir.kinds import KERNELS
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.attention.attend import MaskedAttention, is_keyed
from autoparallel.ops.attention.context import SplitAttention
from autoparallel.ops.attention.formula import TRUE, bounds_of, is_packing
from autoparallel.ops.attention.varlen import BY_BLOCKS, Varlen
from autoparallel.ops.local import LocalOp
from autoparallel.ops.rule import Rule, make
from autoparallel.ops.step_cache import step_cache, step_value
from compat import kernels

# h counts the key heads, and g the query heads that share each of them.
_PATTERNS = {
    "q": "b (h g) s d",
    "k": "b h t d",
    "v": "b h t e",
    "mask": "b (h g) s t",
    "vectors": "b (h g) _ t",
    "out": "b (h g) s e",
    "grad": "b (h g) s e",
    "lse": "b (h g) s",
}


def flops_of(q: Value, v: Value, is_causal: bool) -> float:
    return 2.0 * math.prod(q.shape[:3]) * v.shape[2] * (q.shape[3] + v.shape[3]) * (0.5 if is_causal else 1.0)


def _attention(node: Node, results: list[str], adapt: Any, passes: float) -> Rule:
    heads, key_heads = node["q"].shape[1], node["k"].shape[1]
    is_causal = node["is_causal"] or any(
        bound.relation == "le" and not bound.offset for bound in bounds_of(node.args.get("formula", TRUE))
    )
    shapes = [vector.shape for vector in node.args.get("vectors", ())]
    listed = node.args.get("listed")
    flops = flops_of(node["q"], node["v"], is_causal and not listed) * (
        listed.keys / node["v"].shape[2] if listed else 1
    )
    has_positions = node["is_causal"] or not is_keyed(node.args.get("formula", TRUE), shapes)
    return make(
        node,
        _PATTERNS,
        results,
        sizes={"h": key_heads, "g": heads // key_heads},
        whole="tde" + "s" * (has_positions and node["mask"] is not None),
        avoid="de",
        indexed="s",
        sends="s" * has_positions,
        adapt=adapt,
        opaque=True,
        takes_blanks="formula" in node.args or bool(listed),
        flops=flops * passes,
    )


def _masked(node: Node) -> MaskedAttention:
    return MaskedAttention(node.args.get("formula", TRUE), node["is_causal"], node["dropout_p"], node["scale"])


def _split(forward: Node, here: LocalOp) -> SplitAttention:
    assert here.group is not None
    masked, held, blanks = _masked(forward), here.held_in_group("s"), here.blank_operands()
    q = blanks["q"].new_empty((*blanks["q"].shape[:2], sum(map(len, held)), blanks["q"].shape[3]))
    tiling = masked.tiling(q, blanks["k"], blanks["v"], here.rank.device, forward.args.get("backends") or "")
    return SplitAttention(masked, held, here.group, tiling)


def _sharing_surveys(attend: Callable[..., Any], node: Node, here: LocalOp) -> Callable[..., Any]:
    """Wrap `attend` so that the layers of a step that have the same mask share what the host has read of it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        surveys = step_cache(here.position, "vectors")
        return attend(*args, **kwargs) if surveys is None else attend(*args, **kwargs, surveys=surveys)

    return call if "formula" in node.args else attend


def _for_packed_rows(forward: Node, here: LocalOp) -> Varlen | None:
    """Return attention on variable lengths, if the node's rows are packed and flash attention can take them."""
    if (
        here.group
        or not is_packing(forward.args.get("formula", TRUE))
        or forward["q"].shape[2] != forward["k"].shape[2]
    ):
        return None
    varlen = Varlen.of(forward.args, here.blank_operands(), here.rank.device)
    return varlen if varlen.has_flash else None


def _on_lists(varlen: Varlen, pattern: int, q: Tensor, k: Tensor, v: Tensor, is_blank: bool = False) -> Any:
    return varlen.forward(q, k, v, None if is_blank else step_value((BY_BLOCKS, pattern)))


def _picked(args: Mapping[str, Any], names: str) -> dict[str, Any]:
    return {name: args.get(name, ()) for name in names.split()}


def attention(node: Node) -> Rule:
    """Return attention's rule. The kernel is chosen when the node is lowered, unless its sizes depend on data."""

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        if any(value.ragged for value in node.operands):
            return {"op": kernels.attention, **args}
        if here.group:
            return {"op": _sharing_surveys(_split(node, here).forward, node, here), **_picked(args, "q k v vectors")}
        blanks, device = here.blank_operands(), here.rank.device
        q, k, v, mask = blanks["q"], blanks["k"], blanks["v"], blanks.get("mask")
        if "listed" in args:
            attend = functools.partial(_on_lists, Varlen.of(args, blanks, device), args["listed"].pattern)
            return {"op": attend, **_picked(args, "q k v")}
        if "formula" in args:
            masked, shapes = _masked(node), [vector.shape for vector in node["vectors"]]
            chosen = masked.choose(q, k, v, shapes, device, args.get("backends") or "")
            attend = functools.partial(masked.forward, tiling=chosen)
            if varlen := _for_packed_rows(node, here):
                attend = functools.partial(masked.packed, varlen, chosen)
            return {"op": _sharing_surveys(attend, node, here), **_picked(args, "q k v vectors")}
        choosing = {name: args[name] for name in ("mask_grad", "backends") if name in args}
        kernel = kernels.choose_attention(
            q, k, v, mask, args["dropout_p"], args["is_causal"], device=device, **choosing
        )
        return {"op": kernels.attention, **args, "kernel": kernel}

    return _attention(node, [_PATTERNS["out"], _PATTERNS["lse"]], adapt, 1.0)


def attention_backward(node: Node) -> Rule:
    results = [*(_PATTERNS[name] for name in "qkv"), _PATTERNS["mask"] if node["mask_grad"] else "_"]

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        if "listed" in args:
            varlen = Varlen.of((node.leader or node).args, here.blank_operands(), here.rank.device)
            return {"op": varlen.backward, **_picked(args, "grad q k v out lse")}
        if packed := _for_packed_rows(node.leader or node, here):
            backward = functools.partial(_masked(node).packed_backward, packed)
            return {"op": backward, **_picked(args, "grad q k v vectors out lse")}
        if here.group or "formula" in args:
            attention = _split(node.leader or node, here) if here.group else _masked(node)
            return {"op": attention.backward, **_picked(args, "grad q k v vectors out lse")}
        return {"op": kernels.attention_backward, **args}

    return _attention(node, results, adapt, BACKWARD_PASSES)


def named_kernel(node: Node) -> Rule:
    """Return the rule of one device's attention kernel, for a model that calls it directly.

    Each rank's random state goes straight to its own backward.
    """
    q, v, backward = node["query"], node["value"], node.kind not in KERNELS
    names = {"query": "q", "key": "k", "value": "v", "attn_bias": "mask", "attn_mask": "mask", "out": "out"}
    names |= {"grad_out": "grad", "grad_out_": "grad"}

    def pattern(name: str, value: Value | None) -> str:
        if value is None:
            return ""
        if name in names and value.ndim == 4:
            return _PATTERNS[names[name]]
        return "b (h g)" + " _" * (value.ndim - 2) if name == "logsumexp" else " _" * value.ndim

    roles = ["query", "key", "value", "attn_bias"] if backward else ["out", "logsumexp"]
    states = [] if backward else range(len(roles), len(node.results))
    # A mask of fewer dimensions may still span the heads.
    short_mask = any(node.args.get(name) and node[name].ndim == 3 for name in ("attn_bias", "attn_mask"))
    return make(
        node,
        [pattern(name, value) for name, value in zip(node.operand_names, node.operands, strict=True)],
        [pattern(roles[at] if at < len(roles) else "", value) for at, value in enumerate(node.results)],
        sizes={"h": v.shape[1], "g": q.shape[1] // v.shape[1]},
        whole="stde" + "hg" * short_mask + "bhg" * bool(node.args.get("return_debug_mask")),
        avoid="de",
        copies=[(at, factor) for at in states for factor in "bhg"],
        local=lambda here, **args: kernels.call_named_kernel(node.op, args),
        opaque=True,
        flops=flops_of(q, v, node["is_causal"]) * (BACKWARD_PASSES if backward else 1.0),
    )
