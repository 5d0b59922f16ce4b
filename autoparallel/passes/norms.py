"""Replace a hand-written RMSNorm with one op, and its backward with another.

Both are matched op for op. Whatever reads a value in between, such as a hook, keeps that part as it was written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autoparallel.ir.nodes import Node, Value, in_order, is_plain_sum, users_of, without_dead
from compat.ops.neutral import ops

_WIDE, _HALF = (torch.float32, torch.float64), (torch.float16, torch.bfloat16)
_CAST = "aten::_to_copy"


class _NoMatchError(Exception):
    pass


def _require(holds: Any) -> None:
    if not holds:
        raise _NoMatchError


def _is(node: Node, kind: str, **args: Any) -> Node:
    _require(node.kind == f"aten::{kind}" and not node.scalars and not node.manual and node.result.is_static)
    _require(all(node.args.get(name) == arg for name, arg in args.items()))
    return node


def _other_factor(node: Node, value: Value) -> Value:
    _require(len(_is(node, "mul").operands) == 2 and value in node.operands)
    return node.operands[node.operands[0] is value]


def _reduces(node: Node, kind: str, dims: Sequence[int]) -> Node:
    (value,) = _is(node, kind, keepdim=True, dtype=None).operands
    _require(sorted(dim % value.ndim for dim in node["dim"] or ()) == list(dims))
    return node


@dataclass
class _Gradient:
    incoming: Value
    terms: list[Value]  # their sum is the gradient of the norm's input
    of_weight: Value | None = None


@dataclass
class _Norm:
    users: Mapping[Value, list[Node]]
    x: Value
    out: Value
    eps: float
    rstd: Value
    readers: set[Node] = field(default_factory=set)  # the norm's own nodes that read `x`
    weight: Value | None = None
    gradient: _Gradient | None = None

    def only_user(self, value: Value) -> Node:
        _require(len(self.users[value]) == 1)
        return self.users[value][0]

    def sum_with(self, value: Value) -> Value:
        """Follow the chain of sums that are each the only reader of the value before, and return its last result."""
        while len(self.users[value]) == 1 and is_plain_sum(user := self.users[value][0]):
            _require(len(set(user.operands)) == 2)
            value = user.result
        return value


def _forward(rsqrt: Node, users: Mapping[Value, list[Node]]) -> _Norm:
    added = _is(_is(rsqrt, "rsqrt")["self"].node, "add")
    _require(isinstance(added["other"], int | float) and added.args.get("alpha", 1) == 1)
    mean = _reduces(added["self"].node, "mean", [added.result.ndim - 1])
    square = _is(mean["self"].node, "pow", exponent=2)
    x, scalings = square["self"], [user for user in users[rsqrt.result] if not user.backward]
    _require(x.dtype in _WIDE and x.shape[-1] > 1 and len(scalings) == 1)
    _require(_other_factor(scalings[0], rsqrt.result) is x)
    _require(all(len(users[node.result]) == 1 for node in (square, mean, added)))
    return _Norm(users, x, scalings[0].result, float(added["other"]), rsqrt.result, {square, scalings[0]})


def _match_backward(norm: _Norm) -> None:
    """Match the norm's backward, if it has one, and record it in `norm`.

    Its two terms are `grad * rstd` and `x * 2 * sum(grad * x) * -0.5 * rstd ** 3 / width`.
    """
    x, readers = norm.x, sorted((user for user in norm.users[norm.rstd] if user.backward), key=lambda node: node.kind)
    if not readers:
        return
    _require(len(readers) == 2)
    direct, cube = readers[0], _is(readers[1], "pow", exponent=3)
    grad, scaled = _other_factor(direct, norm.rstd), norm.only_user(cube.result)
    halved = _is(_other_factor(scaled, cube.result).node, "mul", other=-0.5)
    product = _reduces(halved["self"].node, "sum", [x.ndim - 1])["self"].node
    _require(_other_factor(product, x) is grad and (grad.shape, grad.dtype) == (x.shape, x.dtype))
    averaged = norm.only_user((first := norm.only_user(scaled.result)).result)
    divided, spread = sorted((first, averaged), key=lambda node: node.kind)  # their order differs between torches
    _is(divided, "div", other=x.shape[-1], rounding_mode=None)
    _is(spread, "expand")
    through_mean = norm.only_user(averaged.result)
    doubled = _is(_other_factor(through_mean, averaged.result).node, "mul", other=2)
    again = _is(doubled["self"].node, "pow", exponent=1, self=x)
    terms = [direct.result, through_mean.result]
    _require(norm.sum_with(terms[0]) is norm.sum_with(terms[1]))
    together = norm.only_user(terms[0])
    norm.gradient = _Gradient(grad, [together.result] if together is norm.only_user(terms[1]) else terms)
    norm.readers |= {product, again}


def _take_in_casts(norm: _Norm) -> None:
    """Extend the match over the casts to and from float32, since the fused op works in float32 for half inputs too."""
    _require(norm.x.node.kind == _CAST and norm.x.dtype == torch.float32 and norm.readers >= {*norm.users[norm.x]})
    narrow, out, gradient = norm.x.node["self"], _is(norm.only_user(norm.out), "_to_copy").result, norm.gradient
    _require(narrow.dtype in _HALF and out.dtype == narrow.dtype)
    if gradient:
        _require(len(gradient.terms) == 1)
        incoming = _is(gradient.incoming.node, "_to_copy")["self"]
        leaving = _is(norm.only_user(gradient.terms[0]), "_to_copy").result
        _require(incoming.dtype == leaving.dtype == narrow.dtype)
        norm.gradient = _Gradient(incoming, [leaving])
    norm.x, norm.out = narrow, out


def _take_in_weight(norm: _Norm) -> None:
    out, gradient = norm.out, norm.gradient
    _require(norm.users[out])
    scaling, *others = norm.users[out]
    weight = _other_factor(scaling, out)
    _require((weight.shape, weight.dtype) == (out.shape[-1:], out.dtype) and not scaling.backward)
    _require(len(others) <= bool(gradient))
    if gradient:
        incoming, of_weight = _other_factor(gradient.incoming.node, weight), None
        _require((incoming.shape, incoming.dtype) == (out.shape, out.dtype))
        for product in others:
            _require(_other_factor(product, out) is incoming)
            total = _reduces(norm.only_user(product.result), "sum", range(out.ndim - 1))
            of_weight = _is(norm.only_user(total.result), "view").result
            _require(of_weight.shape == weight.shape)
        norm.gradient = _Gradient(incoming, gradient.terms, of_weight)
    norm.out, norm.weight = scaling.result, weight


def _replace(norm: _Norm, replaced: dict[Value, Value], added: dict[Node, Node]) -> None:
    x, weight, out, gradient = norm.x, norm.weight, norm.out, norm.gradient
    args = {"x": x, "weight": weight, "eps": norm.eps}
    forward = added[out.node] = out.node.sibling("norm", "autoparallel::rms_norm", ops.rms_norm.default, args)
    forward.packed, replaced[out] = True, forward.add_result(out.shape, out.dtype, out.stride)
    rstd = forward.add_result(norm.rstd.shape, norm.rstd.dtype, norm.rstd.stride)
    if gradient is None:
        return
    first, *dropped = gradient.terms
    args = {"grad": gradient.incoming, "x": x, "weight": weight, "rstd": rstd}
    backward = first.node.sibling("norm", "autoparallel::rms_norm_backward", ops.rms_norm_backward.default, args)
    backward.module, backward.source, backward.packed, added[first.node] = (
        forward.module,
        forward.source,
        True,
        backward,
    )
    replaced[first] = backward.add_result(first.shape, first.dtype, first.stride)
    of_weight = backward.add_result(weight.shape if weight else (0,), x.dtype, (1,))
    if gradient.of_weight:
        replaced[gradient.of_weight] = of_weight
    for term in dropped:
        total = norm.only_user(term)
        replaced[total.result] = total.operands[total.operands[0] is term]


def restore_norms(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Replace each hand-written RMSNorm, and its backward, with the fused ops."""
    roots = [node for node in nodes if node.kind == "aten::rsqrt" and not node.backward]
    users, added = users_of(nodes) if roots else {}, dict[Node, Node]()
    for root in roots:
        with contextlib.suppress(_NoMatchError):
            norm = _forward(root, users)
            _match_backward(norm)
            for take_in in (_take_in_casts, _take_in_weight):
                with contextlib.suppress(_NoMatchError):
                    take_in(norm)
            claims = dict[Value, Value]()
            _replace(norm, claims, new := dict[Node, Node]())
            _require(replaced.keys().isdisjoint(claims))  # two norms of one input may have their terms in one sum
            replaced |= claims
            added |= new
    if not added:
        return nodes
    for value, other in replaced.items():
        while other in replaced:
            other = replaced[value] = replaced[other]
    found = [added.get(node, node) for node in nodes]
    for node in found:
        node.substitute(replaced)
    return without_dead(in_order(found))
