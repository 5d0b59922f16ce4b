"""Rules for normalisation layers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.local import LocalOp, contiguous_call
from autoparallel.ops.registry import rule
from autoparallel.ops.rule import Pattern, Rule, letters, make
from compat import kernels


def _rows(node: Node, name: str) -> tuple[list[str], list[str]]:
    """Return the patterns of a tensor that is normalised over its last dimensions, and of the weight."""
    weight = ["_"] * len(node.args.get("normalized_shape", [0]))
    return letters(node[name].ndim - len(weight)) + weight, weight


def _as_traced(node: Node, results: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
    """Convert a norm's results to the dtypes that were traced, and to empty tensors where those were traced.

    Devices differ in the dtype of a norm's statistics, and in whether they return those that are not needed.
    """

    def converted(result: torch.Tensor, value: Value) -> torch.Tensor:
        return result.to(value.dtype) if value.numel else result.new_empty(value.shape, dtype=value.dtype)

    pairs = zip(results, node.results, strict=True)
    return tuple(None if value is None or result is None else converted(result, value) for result, value in pairs)


def _in_one_dtype(args: dict[str, Any], *names: str) -> dict[str, Any]:
    """Return `args` with the named tensors promoted to one dtype.

    The CPU's kernels take a low-precision input with wider weights, but CUDA's do not.
    """
    given = {name: args[name] for name in names if args.get(name) is not None}
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in given.values()))
    return args | {name: tensor.to(dtype) for name, tensor in given.items() if tensor.dtype != dtype}


@rule("native_layer_norm")
def layer_norm(node: Node) -> Rule:
    rows, weight = _rows(node, "input")

    def widened(here: LocalOp, **args: Any) -> Any:
        return _as_traced(node, node.op(*_in_one_dtype(args, "input", "weight", "bias").values()))

    local = widened if len({value.dtype for value in (*node.operands, *node.values)}) > 1 else None
    return make(node, {"input": rows, "weight": weight, "bias": weight}, [rows] * 3, local=local)


@rule("native_layer_norm_backward")
def layer_norm_backward(node: Node) -> Rule:
    rows, weight = _rows(node, "input")
    operands = dict.fromkeys(("grad_out", "input", "mean", "rstd"), rows) | {"weight": weight, "bias": weight}
    dense = contiguous_call(node.op)

    def local(here: LocalOp, **args: Any) -> Any:
        args = _in_one_dtype(args, "grad_out", "input", "weight", "bias")
        dtype = args["input"].dtype  # the CPU wants statistics in this dtype, and CUDA never in half precision
        dtype = dtype if args["input"].is_cpu else torch.promote_types(dtype, torch.float32)
        return _as_traced(node, dense(here, **args | {name: args[name].to(dtype) for name in ("mean", "rstd")}))

    return make(node, operands, [rows, weight, weight], local=local)


@rule("autoparallel::rms_norm")
def rms_norm(node: Node) -> Rule:
    rows, weight = _rows(node, "x")
    return make(
        node, {"x": rows, "weight": weight}, [rows] * 2, adapt=lambda here, args: {"op": kernels.rms_norm, **args}
    )


@rule("autoparallel::rms_norm_backward")
def rms_norm_backward(node: Node) -> Rule:
    rows, weight = _rows(node, "x")
    operands = {"grad": rows, "x": rows, "weight": weight, "rstd": rows}
    return make(node, operands, [rows, weight], adapt=lambda here, args: {"op": kernels.rms_norm_backward, **args})


@rule("_weight_norm_interface _weight_norm_interface_backward")
def weight_norm(node: Node) -> Rule:
    labels = letters(node.result.ndim)
    whole = [label for label in labels if label != labels[node["dim"]]]
    operands, results = [labels] * len(node.operands), [labels] * 2
    return make(node, operands, results, whole=whole, local=contiguous_call(node.op))


def _group_norm_rule(node: Node, results: list[Any]) -> Rule:
    image: Pattern = ["n", ("g", "c"), *["_"] * (node["input"].ndim - 2)]
    operands: dict[str, Any] = {"input": image, "grad_out": image, "weight": "(g c)", "bias": "(g c)"}
    operands |= {"mean": "n g", "rstd": "n g"}

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        return {"N": here.size("n"), "C": here.size("g") * here.size("c"), "group": here.size("g")}

    def local(here: LocalOp, **args: Any) -> Any:
        results = contiguous_call(node.op)(here, **_in_one_dtype(args, *operands))
        # The statistics keep the dtype that the kernel gave them, though for a low-precision input they are traced in
        # low precision.
        return _as_traced(node, results) if "mean" in args else (results[0].to(node.result.dtype), *results[1:])

    sizes = {"g": node["group"], "c": node["C"] // node["group"]}
    return make(node, operands, [image, *results], sizes=sizes, whole="c", adapt=adapt, local=local)


rule("native_group_norm")(lambda node: _group_norm_rule(node, ["n g", "n g"]))
rule("native_group_norm_backward")(lambda node: _group_norm_rule(node, ["(g c)", "(g c)"]))


def _batch_norm_rule(node: Node, across_ranks: Any, summed: tuple[int, ...] = ()) -> Rule:
    """Return the rule of a batch norm. In training, ranks that split the batch exchange their statistics."""
    image = ["n", "c", *(f"x{dim}" for dim in range(node["input"].ndim - 2))]
    channels = node["input"].shape[1]

    def pattern(value: Any) -> Any:
        return image if value and value.ndim > 1 else ["c" if value and value.numel == channels else "_"]

    training = node.args.get("training", node.args.get("train", False))
    batch = [label for label in image if label != "c"]

    def local(here: LocalOp, **args: Any) -> Any:
        if training and any(here.is_split(label) for label in batch):
            return _as_traced(node, across_ranks(here, **args))
        # Every device's kernel takes a low-precision input with wider weights and statistics.
        wide = torch.promote_types(args["input"].dtype, torch.float32)
        widened = (arg.to(wide) if isinstance(arg, torch.Tensor) and arg.ndim == 1 else arg for arg in args.values())
        return _as_traced(node, node.op(*widened))

    per_channel = [at for at in range(1, len(node.results)) if at not in summed]
    return make(
        node,
        [pattern(value) for value in node.operands],
        [pattern(value) for value in node.results],
        synced=batch if training else [],
        rounds=1 if summed else 2,
        always_local=True,
        copies=[(at, label) for at in per_channel for label in batch],
        local=local,
    )


def _per_channel(statistic: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return statistic.view(-1, *[1] * (like.ndim - 2))


@rule(
    "native_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training"
)
def batch_norm(node: Node) -> Rule:
    count = node["input"].numel // max(1, node["input"].shape[1])
    dims = [dim for dim in range(node["input"].ndim) if dim != 1]

    def across_ranks(here: LocalOp, **args: Any) -> list[torch.Tensor]:
        x = args["input"].to(torch.promote_types(args["input"].dtype, torch.float32))
        mean = here.all_reduce(x.sum(dims)) / count
        out = x - _per_channel(mean, x)
        variance = here.all_reduce(out.square().sum(dims)) / count
        rstd = (variance + args["eps"]).rsqrt()
        out *= _per_channel(rstd if args["weight"] is None else rstd * args["weight"], x)
        if args["bias"] is not None:
            out += _per_channel(args["bias"], x)
        results = [out, mean, rstd]
        if len(node.results) == 5:
            results.append(args["running_mean"].to(x.dtype).lerp(mean, args["momentum"]))
            results.append(args["running_var"].to(x.dtype).lerp(variance * count / (count - 1), args["momentum"]))
        return results

    return _batch_norm_rule(node, across_ranks)


@rule("native_batch_norm_backward")
def batch_norm_backward(node: Node) -> Rule:
    count = node["input"].numel // max(1, node["input"].shape[1])
    dims = [dim for dim in range(node["input"].ndim) if dim != 1]

    def across_ranks(here: LocalOp, **args: Any) -> list[torch.Tensor]:
        grad = args["grad_out"].to(torch.promote_types(args["input"].dtype, torch.float32))
        rstd = args["save_invstd"].to(grad.dtype)
        normed = (args["input"].to(grad.dtype) - _per_channel(args["save_mean"], grad)) * _per_channel(rstd, grad)
        grad_weight, grad_bias = here.all_reduce(torch.stack([(grad * normed).sum(dims), grad.sum(dims)]))
        grad = grad - _per_channel(grad_bias / count, grad) - normed * _per_channel(grad_weight / count, grad)
        grad *= _per_channel(rstd if args["weight"] is None else rstd * args["weight"], grad)
        return [grad, grad_weight, grad_bias]

    return _batch_norm_rule(node, across_ranks, summed=(1, 2))
