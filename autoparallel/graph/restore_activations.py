"""Put torch's kernel in the place of a GELU or SiLU that is written out by hand, and its backward's likewise.

They are known by their values, however they are spelled. Only analytic ops count, since two short formulas of those
that agree on hundreds of numbers are one function.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoparallel.graph.evaluate import call
from autoparallel.graph.kinds import aten_names
from autoparallel.graph.nodes import Node, Value, map_args, users_of, without_dead

aten = torch.ops.aten
Users = Mapping[Value, list[Node]]
Samples = dict[Value, Tensor]
_SQUASHING = aten_names("tanh erf sigmoid")
_ANALYTIC = _SQUASHING | aten_names("add sub rsub mul div neg pow exp tanh_backward sigmoid_backward")


class _Activation(NamedTuple):
    name: str
    options: dict[str, Any]


_KNOWN = (
    _Activation("gelu", {"approximate": "tanh"}),
    _Activation("gelu", {"approximate": "none"}),
    _Activation("silu", {}),
)


def _is_analytic(node: Node, x: Value) -> bool:
    if node.kind not in _ANALYTIC or node.scalars or node.manual or node.args.get("rounding_mode"):
        return False
    is_whole_power = isinstance(exponent := node.args.get("exponent", 1), int | float) and exponent % 1 == 0
    return is_whole_power and all(
        (each.shape, each.dtype) == (x.shape, x.dtype) for each in node.operands + node.values
    )


def _followed(given: Samples, x: Value, users: Users, backward: bool) -> Samples:
    """With all that follows from those alone."""
    samples, waiting = dict(given), list(given)
    for value in waiting:
        for node in users[value]:
            is_ready = node.backward == backward and all(each in samples for each in node.operands)
            if is_ready and _is_analytic(node, x) and node.result not in samples:
                samples[node.result] = call(node, map_args(node.args, samples.__getitem__))
                waiting.append(node.result)
    return samples


def _equal_to(wanted: Tensor, samples: Samples) -> Value | None:
    """A constant may be written with only the digits that its dtype holds."""
    for value, sample in samples.items():
        tolerance = 1e-13 if value.dtype == torch.float64 else 3e-8
        if torch.allclose(sample, wanted, tolerance, tolerance):
            return value
    return None


def _kernels(x: Value, users: Users, points: Tensor) -> dict[Value, Node]:
    """By the value that each computes."""
    samples = _followed({x: points}, x, users, False)
    for name, options in _KNOWN if any(value.node.kind in _SQUASHING for value in samples) else ():
        if not (out := _equal_to(getattr(aten, name)(points, **options), samples)):
            continue
        found = {out: _kernel(out, name, {"self": x, **options})}
        readers = [user for value in samples if value not in (x, out) for user in users[value] if user.backward]
        inside, weights = _followed(samples, x, users, True), points.cos() + 2
        wanted = getattr(aten, f"{name}_backward")(weights, points, **options)
        for grad in dict.fromkeys(each for user in readers for each in user.operands if each not in inside):
            if result := _equal_to(wanted, _followed(inside | {grad: weights}, x, users, True)):
                args = {"grad_output": grad, "self": x, **options}
                return found | {result: _kernel(result, f"{name}_backward", args)}
        return {} if readers else found
    return {}


def _kernel(value: Value, name: str, args: dict[str, Any]) -> Node:
    node = value.node.sibling(name, f"aten::{name}", getattr(aten, name).default, args)
    node.add_result(value.shape, value.dtype, value.stride)
    return node


def restore_activations(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    if not any(node.kind in _SQUASHING for node in nodes):
        return nodes
    users, sizes, kernels = users_of(nodes), torch.logspace(-3, 4, 150, dtype=torch.float64), dict[Value, Node]()
    for x, readers in users.items():
        is_real = x.is_static and x.dtype and x.dtype.is_floating_point
        if is_real and not x.node.backward and sum(user.kind in _ANALYTIC for user in readers) > 1:
            kernels |= _kernels(x, users, torch.cat([-sizes, sizes]))
    replaced |= {value: kernel.result for value, kernel in kernels.items()}
    added = {value.node: kernel for value, kernel in kernels.items()}
    found = [added.get(node, node) for node in nodes]
    for node in found:
        node.substitute(replaced)
    return without_dead(found)
