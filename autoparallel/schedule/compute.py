"""The instruction that runs one of the model's ops on a rank's shards."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import fx

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost
from autoparallel.ir.convert import embeds_function
from autoparallel.ir.nodes import Node, map_args
from autoparallel.ops.cost import CostCache, workspace_nbytes
from autoparallel.ops.fusible import is_fusible
from autoparallel.ops.local import KernelCall, LocalOp, bind, laid_out_as
from autoparallel.ops.registry import is_random, spec_of
from autoparallel.schedule.instructions import Instruction
from autoparallel.schedule.lower.calls import wrapped
from autoparallel.schedule.placed import Placed
from compat import ops

if TYPE_CHECKING:
    from autoparallel.schedule.lower.emit import Code


@dataclass(eq=False, slots=True)
class Compute(Instruction):
    """Run `node` under the strategy that the plan has chosen. Its `OpSpec` gives the cost and the kernel."""

    only_state: bool = False  # nothing reads its results, except the state that it keeps for backward
    is_started: bool = False  # its first input is the handle of its op's `HeadStart`

    does_arithmetic = True

    @property
    def is_view(self) -> bool:
        return self.node.is_view

    def draws(self, placed: Placed) -> bool:
        return is_random(self.node, placed.strategy_sets[self.node].rule)

    def group_axes(self, placed: Placed) -> tuple[int, ...]:
        return placed.group_axes(self.node)

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        return costs.of(placed.op(self.node, self.only_state, self.is_started))

    def workspace_nbytes(self, placed: Placed, cluster: Cluster) -> int:
        return workspace_nbytes(placed.op(self.node, is_started=self.is_started), cluster)

    @property
    def host_calls(self) -> float:
        return not self.node.is_view

    def fuses(self, placed: Placed) -> bool:
        node, strategies = self.node, placed.strategy_sets[self.node]
        return node.is_view or (is_fusible(node, strategies.rule) and not strategies.exchanges[placed.choices[node]])

    def sends(self, placed: Placed) -> bool:
        return bool(placed.group_axes(self.node)) or spec_of(self.node).may_send

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        node = self.node
        return (
            placed.graph.signatures[node],
            placed.op(node, self.only_state)[1:],
            node.backward,
            tuple(value.stride for value in node.operands),
            placed.graph.position[node] - first_draw if self.draws(placed) else None,
            node if embeds_function(node) else None,
        )

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        node, placed = self.node, code.placed
        here, operands = (
            LocalOp(placed.op(node, self.only_state), code.rank, code.position),
            inputs[: len(node.operands)],
        )
        if here.rule.foreign:
            pairs = zip(operands, node.operands, strict=True)
            operands = [code.call(laid_out_as, "restride", [x, value.shape, value.stride]) for x, value in pairs]
        tensors, scalars = iter(operands), iter(inputs[len(node.operands) :])
        args = map_args(node.args, lambda value: next(tensors if value.dtype else scalars))
        call = bind(node, here, {name: code.lifted(arg) for name, arg in args.items()})
        if self in code.overwritten and call.function is node.op:
            call = KernelCall(*_in_place_call(node, args, code.overwritten[self]))
        function = wrapped(call.function, node, here, placed, code.first_draw)
        positional = (code.seed, *call.args) if self.draws(placed) else call.args
        result = code.call(function, node.kind.rpartition("::")[2].strip("_"), positional, call.kwargs)
        return code.unpack(result, [value.index for value in node.values]) if node.packed else [result]


def _in_place_call(node: Node, args: Mapping[str, Any], operand: int) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return the operator that writes over that operand, and its arguments."""
    if operand:
        args = {**args, "self": args["other"], "other": args["self"]}
    positional, keywords = ops.call_arguments(node.op, args)
    if node.kind.endswith("_backward"):
        return node.op.overloadpacket.grad_input, positional, keywords | {"grad_input": positional[0]}
    return ops.in_place_variant(node.op), positional, keywords
