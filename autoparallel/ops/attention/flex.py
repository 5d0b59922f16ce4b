"""Rules for flex attention, which splits by batch and head. Its score and mask functions see global indices."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import fx

from autoparallel.cost.kernels import BACKWARD_PASSES
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.attention.rules import flops_of
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import rule
from autoparallel.ops.rule import Pattern, Rule, make
from compat.kernels import flex_attention_backward, flex_options

_HEADS = ("h", "g")
_Q, _K, _V, _OUT, _LSE = "b (h g) s d", "b h t d", "b h t e", "b (h g) s e", "b (h g) s"
# The ops take: these tensors, their score functions, the block mask, two options, and two tuples of captured tensors.
_FORWARD, _BACKWARD = (_Q, _K, _V), (_Q, _K, _V, _OUT, _LSE, _OUT, _LSE)


def _shifted(function: fx.GraphModule, first: int, offsets: tuple[int, int]) -> fx.GraphModule:
    """Return `function` with `offsets` added to its batch and head, which are its arguments from `first` on."""
    graph = copy.deepcopy(function.graph)
    arguments = graph.find_nodes(op="placeholder")
    for index, offset in zip(arguments[first:], offsets, strict=False):
        readers = [user for user in index.users if user.op != "output"]
        with graph.inserting_after(arguments[-1]):
            moved = graph.call_function(torch.ops.aten.add.Tensor, (index, offset))
        for reader in readers:
            reader.replace_input_with(index, moved)
    return fx.GraphModule(function, graph)


def _flex(node: Node, tensors: tuple[str, ...], functions: int, results: list[Pattern], kernel: Any) -> Rule:
    q, k, v = node.operands[:3]
    batch, heads, key_heads, block_mask_at = q.shape[0], q.shape[1], k.shape[1], len(tensors) + functions
    patterns: list[Pattern] = []
    # A shard of the queries that share a key head is a contiguous run of heads only if there is one key head.
    whole = set("stde") | ({"g"} if key_heads > 1 else set())
    for value, name in zip(node.operands, node.operand_names, strict=True):
        position = int(name)
        if position < len(tensors):
            patterns.append(tensors[position])
        elif position == block_mask_at and _is_per_head(value, batch, heads):
            patterns.append(["b", _HEADS, *"_" * (value.ndim - 2)])
        else:
            patterns.append(["_"] * value.ndim)
            whole |= set("bhg") if position == block_mask_at else set()
    shifted = functools.cache(_shifted)

    def local(here: LocalOp, **named: Any) -> list[Any]:
        args = list(named.values())
        offsets = (here.offset("b"), here.offset("h") * (heads // key_heads) + here.offset("g"))
        if any(offsets):
            for at in range(len(tensors), block_mask_at):
                args[at] = shifted(args[at], 1, offsets)
            *blocks, mask_function = args[block_mask_at]
            args[block_mask_at] = (*blocks, shifted(mask_function, 0, offsets))
        args[block_mask_at + 2] = flex_options(args[block_mask_at + 2], here.rank.device)
        returned = kernel(*args)
        return [item for result in returned for item in (result if isinstance(result, tuple | list) else [result])]

    return make(
        node,
        patterns,
        results,
        sizes={"h": key_heads, "g": heads // key_heads},
        whole=whole,
        avoid="de",
        indexed="bhg",
        local=local,
        always_local=True,
        flops=flops_of(q, v, is_causal=False) * (BACKWARD_PASSES if tensors is _BACKWARD else 1.0),
    )


def _is_per_head(table: Value, batch: int, heads: int) -> bool:
    return table.ndim > 2 and table.shape[0] in (1, batch) and table.shape[1] in (1, heads)


@rule("higher_order::flex_attention", heavy=True, positions="s")
def flex_attention(node: Node) -> Rule:
    statistics = [_LSE if value and value.ndim == 3 else "_" for value in node.results[1:]]
    return _flex(node, _FORWARD, 1, [_OUT, *statistics], node.op)


@rule("higher_order::flex_attention_backward", heavy=True)
def flex_backward(node: Node) -> Rule:
    captured = [["_"] * value.ndim if value else [] for value in node.results[3:]]
    return _flex(node, _BACKWARD, 2, [_Q, _K, _V, *captured], flex_attention_backward)
