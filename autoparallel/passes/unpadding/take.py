"""The op that takes a value from one list of tokens to another, or between a list and the padded batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.registry import OpSpec, register, unsplit
from autoparallel.ops.rule import Rule
from autoparallel.ops.step_cache import step_value
from autoparallel.passes.unpadding.places import Place

TAKE = "autoparallel::take_tokens"  # also the key of the step's lists in its cache


class Form(NamedTuple):
    """A flat form of a value: the number of its list, and where the tokens lie in the value at its padded shape."""

    tokens: int
    place: Place


@dataclass(frozen=True)
class Take:
    """A change from one form to another, where None is the padded `shape`. Tokens that the source lacks are zeros.

    A list has a few spare places. They get `fill`, or with None a copy of a real token, so that they stay finite.
    """

    source: Form | None
    target: Form | None
    shape: Shape
    fill: int | None

    @property
    def lists(self) -> list[int | None]:
        return [form and form.tokens for form in (self.source, self.target)]


def _rule(node: Node) -> Rule:
    take = node["take"]

    def run(x: Tensor) -> Tensor:
        return step_value(TAKE).take(x, take)

    def adapt(here: Any, args: Mapping[str, Any]) -> dict[str, Any]:
        return {"op": run, "x": args["x"]}

    return unsplit(node, adapt=adapt)


def _cost(op: ShardedOp, cluster: Cluster) -> Cost:
    moved = min(op.node.operands[0].nbytes, op.node.result.nbytes)
    return Cost(3 * cluster.launch_seconds + kernels.stream_seconds(3 * moved + op.node.result.nbytes, cluster))


register(TAKE, OpSpec(_rule, cost=_cost, may_send=True))
