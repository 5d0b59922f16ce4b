"""Rules for grouped matrix products, whose rows are sorted by expert. `offs` says where each expert's rows end.

These rules serve the products that are not part of routed experts. Splitting rows or experts reads no offset on the
host. Whichever of these ops a model picked on the CPU, a rank runs the best kernel that its own device has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autoparallel.ir.nodes import Node
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import rule
from autoparallel.ops.rule import Rule, make
from compat import kernels


def _own_groups(here: LocalOp, offs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the local row at which the first local expert's group starts, and each group's end counted from there."""
    first = here.offset("e")
    bounds = torch.cat([offs.new_zeros(1), offs])[first : first + here.size("e") + 1]
    bounds = (bounds - here.offset("n")).clamp(0, here.size("n"))
    return bounds[0], bounds[1:] - bounds[0]


def _blank_product(left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return left.new_empty(*offs.shape[: right.ndim == 2], left.shape[0], right.shape[-1])


def _grouped(
    node: Node, products: Callable[..., list[torch.Tensor]], operands: dict[str, str], results: list[str]
) -> Rule:
    """Return the rule of an op whose results `products(kernel, *operands, offs)` computes by grouped products."""

    def run(here: LocalOp, kernel: Any, offs: torch.Tensor, *tensors: torch.Tensor) -> Any:
        if here.is_split("n") or here.is_split("e"):
            start, offs = _own_groups(here, offs)
        rows = torch.arange(here.size("n"), device=offs.device)
        if here.is_split("e"):  # a kernel's first group starts at row 0, so the rows are rotated
            forth, rows = (rows + start) % len(rows), (rows - start) % len(rows)
            tensors = tuple(
                tensor.index_select(pattern.split().index("n"), forth) if "n" in pattern else tensor
                for tensor, pattern in zip(tensors, operands.values(), strict=True)
            )
        returned = products(kernel, *tensors, offs)
        for at, pattern in enumerate(results):
            if "n" in pattern and here.is_split("e"):
                returned[at] = returned[at][rows]
            # Torch's own op leaves the rows past the last group undefined.
            if "n" in pattern and (here.is_split("e") or not node.kind.startswith("aten::")):
                returned[at].masked_fill_((rows >= offs[-1]).unsqueeze(1), 0)
        return returned if node.packed else returned[0]

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        assert node.result.dtype
        kernel = kernels.grouped_mm_kernel(here.rank.device, node.result.dtype)
        tensors = {str(at): args[name] for at, name in enumerate(["offs", *operands])}
        return {"op": functools.partial(run, here, kernel), **tensors}

    def shapes(here: LocalOp, offs: torch.Tensor, *tensors: torch.Tensor) -> Any:
        return run(here, _blank_product, offs, *tensors)

    sizes = {
        factor: size
        for name, pattern in operands.items()
        for factor, size in zip(pattern.split(), node[name].shape, strict=True)
    }
    return make(
        node,
        operands | {"offs": "_"},
        results,
        linear=[] if node.packed else [(name,) for name in operands],
        indexed="ne",
        adapt=adapt,
        opaque=True,
        shapes=shapes,
        flops=2.0 * len(results) * sizes["n"] * sizes["k"] * sizes["j"],
    )


def _product(kernel: Any, left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor) -> list[torch.Tensor]:
    return [kernel(left, right, offs)]


def _gradients(
    kernel: Any, rows: torch.Tensor, matrices: torch.Tensor, grad: torch.Tensor, offs: torch.Tensor
) -> list[torch.Tensor]:
    return [kernel(grad, matrices.mT, offs), matrices_gradient(kernel, rows, matrices, grad, offs)]


def matrices_gradient(
    kernel: Any, rows: torch.Tensor, matrices: torch.Tensor, grad: torch.Tensor, offs: torch.Tensor
) -> torch.Tensor:
    """Return the gradient of the experts' matrices. If they are stored transposed, so is the gradient."""
    return kernel(grad.mT, rows, offs).mT if matrices.stride(2) != 1 else kernel(rows.mT, grad, offs)


@rule("_grouped_mm", heavy=True, takes_stacks=True)
def grouped_mm(node: Node) -> Rule | None:
    if node["offs"] is None or node["bias"] is not None or node["self"].ndim != 2:
        return None
    if node.result.dtype != node["self"].dtype:
        return None
    if node["mat2"].ndim == 3:
        return _grouped(node, _product, {"self": "n k", "mat2": "e k j"}, ["n j"])
    return _grouped(node, _product, {"self": "k n", "mat2": "n j"}, ["e k j"])


@rule("transformers::grouped_mm_fallback", heavy=True, takes_stacks=True)
def looped_mm(node: Node) -> Rule:
    return _grouped(node, _product, {"input": "n k", "weight": "e k j"}, ["n j"])


@rule("transformers::grouped_mm_fallback_backward", heavy=True)
def looped_mm_backward(node: Node) -> Rule:
    return _grouped(node, _gradients, {"input": "n k", "weight": "e k j", "grad_output": "n j"}, ["n k", "e k j"])
