"""Prove facts about the tokens' choices of experts, from the ops that make and count those choices."""

from __future__ import annotations

import torch

from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value

RESHAPES = aten_names("view _unsafe_view reshape squeeze unsqueeze clone")
_PICKS = aten_names("topk sort max min")
_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)


def is_exact_cast(node: Node) -> bool:
    """Return whether the node casts to a dtype that holds counts and indices of experts exactly."""
    return node.kind == "aten::_to_copy" and node.result.dtype in _EXACT


def _is_reshape(value: Value) -> bool:
    return value.node.kind in RESHAPES and value.dtype == value.node.operands[0].dtype


def origin(value: Value) -> Value:
    """Look through reshapes and exact casts, and return the value that has the same integers in the same order."""
    while is_exact_cast(value.node) or _is_reshape(value):
        value = value.node.operands[0]
    return value


def are_below(value: Value, experts: int) -> bool:
    """Return whether each element is provably the index of one of the experts.

    That fails for code that marks a dropped token with another number.
    """
    value = origin(value)
    node = value.node
    if (node.kind in _PICKS and value.index == 1) or node.kind in aten_names("argmax argmin"):
        return node.args.get("dim") is not None and node["self"].shape[node["dim"]] <= experts
    if node.kind in aten_names("slice select expand t transpose permute gather index index_select"):
        return are_below(node["self"], experts)
    return node.kind == "aten::remainder" and type(node["other"]) is int and 0 < node["other"] <= experts


def is_filled(value: Value, fill: int) -> bool:
    while value.node.kind in ("aten::expand", "aten::_to_copy") or _is_reshape(value):
        value = value.node.operands[0]
    node = value.node
    fills = {"aten::zeros": 0, "aten::ones": 1, "aten::full": node.args.get("fill_value")}
    return (fills | {"aten::scalar_tensor": node.args.get("s")}).get(node.kind) == fill


def counts_them(value: Value, choices: Value, experts: int) -> bool:
    """Return whether `value` counts how often each expert occurs among `choices`."""
    node = origin(value).node
    if node.kind == "aten::histc":
        counted, fits = (
            node["self"],
            node["bins"] == experts and node["min"] == 0 and node["max"] in (experts - 1, experts),
        )
    elif node.kind == "aten::bincount":
        counted, fits = node["self"], node["weights"] is None and node["minlength"] == experts
    elif node.kind in ("aten::scatter_add", "aten::index_add"):
        ones = node.args.get("src") or node["source"]
        counted, fits = (
            node["index"],
            is_filled(node["self"], 0) and is_filled(ones, 1) and node.args.get("alpha", 1) == 1,
        )
        fits = fits and node.result.shape == (experts,) and node.result.dtype in _EXACT
    else:
        return False
    counted = origin(counted)
    if counted.node.kind == "aten::sort" and not counted.index:
        counted = origin(counted.node["self"])
    return fits and counted is origin(choices)


def ends_their_groups(value: Value, choices: Value, experts: int) -> bool:
    node = origin(value).node
    is_exact_sum = node.kind == "aten::cumsum" and node.result.dtype in _EXACT
    return is_exact_sum and node.result.ndim == 1 and counts_them(node["self"], choices, experts)


def numbers_tokens(value: Value) -> int | None:
    """Return `k` if the value is 0, 1, 2, ... with each number repeated `k` times, or None."""
    source = origin(value)
    node = source.node
    if node.kind == "aten::arange":
        return 1 if source.dtype in _EXACT and (node.args.get("start", 0), node.args.get("step", 1)) == (0, 1) else None
    if node.kind == "aten::expand" and source.ndim == 2 and node["self"].shape == (source.shape[0], 1):
        return (numbers_tokens(node["self"]) or 0) * source.shape[1] or None
    return (numbers_tokens(node["self"]) or 0) * divisor(node) or None if divisor(node) else None


def divisor(node: Node) -> int:
    """Return the divisor if the node is a rounding division by a positive integer, or else 0."""
    rounds = node.kind == "aten::floor_divide" or (node.kind == "aten::div" and node.args.get("rounding_mode"))
    return max(node["other"], 0) if rounds and type(node["other"]) is int else 0


def chosen_groups(choices: Value, experts: int) -> tuple[int, int] | None:
    """Return the number of groups of experts and how many of them a token picks, if it picks its experts in those.

    The sign of that is a `topk` of scores that are masked, group by group, by an earlier `topk`. Only prices depend
    on it, so it need not be a proof.
    """
    pick = origin(choices).node
    masking = origin(pick["self"]).node if pick.kind == "aten::topk" else pick
    if masking.kind not in aten_names("masked_fill where"):
        return None
    mask = masking["mask" if masking.kind == "aten::masked_fill" else "condition"].node
    while mask.kind in RESHAPES | aten_names("_to_copy expand bitwise_not logical_not"):
        mask = mask.operands[0].node
    if mask.kind != "aten::scatter" or origin(mask["index"]).node.kind != "aten::topk":
        return None
    groups, picked = mask.result.shape[-1], mask["index"].shape[-1]
    return (groups, picked) if picked < groups and not experts % groups else None
