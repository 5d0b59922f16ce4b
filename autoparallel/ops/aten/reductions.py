"""Rules for ops that combine the elements along some dimensions."""

from __future__ import annotations

import math
from typing import Any

import torch

from autoparallel.ir.nodes import Node
from autoparallel.ops.aten.pointwise import elementwise
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import along, rule
from autoparallel.ops.rule import LINEAR, Rule, letters, make

aten = torch.ops.aten


def _reduced_dims(node: Node) -> list[int]:
    ndim, dims = node.operands[0].ndim, node.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({dim % ndim for dim in dims}) if dims and ndim else list(range(ndim))


def _reduction(node: Node, splittable: bool, **options: Any) -> Rule:
    labels = letters(node.operands[0].ndim)
    reduced = [labels[dim] for dim in _reduced_dims(node)]
    kept = [label for label in labels if label not in reduced]
    result = [() if label in reduced else label for label in labels] if node.result.ndim == len(labels) else kept
    whole = [] if splittable and node.result.dtype != torch.bool else reduced
    return make(node, [labels], [result] * len(node.results), whole=whole, **options)


@rule("sum")
def total(node: Node) -> Rule:
    return _reduction(node, True, linear=LINEAR)


@rule("nansum count_nonzero")
def nonlinear_total(node: Node) -> Rule:
    return _reduction(node, True)


@rule("histc")
def histogram(node: Node) -> Rule:
    """Return the rule of `histc`. With equal bounds it stays whole, as the bins depend on the tensor's extremes."""
    labels = letters(node["self"].ndim)
    return make(node, [labels], ["_"], whole=labels if node["min"] == node["max"] else [])


@rule("logsumexp")
def logsumexp(node: Node) -> Rule:
    dims = _reduced_dims(node)

    def local(here: LocalOp, **args: Any) -> torch.Tensor:
        own = node.op(*args.values()).to(torch.promote_types(args["self"].dtype, torch.float32))
        peak = here.all_reduce(own, "max").nan_to_num(0, 0, 0)
        return (here.all_reduce((own - peak).exp()).log() + peak).to(node.result.dtype)

    splittable = node["self"].dtype in (torch.float32, torch.float64)
    return _reduction(node, splittable, synced=[f"d{dim}" for dim in dims], local=local if dims else None)


@rule("mean")
def mean(node: Node) -> Rule:
    dims = _reduced_dims(node)
    count = math.prod(node.operands[0].shape[dim] for dim in dims)

    def local(here: LocalOp, **args: Any) -> torch.Tensor:
        tensor = args["self"]
        weight = math.prod(tensor.shape[dim] for dim in dims) / count
        return tensor.mean(dims, args.get("keepdim", False), dtype=args.get("dtype")) * weight

    averaged = frozenset(f"d{dim}" for dim in dims)
    return _reduction(node, True, linear=LINEAR, local=local, special=averaged, averaged=averaged)


@rule(
    "amax amin aminmax argmax argmin any all prod linalg_vector_norm var std var_mean std_mean "
    "median nanmedian kthvalue mode"
)
def unsplit_reduction(node: Node) -> Rule:
    """Return a rule that keeps the reduced dimensions whole.

    Even a max is not left pending across ranks, because collectives differ in how they treat NaN.
    """
    return _reduction(node, False)


@rule("max min")
def extreme(node: Node) -> Rule | None:
    return elementwise(node) if len(node.operands) == 2 else _reduction(node, False)


@rule("cumsum")
def running_sum(node: Node) -> Rule:
    return along(node, [node["dim"]], linear=LINEAR)


@rule("cumprod cummax cummin logcumsumexp sort topk glu glu_backward _safe_softmax")
def along_one_dimension(node: Node) -> Rule:
    return along(node, [node.args.get("dim", -1)])


def _softmax_local(here: LocalOp, self: torch.Tensor, dim: int, half_to_float: bool, log: bool) -> torch.Tensor:
    wide = self.to(torch.promote_types(self.dtype, torch.float32))
    own_top = wide.amax(dim, keepdim=True)
    top = here.all_reduce(own_top, "max")
    if log:  # the fused kernel's result is shifted in place, so no second tensor of the logits' size is made
        is_hidden = own_top.isneginf()
        result = wide.log_softmax(dim).masked_fill_(is_hidden, -math.inf)
        own = (own_top - top - result.amax(dim, keepdim=True)).masked_fill_(is_hidden, -math.inf)
        result += own - here.all_reduce(own.exp()).log()
    else:
        result = (wide - top).exp_()
        result /= here.all_reduce(result.sum(dim, keepdim=True))
    return result if half_to_float else result.to(self.dtype)


def _softmax_backward_local(
    here: LocalOp, grad_output: torch.Tensor, output: torch.Tensor, dim: int, input_dtype: torch.dtype, log: bool
) -> torch.Tensor:
    wide = torch.promote_types(output.dtype, torch.float32)
    if log:
        total = here.all_reduce(grad_output.sum(dim, keepdim=True, dtype=wide))
        return output.to(wide).exp().mul_(-total).add_(grad_output).to(input_dtype)
    total = here.all_reduce((grad_output.to(wide) * output).sum(dim, keepdim=True))
    return (grad_output - total).mul_(output).to(input_dtype)


@rule("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
def softmax(node: Node) -> Rule:
    """Return the rule of a softmax or its backward.

    Split along its own dimension, a softmax exchanges one or two numbers per row, so logits are never gathered.
    """
    labels = letters(node.result.ndim)
    is_backward, log = (
        "grad_output" in node.args,
        node.kind in ("aten::_log_softmax", "aten::_log_softmax_backward_data"),
    )
    compute = _softmax_backward_local if is_backward else _softmax_local
    return make(
        node,
        [labels] * len(node.operands),
        [labels],
        synced=[labels[node["dim"]]] if labels else [],
        special=[labels[node["dim"]]] if labels else [],
        rounds=1 if is_backward else 2,
        local=lambda here, **args: compute(here, **args, log=log),
    )
