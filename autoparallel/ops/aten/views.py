"""Rules for ops that rearrange elements without arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import along, rule, table, unsplit
from autoparallel.ops.rule import LINEAR, Pattern, Rule, letters, make, resize

aten = torch.ops.aten


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy with storage offset 0, for the ops that read raw memory."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _ends(shape: Shape) -> list[int]:
    return [1, *itertools.accumulate(shape, lambda left, right: left * right)]


def _reshape_patterns(before: Shape, after: Shape) -> tuple[list[Pattern], dict[str, int], set[str]]:
    """Return the patterns of both sides of a reshape, the sizes of their factors, and those that must stay whole.

    Where the dimensions of the two shapes cut the elements differently, only the gcd is a shared factor.
    """
    ends = (_ends(before), _ends(after))
    shared = sorted(set(ends[0]) & set(ends[1]))
    cuts = (set(ends[0]), set(ends[1]))
    for start, stop in itertools.pairwise(shared):
        inside = sorted(end for end in cuts[0] | cuts[1] if start < end < stop)
        if all(right % left == 0 for left, right in itertools.pairwise(inside)):
            common = set(inside)
        else:
            common = {math.gcd(*inside), math.lcm(*inside)}
        cuts[0].update(common)
        cuts[1].update(common)
    spans = [set(itertools.pairwise(sorted(side))) for side in cuts]
    patterns: list[Pattern] = [
        [
            tuple(f"f{low}_{high}" for low, high in sorted(side) if start <= low < stop)
            for start, stop in itertools.pairwise(side_ends)
        ]
        for side, side_ends in zip(spans, ends, strict=True)
    ]
    sizes = {f"f{low}_{high}": high // low for low, high in spans[0] | spans[1]}
    return patterns, sizes, {f"f{low}_{high}" for low, high in spans[0] ^ spans[1]}


@rule("view _unsafe_view reshape _reshape_alias view_copy squeeze unsqueeze squeeze_copy unsqueeze_copy")
def reshape(node: Node) -> Rule:
    (operand,), result = node.operands, node.result
    if operand.dtype != result.dtype:
        return along(node, [-1], local=lambda here, self, dtype: _fresh(self).view(dtype))
    if not operand.numel:
        return unsplit(node)
    patterns, sizes, whole = _reshape_patterns(operand.shape, result.shape)

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        # A shard's strides need not be the traced ones, and a shard may have size 1 where the whole does not.
        return {"op": aten.reshape.default, "self": args["self"], "shape": list(here.result_shapes[0])}

    return make(node, patterns[:1], patterns[1:], sizes=sizes, whole=whole, linear=LINEAR, adapt=adapt)


@rule("t transpose permute permute_copy")
def permute(node: Node) -> Rule:
    labels = letters(node.result.ndim)
    order = list(range(len(labels)))
    if "dims" in node.args:
        order = node["dims"]
    elif labels:
        first, second = node.args.get("dim0", 0), node.args.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return make(node, [labels], [[labels[dim] for dim in order]], linear=LINEAR)


table("expand expand_copy", "... -> ...", linear=LINEAR, adapt=resize("size"))
table("view_as_real", "... -> ... _", linear=LINEAR, local=lambda here, self: torch.view_as_real(self.resolve_conj()))
table("view_as_complex", "... _ -> ...", linear=LINEAR, local=lambda here, self: torch.view_as_complex(_fresh(self)))


def _parts(node: Node, dim: int, offsets: Sequence[int], **options: Any) -> Rule:
    """Return the rule of an op that cuts or joins tensors along `dim` at `offsets`.

    The factor `unit` divides every piece, so the pieces of a fused weight are all split alike along it.
    """
    tensors = [*node.operands, *node.values]
    ndim = max(value.ndim for value in tensors)
    dim %= ndim
    unit = max(1, math.gcd(*offsets, *(value.shape[dim] for value in tensors if value.ndim == ndim)))
    patterns: list[Pattern] = []
    sizes = {"unit": unit}
    for position, value in enumerate(tensors):
        pattern: list[Any] = letters(ndim)
        if value.ndim == ndim:
            count = value.shape[dim] // unit
            sizes[f"_n{position}"] = count
            pattern[dim] = ("unit",) if count == 1 else (f"_n{position}", "unit") if count else "_"
        patterns.append(pattern if value.ndim == ndim else ["_"] * value.ndim)
    count = len(node.operands)
    whole = ["unit"] if any(value.ndim < ndim or not value.shape[dim] for value in tensors) else []
    return make(node, patterns[:count], patterns[count:], sizes=sizes, whole=whole, linear=[range(count)], **options)


@rule("slice slice_copy slice_backward slice_scatter")
def sliced(node: Node) -> Rule:
    dim = node["dim"]
    length = max(value.shape[dim] for value in (*node.operands, node.result))
    start, end, step = slice(node["start"], node["end"], node["step"]).indices(length)

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        changes = {"start": here.scaled(start, "unit"), "end": here.scaled(end, "unit")}
        return changes | ({"input_sizes": list(here.result_shapes[0])} if "input_sizes" in args else {})

    return _parts(node, dim, [start, end, 1 if step > 1 else 0], adapt=adapt)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes split_with_sizes_copy")
def split(node: Node) -> Rule:
    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        lengths = [shape[args["dim"]] for shape in here.result_shapes]
        return {"op": aten.split_with_sizes.default, "self": args["self"], "split_sizes": lengths, "dim": args["dim"]}

    return _parts(node, node["dim"], [], adapt=adapt)


@rule("cat")
def cat(node: Node) -> Rule:
    return _parts(node, node["dim"], [])


@rule("select select_backward select_scatter unbind stack")
def one_more_dimension(node: Node) -> Rule:
    """Return the rule of an op such as `select` or `stack`, where some tensors have a dimension that others lack."""
    tensors = [*node.operands, *node.values]
    ndim = max(value.ndim for value in tensors)
    full = letters(ndim)
    full[node["dim"]] = "_"
    patterns = [full if value.ndim == ndim else [label for label in full if label != "_"] for value in tensors]
    count = len(node.operands)
    adapt = resize("input_sizes") if "input_sizes" in node.args else None
    return make(node, patterns[:count], patterns[count:], linear=[range(count)], adapt=adapt)


@rule("flip roll")
def reorder(node: Node) -> Rule:
    return along(node, node["dims"] or list(range(node.result.ndim)), linear=LINEAR)


@rule("tril triu")
def triangle(node: Node) -> Rule:
    return along(node, [-2, -1], linear=LINEAR)


@rule("constant_pad_nd")
def pad(node: Node) -> Rule:
    padded = [-1 - position // 2 for position, amount in enumerate(node["pad"]) if amount]
    return along(node, padded, linear=LINEAR if node["value"] == 0 else [])


@rule("repeat")
def repeat(node: Node) -> Rule:
    labels = letters(node.result.ndim)
    sizes = {f"_n{dim}": times for dim, times in enumerate(node["repeats"])}
    added = len(labels) - node["self"].ndim
    result = [
        (copies,) if dim < added else (copies, label)
        for dim, (copies, label) in enumerate(zip(sizes, labels, strict=True))
    ]
    return make(node, [labels[added:]], [result], sizes=sizes, linear=LINEAR)


@rule("unfold unfold_backward")
def windows(node: Node) -> Rule:
    backward = node.kind == "aten::unfold_backward"
    flat = letters((node.result if backward else node.operands[0]).ndim)
    if flat:
        flat[node["dim" if backward else "dimension"]] = "_"
    if backward:
        return make(node, [[*flat, "_"]], [flat], linear=LINEAR, adapt=resize("input_sizes"))
    return make(node, [flat], [[*flat, "_"]], linear=LINEAR)


@rule("diagonal diagonal_backward diagonal_scatter diag_embed")
def diagonal(node: Node) -> Rule:
    tensors = [*node.operands, node.result]
    square = letters(max(value.ndim for value in tensors))
    square[node["dim1"]] = square[node["dim2"]] = "_"
    line = [*(label for label in square if label != "_"), "_"]
    patterns = [square if value.ndim == len(square) else line for value in tensors]
    adapt = resize("input_sizes") if "input_sizes" in node.args else None
    return make(node, patterns[:-1], patterns[-1:], linear=[range(len(node.operands))], adapt=adapt)


@rule("as_strided as_strided_scatter")
def window_on_memory(node: Node) -> Rule:
    """Return the rule of `as_strided` or its scatter, which get a flat tensor that stands for memory.

    A window may cross any shard boundary, so the tensor stays whole.
    """

    def local(here: LocalOp, **args: Any) -> torch.Tensor:
        memory = _fresh(args["self"])
        window = memory.as_strided(args["size"], args["stride"], args["storage_offset"])
        if "src" not in args:
            return window
        once = tuple(slice(None if step else 1) for step in args["stride"])
        window[once] = args["src"][once]
        return memory

    return unsplit(node, local=local)


@rule("_fft_r2c _fft_c2r _fft_c2c")
def fourier(node: Node) -> Rule:
    return along(node, node["dim"], linear=LINEAR)
