"""Rules for convolutions and other ops on images. Spatial dimensions stay whole, so no rank needs a halo."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from autoparallel.ir.nodes import Node
from autoparallel.ops.local import LocalOp, contiguous_call
from autoparallel.ops.registry import rule, table
from autoparallel.ops.rule import Rule, make


def _convolution(node: Node, output_numel: int, results: list[str], passes: int, **options: Any) -> Rule:
    weight, groups = node["weight"], node["groups"]
    space = " _" * (weight.ndim - 2)
    first, second = ("i", "o") if node["transposed"] else ("o", "i")
    patterns = {
        "input": f"n (g i){space}",
        "weight": f"(g {first}) {second}{space}",
        "bias": "(g o)",
        "grad_output": f"n (g o){space}",
    }

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        bias = {"bias_sizes": [here.size("g") * here.size("o")]} if args.get("bias_sizes") else {}
        return {"groups": here.size("g")} | bias

    positions = node["input"].numel if node["transposed"] else output_numel
    return make(
        node,
        patterns,
        [patterns[name] for name in results],
        sizes={"g": groups, first: weight.shape[0] // groups, second: weight.shape[1]},
        adapt=adapt,
        flops=2.0 * passes * positions * math.prod(weight.shape[1:]),
        **options,
    )


@rule("convolution", heavy=True)
def convolution(node: Node) -> Rule:
    linear = [("input", "bias"), ("weight", "bias")]
    return _convolution(node, node.result.numel, ["grad_output"], 1, linear=linear, addends=["bias"])


@rule("convolution_backward", heavy=True)
def convolution_backward(node: Node) -> Rule:
    passes = sum(node["output_mask"][:2])
    return _convolution(node, node["grad_output"].numel, ["input", "weight", "bias"], passes, copies=[(2, "i")])


def _spatial(names: str, spatial_dims: int, needs_dense: bool = False) -> None:
    def build(node: Node) -> Rule:
        pattern = "..." + " _" * spatial_dims

        def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
            return {"input_size": list(here.result_shapes[0])} if "input_size" in args else {}

        local = contiguous_call(node.op) if needs_dense else None
        return make(node, [pattern] * len(node.operands), [pattern] * len(node.results), adapt=adapt, local=local)

    rule(" ".join(f"{name} {name}_backward" for name in names.split()))(build)


_spatial("upsample_nearest1d upsample_linear1d reflection_pad1d replication_pad1d _upsample_nearest_exact1d", 1)
_spatial("max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d", 2)
_spatial("upsample_nearest2d upsample_bilinear2d upsample_bicubic2d reflection_pad2d replication_pad2d", 2)
_spatial("_upsample_nearest_exact2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa", 2)
# On the CPU, 3D pooling kernels refuse some strides and misread others.
_spatial("max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d", 3, needs_dense=True)
_spatial("upsample_nearest3d upsample_trilinear3d reflection_pad3d replication_pad3d _upsample_nearest_exact3d", 3)
table("grid_sampler_2d", "n c _ _, n _ _ _ -> n c _ _")
table("grid_sampler_2d_backward", "n c _ _, n c _ _, n _ _ _ -> n c _ _, n _ _ _")
table("grid_sampler_3d", "n c _ _ _, n _ _ _ _ -> n c _ _ _")
table("grid_sampler_3d_backward", "n c _ _ _, n c _ _ _, n _ _ _ _ -> n c _ _ _, n _ _ _ _")
