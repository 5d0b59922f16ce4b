"""Rules that users write for their own ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autoparallel.graph.nodes import Node
from autoparallel.rules.oracle import check_rule, sample_node
from autoparallel.rules.registry import BUILDERS
from autoparallel.rules.rule import Rule, from_notation
from compat import ops


def register_rule(
    op: Any, notation: str, *, linear_in_each: Sequence[int] = (), check: Sequence[Any] | None = None
) -> None:
    """Say how a `torch.library` op may be split, as in `register_rule(my_op, "i k, k j -> i j")`.

    The notation has a pattern for each tensor argument and result. A name is a factor that may be split, `(a b)` a
    dimension made of two, `_` a dimension that stays whole, and `...` any number of dimensions that broadcast. A
    factor that a result lacks is summed over. `linear_in_each` lists the tensor arguments in which the op is linear.
    `check` holds real arguments: the rule is first tried on them, and refused with a ValueError if it is wrong.
    """
    overload = ops.overload_of(op)
    if notation.count("->") != 1:
        raise ValueError(f"A rule is written like 'i k, k j -> i j', with one arrow; got {notation!r}.")

    def build(node: Node) -> Rule:
        try:
            return from_notation(node, notation, linear=[(position,) for position in linear_in_each], foreign=True)
        except ValueError as error:
            raise ValueError(f"The rule {notation!r} does not fit {node.kind} on {node.operands}: {error}.") from None

    if check is not None:
        node, operands, results = sample_node(overload, check, {})
        check_rule(node, build(node), operands, results)
    BUILDERS[ops.operator_name(overload)] = build
