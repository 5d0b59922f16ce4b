"""Replace a hand-written GELU or SiLU, and its backward, with torch's kernels.

Each value that follows from one tensor `x` is expanded into a polynomial in `x`, the gradient and a few known functions
of `x`. A value is replaced only if its polynomial is the activation's, so any spelling matches and nothing else does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value, map_args, users_of, without_dead
from autoparallel.passes.polynomials import Polynomial

aten = torch.ops.aten
Users = Mapping[Value, list[Node]]
Formulas = dict[Value, Polynomial]
_X, _GRAD, _ONE = Polynomial.of("x"), Polynomial.of("grad"), Polynomial.of(1)
_CUBIC = (_X + _X**3 * 0.044715) * math.sqrt(2 / math.pi)
# For each function, the arguments that occur in the activations, by the name of the variable for its result.
_ARGUMENTS = {
    "tanh": {"tanh(cubic)": _CUBIC, "tanh(x/2)": _X * 0.5},
    "erf": {"erf": _X * math.sqrt(0.5)},
    "exp": {"bell": _X**2 * -0.5},
}
# Larger coefficients could overflow or absorb digits, as in `x + 2**23 - 2**23`, which the expansion would not show.
_LARGEST_COEFFICIENT, _HIGHEST_DEGREE = 100, 8


class _Activation(NamedTuple):
    name: str
    options: dict[str, Any]
    gate: Polynomial  # the activation is `x * gate`
    slope: Polynomial  # the gate's derivative


def _tanh_gate(name: str, inner_slope: Polynomial) -> tuple[Polynomial, Polynomial]:
    tanh = Polynomial.of(name)
    return (tanh + 1) * 0.5, (_ONE - tanh**2) * inner_slope * 0.5


_KNOWN = (
    _Activation(
        "gelu", {"approximate": "tanh"}, *_tanh_gate("tanh(cubic)", (_X**2 * 0.134145 + 1) * math.sqrt(2 / math.pi))
    ),
    _Activation(
        "gelu", {"approximate": "none"}, (Polynomial.of("erf") + 1) * 0.5, Polynomial.of("bell") * (2 * math.pi) ** -0.5
    ),
    _Activation("silu", {}, *_tanh_gate("tanh(x/2)", _ONE * 0.5)),
)
_SQUASHING = aten_names("tanh erf sigmoid")
_ARITHMETIC: dict[str, Callable[..., Polynomial | None]] = {
    "aten::add": lambda self, other, alpha=1: self + other * alpha,
    "aten::sub": lambda self, other, alpha=1: self - other * alpha,
    "aten::rsub": lambda self, other, alpha=1: self * -alpha + other,
    "aten::mul": lambda self, other: self * other,
    "aten::neg": lambda self: self * -1,
    "aten::div": lambda self, other, rounding_mode=None: (
        self * (1 / other) if isinstance(other, int | float) and other and not rounding_mode else None
    ),
    "aten::pow": lambda self, exponent: self ** int(exponent) if exponent in (0, 1, 2, 3) else None,
    "aten::tanh_backward": lambda grad_output, output: (_ONE - output**2) * grad_output,
    "aten::sigmoid_backward": lambda grad_output, output: (_ONE - output) * output * grad_output,
}
_FOLLOWED = _SQUASHING | {"aten::exp", *_ARITHMETIC}


def _tolerance(x: Value) -> float:
    """Return the relative tolerance for constants, which may be written with only the digits that the dtype holds."""
    return 1e-13 if x.dtype == torch.float64 else 1e-7


def _applied(function: str, argument: Polynomial, tolerance: float) -> Polynomial | None:
    if function == "sigmoid":
        tanh = _applied("tanh", argument * 0.5, tolerance)
        return tanh and (tanh + 1) * 0.5
    for name, known in _ARGUMENTS[function].items():
        for sign in (1,) if function == "exp" else (1, -1):  # tanh and erf are odd functions
            if argument.equals(known * sign, tolerance):
                return Polynomial.of(name) * sign
    return None


def _formula(node: Node, formulas: Formulas, x: Value) -> Polynomial | None:
    """Return the polynomial of a node whose operands all have one, or None."""
    is_alike = all((each.shape, each.dtype) == (x.shape, x.dtype) for each in node.operands + node.values)
    if node.kind not in _FOLLOWED or node.scalars or node.manual or not is_alike:
        return None
    args = map_args(node.args, formulas.__getitem__)
    if node.kind in _ARITHMETIC:
        found = _ARITHMETIC[node.kind](**args)
    else:
        found = _applied(node.kind.removeprefix("aten::"), args["self"], _tolerance(x))
    terms = found.terms.items() if found else ()
    is_tame = all(abs(a) <= _LARGEST_COEFFICIENT and len(monomial) <= _HIGHEST_DEGREE for monomial, a in terms)
    return found if is_tame else None


def _followed(given: Formulas, x: Value, users: Users, backward: bool) -> Formulas:
    """Return the `given` formulas, and those of all values that are computed from them alone."""
    formulas, waiting = dict(given), list(given)
    for value in waiting:
        for node in users[value]:
            is_ready = node.backward == backward and all(each in formulas for each in node.operands)
            if is_ready and node.values and node.result not in formulas and (found := _formula(node, formulas, x)):
                formulas[node.result] = found
                waiting.append(node.result)
    return formulas


def _equal_to(wanted: Polynomial, formulas: Formulas) -> Value | None:
    return next((value for value, formula in formulas.items() if formula.equals(wanted, _tolerance(value))), None)


def _kernels(x: Value, users: Users) -> dict[Value, Node]:
    """Return the kernels that can be used on `x`, by the value that each computes."""
    formulas = _followed({x: _X}, x, users, False)
    for name, options, gate, slope in _KNOWN:
        if not (out := _equal_to(_X * gate, formulas)):
            continue
        found = {out: _kernel(out, name, {"self": x, **options})}
        readers = [user for value in formulas if value not in (x, out) for user in users[value] if user.backward]
        inside = _followed(formulas, x, users, True)
        for grad in dict.fromkeys(each for user in readers for each in user.operands if each not in inside):
            if result := _equal_to(_GRAD * (gate + _X * slope), _followed(inside | {grad: _GRAD}, x, users, True)):
                args = {"grad_output": grad, "self": x, **options}
                return found | {result: _kernel(result, f"{name}_backward", args)}
        return {} if readers else found
    return {}


def _kernel(value: Value, name: str, args: dict[str, Any]) -> Node:
    node = value.node.sibling(name, f"aten::{name}", getattr(aten, name).default, args)
    node.add_result(value.shape, value.dtype, value.stride)
    return node


def restore_activations(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Replace each hand-written GELU or SiLU, and its backward, with torch's op."""
    if not any(node.kind in _SQUASHING for node in nodes):
        return nodes
    users, kernels = users_of(nodes), dict[Value, Node]()
    for x, readers in users.items():
        is_real = x.is_static and x.dtype and x.dtype.is_floating_point
        if is_real and not x.node.backward and sum(user.kind in _FOLLOWED for user in readers) > 1:
            kernels |= _kernels(x, users)
    replaced |= {value: kernel.result for value, kernel in kernels.items()}
    added = {value.node: kernel for value, kernel in kernels.items()}
    found = [added.get(node, node) for node in nodes]
    for node in found:
        node.substitute(replaced)
    return without_dead(found)
