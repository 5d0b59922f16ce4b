"""The float8 ops, with their rules. `_scale_dims` says which kinds of scale may be split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoparallel.ir.kinds import ABS_MAX, FLOAT8_PRODUCT, SCALED_PRODUCT, TO_FLOAT8
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.local import LocalOp
from autoparallel.ops.padding.by_rule import Call
from autoparallel.ops.padding.facts import Facts, unproved
from autoparallel.ops.registry import rule
from autoparallel.ops.rule import Rule, letters, make
from autoparallel.passes.float8 import cost, kernels
from compat.kernels import scaled_mm

FLOAT8_SCALE = "autoparallel::float8_scale"


def _product(
    self: Tensor,
    mat2: Tensor,
    scale: Tensor | None,
    left: torch.dtype,
    right: torch.dtype,
    dtype: torch.dtype,
    readers: Sequence[int],
) -> Tensor:
    """Multiply in float8. With a `scale`, `mat2` is a weight that is cast already.

    `readers` only prices it: for each matrix, it counts the products of this phase that may share its cast.
    """
    own_scale, self = kernels.cast(self, left, ((False, False),))
    if scale is None:
        scale, mat2 = kernels.cast(mat2, right, ((False, True),))
    return scaled_mm(self, mat2, own_scale, scale, dtype)


_library = torch.library.Library("autoparallel", "FRAGMENT")
for _schema, _kernel in {
    "abs_max(Tensor x, int? dim, bool keepdim, bool may_split) -> Tensor": lambda *args: kernels.abs_max(*args[:3]),
    "float8_scale(Tensor maxima) -> Tensor": kernels.weight_scale,
    "to_float8(Tensor x, Tensor scale) -> Tensor": kernels.cast_weight,
    "float8_mm(Tensor self, Tensor mat2, Tensor? scale, ScalarType left, ScalarType right, ScalarType dtype,"
    " int[] readers) -> Tensor": _product,
}.items():
    # They are implicit, so that a compiler sees the ops inside them.
    _library.impl(_library.define(_schema), _kernel, "CompositeImplicitAutograd")
own = torch.ops.autoparallel


def _split_abs_max(here: LocalOp, x: Tensor, dim: int | None, keepdim: bool, may_split: bool) -> Tensor:
    """Combine the ranks' maxima as integers, since collectives differ in how they treat NaN.

    The bits of floats with no sign are ordered as those floats are, and NaN comes last.
    """
    wide, bits = (torch.float64, torch.int64) if x.dtype == torch.float64 else (torch.float32, torch.int32)
    own = kernels.abs_max(x, dim, keepdim).to(wide).view(bits) & torch.iinfo(bits).max
    return here.all_reduce(own, "max").view(wide).to(x.dtype)


@rule(ABS_MAX, cost=cost.maximum_cost)
def _abs_max_rule(node: Node) -> Rule:
    labels = letters(node["x"].ndim)
    reduced = labels if node["dim"] is None else [labels[node["dim"]]]
    result = [() if label in reduced else label for label in labels if node["keepdim"] or label not in reduced]
    if not node["may_split"]:
        return make(node, [labels], [result], whole=reduced)
    return make(node, [labels], [result], synced=reduced, rounds=1, local=_split_abs_max)


@rule(FLOAT8_SCALE, cost=cost.maximum_cost, may_recompute=False)
def _scale_rule(node: Node) -> Rule:
    return make(node, ["_"], [""])


@rule(TO_FLOAT8, cost=cost.stream_cost)
def _cast_rule(node: Node) -> Rule:
    return make(node, ["d0 d1", ""], ["d0 d1"])


def _follow_padding(node: Node, rule: Rule, operands: Sequence[Facts], *_: Any) -> list[Facts]:
    if not all(each.is_finite for facts in operands for corner, each in facts.ranges.items() if any(corner)):
        raise unproved(node, "takes a scale over entries that padding may make NaN")
    return Call(node, rule, operands).results()


def _with_flops(found: Rule) -> Rule:
    return replace(found, flops=2.0 * found.sizes["i"] * found.sizes["j"] * found.sizes["k"])


@rule(FLOAT8_PRODUCT, heavy=True, cost=cost.product_cost, workspace=cost.copied_nbytes, follow_padding=_follow_padding)
def _product_rule(node: Node) -> Rule:
    return _with_flops(make(node, {"self": "i k", "mat2": "k j", "scale": ""}, ["i j"]))


def _scale_dims(scale: Value, by_row: tuple[int, int], pattern: str) -> list[str] | str | None:
    """Return the pattern of a scale for a whole matrix or for each row, or None if it is for smaller blocks."""
    return ["_"] * scale.ndim if scale.numel == 1 else pattern if scale.shape == by_row else None


@rule(SCALED_PRODUCT, heavy=True, cost=cost.product_cost, workspace=cost.copied_nbytes)
def _scaled_rule(node: Node) -> Rule | None:
    """Return the rule of `torch._scaled_mm`. A form that our kernel does not take runs whole, as torch's own op."""
    (rows, columns), dtype, bias = node.result.shape, node.result.dtype, node.args.get("bias")
    left, right = _scale_dims(node["scale_a"], (rows, 1), "i _"), _scale_dims(node["scale_b"], (1, columns), "_ j")
    if left is None or right is None or cost.is_float8(node.result) or node.args.get("scale_result") or not dtype:
        return None
    if not (cost.is_float8(node["self"]) and node["scale_a"].dtype == node["scale_b"].dtype == torch.float32):
        return None

    def local(here: LocalOp, **args: Any) -> Tensor:
        is_fast, added = args.get("use_fast_accum", False), args.get("bias")
        return scaled_mm(args["self"], args["mat2"], args["scale_a"], args["scale_b"], dtype, is_fast, added)

    patterns = {"self": "i k", "mat2": "k j", "scale_a": left, "scale_b": right, "bias": "j"}
    return _with_flops(make(node, patterns, ["i j"], whole=["k"] if bias else [], local=local, always_local=True))
