"""Under `no_sync`, leave gradients as pending sums. They wait in `.grad`, and the next backward adds to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.cost.memory import local_nbytes
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import PENDING, Split, layout_of
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.writer import Carrying


def gradient_nbytes(placed: Placed) -> int:
    """Return the bytes of one copy of the parameters' gradients, on the rank that has the most."""
    nbytes = {node: local_nbytes(node.result, placed.layout(node.result), placed.mesh) for node in placed.graph.trained}
    return sum(placed.on_fullest_stage(nbytes).values())


class Accumulation:
    """The gradients of one program that may stay unreduced under `no_sync`, and whether the budget has room."""

    def __init__(self, placed: Placed, shardings: Mapping[Node, Sharding], plan: Plan) -> None:
        self.pending: dict[Node, Sharding] = {}  # the gradients that a DTensor can hold as they are computed
        nbytes = gradient_nbytes(placed)  # the loop counts the pending ones at their unreduced size
        for node in placed.graph.of_kind("parameter_gradient"):
            (value,), parameter = node.operands, (node.leader or node).result
            layout = placed.layout(value)
            codes = tuple(f"S{each.dim}" if isinstance(each, Split) else "P" if each else "R" for each in layout)
            is_plain = layout_of(codes, value.shape, placed.mesh) == layout and placed.sub_axes.admits(
                codes, value.shape
            )
            if PENDING in layout and is_plain:
                self.pending[node] = replace(shardings[node], codes=placed.sub_axes.gathered(codes))
                nbytes += local_nbytes(parameter, layout, placed.mesh)
                nbytes -= local_nbytes(parameter, placed.layout(parameter), placed.mesh)
        self._has_room = plan.peak_memory + nbytes <= plan.memory_budget

    def carrying(self, leaves: Mapping[Node, Tensor], reached: Sequence[Node], waits: bool) -> Carrying:
        """Return which gradients this backward leaves unreduced, and which earlier unreduced ones it adds to.

        `leaves` are the parameters whose `.grad` this backward adds to, with no hook that would see the total.
        """
        held, resumed = set(), set()
        for node in self.pending.keys() & reached:
            leaf = leaves.get(node.leader or node)
            if not isinstance(leaf, DTensor):
                continue
            if isinstance(leaf.grad, DTensor) and leaf.grad.placements == self.pending[node].placements:
                resumed.add(node)
            if waits and self._has_room and (leaf.grad is None or node in resumed):
                held.add(node)
        return Carrying(frozenset(held), frozenset(resumed))


def reduce_pending(parameters: Sequence[Tensor]) -> None:
    """Reduce the gradients that are still pending sums, since no backward has consumed them. Every rank calls this."""
    for parameter in parameters:
        gradient = parameter.grad
        if (
            isinstance(parameter, DTensor)
            and isinstance(gradient, DTensor)
            and gradient.placements != parameter.placements
        ):
            parameter.grad = gradient.redistribute(placements=parameter.placements)
