"""Rules for matrix products, solves and factorisations."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from autoparallel.ir.nodes import Node
from autoparallel.ops.registry import rule, table
from autoparallel.ops.rule import Rule, make


def _product(names: str, left: str, right: str, result: str) -> None:
    """Register the rule of some products. With three operands, the first is a bias that broadcasts to the result."""

    def build(node: Node) -> Rule:
        if len(node.operands) == 2:
            found = make(node, [left, right], [result], linear=[(0,), (1,)])
        else:
            bias = result.split()[node.result.ndim - node.operands[0].ndim :]
            found = make(node, [bias, left, right], [result], linear=[(0, 1), (0, 2)], addends=[0])
        return replace(found, flops=2.0 * math.prod(found.sizes.values()))

    rule(names, heavy=True, takes_stacks=right.startswith("b"))(build)


_product("mm addmm", "i k", "k j", "i j")
_product("bmm baddbmm", "b i k", "b k j", "b i j")
_product("mv addmv", "i k", "k", "i")
_product("dot", "k", "k", "")

# These split by batch, and each matrix stays whole.
table("linalg_solve_triangular cholesky_solve", "... _ _, ... _ _ -> ... _ _")
table("linalg_cholesky_ex linalg_inv_ex", "... _ _ -> ... _ _, ...")


def sum_dtype(term: torch.dtype) -> torch.dtype:
    """Return the dtype in which terms are summed: float32 for half precision, and otherwise their own."""
    return torch.float32 if term.is_floating_point and term.itemsize < 4 else term


def can_add_product(term: torch.dtype, total: torch.dtype, for_gpu: bool) -> bool:
    """Return whether a matrix product can accumulate directly into a sum. Only on a GPU may the sum be wider."""
    return term == total or (for_gpu and total == sum_dtype(term))
