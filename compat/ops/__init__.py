"""Query what torch knows about an operator: its name, schema, tags and decomposition."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx


def is_operator(target: Any) -> bool:
    return hasattr(target, "_schema") and hasattr(target, "overloadpacket")


def overload_of(op: Any) -> Any:
    """Return the operator overload behind an overload, an overload packet or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if not is_operator(op) and hasattr(op, "overloads"):
        op = getattr(op, op.overloads()[0])
    if not is_operator(op):
        raise TypeError(f"{op!r} is not a torch operator. Define it with torch.library.custom_op.")
    return op


@functools.cache
def operator_name(target: Any) -> str:
    """Return the operator's name as `namespace::name`, without the overload."""
    if is_operator(target):
        return str(target._schema.name)
    return f"{getattr(target, 'namespace', 'python')}::{getattr(target, '__name__', target)}"


@functools.cache
def _parameters(op: Any) -> tuple[tuple[str, bool, Any], ...]:
    return tuple((arg.name, arg.kwarg_only, arg.default_value) for arg in op._schema.arguments)


def name_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by their names in the schema, with the defaults of positional ones filled in.

    For a target without a schema, an argument's position is its name.
    """
    if not is_operator(target):
        return {**{str(position): arg for position, arg in enumerate(args)}, **kwargs}
    named = {}
    for position, (name, keyword_only, default) in enumerate(_parameters(target)):
        if position < len(args):
            named[name] = args[position]
        elif name in kwargs:
            named[name] = kwargs[name]
        elif not keyword_only:
            named[name] = default
    return named


def call_arguments(target: Any, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the `(args, kwargs)` for named arguments. This is the inverse of `name_arguments`."""
    if is_operator(target):
        positional = [name for name, keyword_only, _ in _parameters(target) if not keyword_only and name in named]
    else:
        positional = [name for name in named if name.isdigit()]
    return tuple(named[name] for name in positional), {k: v for k, v in named.items() if k not in positional}


def takes_argument(target: Any, name: str) -> bool:
    return is_operator(target) and any(parameter[0] == name for parameter in _parameters(target))


def is_view(target: Any) -> bool:
    return is_operator(target) and (target.is_view or operator_name(target) == "aten::_unsafe_view")


def in_place_variant(op: Any) -> Any:
    return getattr(getattr(torch.ops.aten, f"{op.overloadpacket.__name__}_"), op._overloadname)


def has_tag(target: Any, tag: str) -> bool:
    return is_operator(target) and getattr(torch.Tag, tag, None) in target.tags


def decompose(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[fx.Graph, list[fx.Node]] | None:
    """Decompose a call of `op` on FX nodes into a graph of other functional ATen ops.

    Return that graph and the nodes that its placeholders stand for, or None if there is no such decomposition.
    """
    operands: list[fx.Node] = []
    fx.map_arg((tuple(args), dict(kwargs)), operands.append)
    try:
        from torch._decomp import decomposition_table
        from torch.fx.experimental.proxy_tensor import make_fx

        def call(*tensors: torch.Tensor) -> Any:
            supply = iter(tensors)
            filled_args, filled_kwargs = fx.map_arg((tuple(args), dict(kwargs)), lambda _: next(supply))
            results = decomposition_table[op](*filled_args, **filled_kwargs)
            return tuple(results) if isinstance(results, tuple) else results  # a named tuple would become a call

        # Detached, because the tracer would take one tensor given twice for one placeholder.
        samples = [operand.meta["val"].detach() for operand in operands]
        with torch.no_grad():
            graph = make_fx(call, tracing_mode="fake")(*samples).graph
    except Exception:  # no decomposition, or one that cannot be traced: the op runs whole instead
        return None
    for node in graph.nodes:
        target = node.target
        plain = not is_operator(target) or (target.namespace == "aten" and not target._schema.is_mutable)
        described = node.op != "call_function" or "val" in node.meta
        if node.op == "get_attr" or target is op or not plain or not described:
            return None
    return graph, operands
