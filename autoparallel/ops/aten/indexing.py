"""Rules for ops that read or write at indices. Indices always refer to the whole tensor, never to a shard."""

from __future__ import annotations

from typing import Any

import torch

from autoparallel.ir.nodes import Node
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import OpSpec, register, rule, table
from autoparallel.ops.rule import Rule, letters, make

aten = torch.ops.aten


def _masked_lookup(here: LocalOp, weight: torch.Tensor, indices: torch.Tensor, **_: Any) -> torch.Tensor:
    rows, elsewhere = here.locate(indices, "v")
    return aten.embedding.default(weight, rows).masked_fill_(elsewhere.unsqueeze(-1), 0)


table("embedding", "v d, ... -> ... d", linear=[("weight",)], indexed="v", local=_masked_lookup)


def _masked_lookup_backward(
    here: LocalOp, grad_output: torch.Tensor, indices: torch.Tensor, padding_idx: int, **args: Any
) -> torch.Tensor:
    rows, elsewhere = here.locate(indices, "v")
    spare = here.size("v")
    rows = rows.masked_fill_(elsewhere | (indices == padding_idx), spare)
    return aten.embedding_dense_backward.default(grad_output, rows, spare + 1, spare, args["scale_grad_by_freq"])[
        :spare
    ]


@rule("embedding_dense_backward")
def embedding_backward(node: Node) -> Rule:
    tokens = letters(node["indices"].ndim)
    whole = tokens if node["scale_grad_by_freq"] else []
    operands = [[*tokens, "d"], tokens]
    return make(node, operands, ["v d"], whole=whole, linear=[(0,)], indexed="v", local=_masked_lookup_backward)


def _masked_gather(here: LocalOp, self: torch.Tensor, dim: int, index: torch.Tensor, **_: Any) -> torch.Tensor:
    positions, elsewhere = here.locate(index, "v")
    return self.gather(dim, positions).masked_fill_(elsewhere, 0)


def _masked_scatter_add(here: LocalOp, self: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> Any:
    positions, elsewhere = here.locate(index, "v")
    return self.scatter_add(dim, positions, src.masked_fill(elsewhere, 0))


@rule("gather scatter scatter_add scatter_reduce")
def gather_or_scatter(node: Node) -> Rule | None:
    tensors = [*node.operands, node.result]
    ndim = node.result.ndim
    if not ndim or any(value.ndim != ndim for value in tensors):
        return None
    dim = node["dim"] % ndim
    shared = [
        label if at != dim and len({value.shape[at] for value in tensors}) == 1 else "_"
        for at, label in enumerate(letters(ndim))
    ]
    full, picked = ([*shared[:dim], label, *shared[dim + 1 :]] for label in ("v", "picked"))
    inexact = node.result.dtype is not None and node.result.dtype.is_floating_point
    options: dict[str, Any] = {"indexed": "v", "whole": [] if inexact else ["v"]}
    if node.kind == "aten::gather":
        return make(node, [full, picked], [picked], linear=[("self",)], local=_masked_gather, **options)
    if node.kind == "aten::scatter_add" and inexact and node["src"].shape == node["index"].shape:
        options |= {"linear": [("self", "src")], "addends": ["self"], "local": _masked_scatter_add}
        return make(node, [full, picked, picked], [full], **options)
    linear = [("self", "src")] if "src" in node.args and "reduce" not in node.args else []
    return make(node, [shared] * len(node.operands), [shared], linear=linear)


@rule("index_select index_add index_copy")
def along_an_index(node: Node) -> Rule | None:
    ndim = node["self"].ndim
    if not ndim or node["index"].ndim != 1:
        return None
    target, picked = letters(ndim), letters(ndim)
    target[node["dim"]], picked[node["dim"]] = "_", "picked"
    operands = {"self": target, "index": ["picked"], "source": picked}
    if node.kind == "aten::index_select":
        return make(node, operands, [picked], linear=[("self",)])
    whole = ["picked"] if node.kind == "aten::index_copy" or node.result.dtype == torch.bool else []
    return make(node, operands, [target], whole=whole, linear=[("self", "source")], addends=["self"])


@rule("index_fill")
def index_fill(node: Node) -> Rule | None:
    target = letters(node.result.ndim)
    if not target:
        return None
    target[node["dim"]] = "_"

    def without_reading(here: LocalOp, self: torch.Tensor, dim: int, index: torch.Tensor, value: torch.Tensor) -> Any:
        picked = self.new_zeros(self.shape[dim], dtype=torch.bool).index_fill_(0, index, True)
        return torch.where(picked.view(-1, *[1] * (self.ndim - 1 - dim % self.ndim)), value.to(self.dtype), self)

    local = without_reading if "value" in node.operand_names else None  # CUDA's op copies `value` to the host
    return make(node, {"self": target, "index": ["_"] * node["index"].ndim, "value": []}, [target], local=local)


def _advanced_patterns(node: Node) -> tuple[list[str], list[str], list[list[str]]] | None:
    """Return the patterns of the indexed tensor, of what the indices pick from it, and of each index."""
    indices = [(dim, index) for dim, index in enumerate(node["indices"]) if index is not None]
    if not indices or any(index.dtype in (torch.bool, torch.uint8) for _, index in indices):
        return None
    dims = [dim for dim, _ in indices]
    target = ["_" if dim in dims else label for dim, label in enumerate(letters(node["self"].ndim))]
    picks = [f"p{at}" for at in range(max(index.ndim for _, index in indices))]
    rest = [label for label in target if label != "_"]
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    return target, [*rest[:at], *picks, *rest[at:]], [picks[len(picks) - index.ndim :] for _, index in indices]


@rule("index _unsafe_index")
def index(node: Node) -> Rule | None:
    patterns = _advanced_patterns(node)
    return patterns and make(node, [patterns[0], *patterns[2]], [patterns[1]], linear=[("self",)])


@rule("index_put _unsafe_index_put")
def index_put(node: Node) -> Rule | None:
    patterns = _advanced_patterns(node)
    if patterns is None:
        return _masked_put(node)
    target, picked, indices = patterns
    if node["values"].ndim > len(picked):
        return None
    adds = node["accumulate"] and node.result.dtype != torch.bool
    return make(
        node,
        [target, *indices, picked[len(picked) - node["values"].ndim :]],
        [target],
        whole=[] if adds else [label for label in picked if label not in target],
        linear=[("self", "values")],
        addends=["self"],
    )


def _masked_put(node: Node) -> Rule | None:
    """Return the rule of `x[mask] = scalar`, which is elementwise.

    It runs as `where`, since CUDA's own op synchronises with the host if the scalar is on the device.
    """
    if len(node["indices"]) != 1 or node["values"].ndim:
        return None
    labels, mask = letters(node["self"].ndim), node["indices"][0]

    def local(here: LocalOp, self: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool) -> torch.Tensor:
        picked = indices[0].bool()[(..., *[None] * (len(labels) - mask.ndim))]
        return torch.where(picked, (self + values if accumulate else values).to(self.dtype), self)

    return make(node, [labels, labels[: mask.ndim], []], [labels], local=local)


@rule("searchsorted bucketize")
def search(node: Node) -> Rule:
    """Return the rule of a search, which looks up each row of values in its own sorted row, or all in one row."""
    values = letters(node.result.ndim)
    ndim = node["boundaries" if node.kind == "aten::bucketize" else "sorted_sequence"].ndim
    row = [*values[: ndim - 1], "_"]
    return make(node, {"self": values, "sorted_sequence": row, "sorter": row, "boundaries": row}, [values])


# The sizes of the results after the first differ between devices, so they are opaque state.
register("_embedding_bag _embedding_bag_forward_only", OpSpec(is_state=lambda value: value.index > 0))
