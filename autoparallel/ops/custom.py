"""Specifications that users write for their own ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost, Interlude
from autoparallel.ir.nodes import Node, map_args
from autoparallel.ir.sharding.layout import Coords
from autoparallel.ir.sharding.route import ALL_REDUCE
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import kernel_seconds
from autoparallel.ops.local import LocalOp, bind
from autoparallel.ops.oracle import check_rule, sample_node
from autoparallel.ops.registry import SPECS, OpSpec
from autoparallel.ops.rule import Rule, from_notation
from compat import ops


def register_rule(
    op: Any,
    notation: str,
    *,
    linear_in_each: Sequence[int] = (),
    across: str = "",
    expand: Callable[..., Any] | None = None,
    cost: Callable[..., float] | None = None,
    check: Sequence[Any] | None = None,
) -> None:
    """Say how a `torch.library` op may be split, and what it costs. Every rank calls this, before capture.

    Args:
        op: The operator, or the function that `torch.library.custom_op` returned.
        notation: A pattern for each tensor argument and result. A name is a factor that may be split, `(a b)` is a
            dimension made of two, `_` is a dimension that stays whole, and `...` is any number of dimensions that
            broadcast. A factor that a result lacks is summed over.
        linear_in_each: The positions of the tensor arguments in which the op is linear.
        across: The factors, separated by spaces, that can be split only if the ranks communicate inside the op.
        expand: Runs in the op's place when one of those factors is split, as `expand(shard, *args)`. It has
            `shard.all_reduce(tensor, "sum" or "max")`, and `shard.size`, `shard.whole_size` and `shard.offset` of a
            factor. The planner prices its collectives by running it on `meta` tensors.
        cost: Returns the seconds of one rank's own work, as `cost(cluster, *args)`, where each tensor is that rank's
            shard on `meta`. By default the op is priced as one pass over its tensors.
        check: Real arguments, on which every split is first tried against the whole op.

    Raises:
        ValueError: If the notation is malformed or, with `check`, if it does not fit or gives a wrong result.
        TypeError: If `op` is not a torch operator.

    Example:
        >>> autoparallel.register_rule(my_product, "i k, k j -> i j", linear_in_each=(0, 1))
    """
    overload, factors = ops.overload_of(op), across.split()
    if notation.count("->") != 1:
        raise ValueError(f"A rule is written like 'i k, k j -> i j', with one arrow; got {notation!r}.")
    if bool(factors) != (expand is not None):
        raise ValueError("Give both across and expand, or neither: expand runs when a factor of across is split.")

    def local(here: LocalOp, /, **args: Any) -> Any:
        assert expand is not None
        positional, keywords = ops.call_arguments(overload, args)
        return expand(here, *positional, **keywords)

    def build(node: Node) -> Rule:
        fields = {"synced": factors, "indexed": factors, "local": local} if expand else {}
        try:
            rule = from_notation(node, notation, linear=[(at,) for at in linear_in_each], foreign=True, **fields)
            for factor in set(factors) - rule.sizes.keys():
                raise ValueError(f"it has no factor {factor!r}, which across names")
        except ValueError as error:
            raise ValueError(f"The rule {notation!r} does not fit {node.kind} on {node.operands}: {error}.") from None
        return rule

    if check is not None:
        node, operands, results = sample_node(overload, check, {})
        check_rule(node, build(node), operands, results)
    SPECS[ops.operator_name(overload)] = OpSpec(build, cost=functools.partial(_cost, cost))


class _RecordingRank:
    """A stand-in for the first rank of a mesh, on `meta`. It records each collective instead of running it."""

    def __init__(self, coords: Coords) -> None:
        self.coords, self.device, self.collectives = coords, torch.device("meta"), list[Interlude]()

    def all_reduce(self, tensor: torch.Tensor, reduction: str, axis: int) -> torch.Tensor:
        self.collectives.append(Interlude(ALL_REDUCE, (axis,), tensor.nbytes))
        return tensor

    def rank_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("An expansion can communicate only by all_reduce.")

    collective = rank_group


def _cost(seconds: Callable[..., float] | None, op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the user's estimate of the op's own work, and the collectives that its expansion really makes."""
    node, rank = op.node, _RecordingRank((0,) * len(op.strategies.mesh))
    if node.scalars:  # it takes a number that depends on data, and so is never split
        return Cost(kernel_seconds(op, cluster))
    shapes = iter(op.operand_shapes())
    args = map_args(node.args, lambda value: torch.empty(next(shapes), dtype=value.dtype, device="meta"))
    if op.strategies.exchanges[op.choice]:
        call = bind(node, LocalOp(op, rank), dict(args))
        call.function(*call.args, **call.kwargs)
    positional, keywords = ops.call_arguments(node.op, args)
    own = float(seconds(cluster, *positional, **keywords)) if seconds else kernel_seconds(op, cluster)
    return Cost(own, rank.collectives)
