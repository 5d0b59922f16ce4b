"""Find the ops whose split users ask about, and describe those splits in the usual words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autoparallel.ir.kinds import ATTENTIONS, GROUPED_PRODUCTS, MATRIX_PRODUCTS
from autoparallel.ir.nodes import TAKE_PART, Graph, Node
from autoparallel.ir.sharding.layout import PENDING
from autoparallel.ir.sharding.placements import Codes
from autoparallel.ops.choices import Part, StrategySet
from autoparallel.ops.moe.kinds import ROUTE
from autoparallel.ops.registry import is_heavy
from autoparallel.schedule.placed import Placed


class KeyOp(NamedTuple):
    """A forward op that reads a weight or is bound by arithmetic. `operand` is the position of its largest weight."""

    node: Node
    parameter: Node | None
    operand: int

    @property
    def module(self) -> str:
        """The module that reports list the op under, which is usually the one that runs it.

        If an enclosing module reads the weight, as `nn.MultiheadAttention` does, it is the weight's owner.
        """
        reader = self.node.module
        owner = (self.parameter or self.node).module
        return owner if not reader or owner.startswith(f"{reader}.") else reader


def key_ops(graph: Graph) -> list[KeyOp]:
    found, weights = [], graph.weights
    for node in graph.nodes:
        if node.differentiates or node.is_boundary or node in weights or node.kind in (TAKE_PART, ROUTE):
            continue
        read = [at for at, value in enumerate(node.operands) if value.node in weights]
        if read:
            at = max(read, key=lambda at: node.operands[at].numel)
            found.append(KeyOp(node, weights[node.operands[at].node], at))
        elif is_heavy(node):
            found.append(KeyOp(node, None, 0))
    return found


def describe(
    op: KeyOp, strategies: StrategySet, choice: int, stored: Codes, axis_names: Sequence[str], placed: Placed
) -> str:
    """Return an op's layout in words, such as "FSDP over dp, column-parallel over tp"."""
    axes: dict[str, list[str]] = defaultdict(list)
    for axis, name in enumerate(axis_names):
        if strategies.mesh[axis] > 1 and axis != placed.stage_axis:
            sharded = bool(stored) and stored[axis] != "R"
            axes[_by_batch(sharded) if placed.per_rank else _word(op, strategies, choice, axis, sharded)].append(name)
    return ", ".join(f"{word} over {' and '.join(names)}" for word, names in axes.items()) or "whole, on one device"


def _by_batch(sharded: bool) -> str:
    return "FSDP" if sharded else "data-parallel"


def _word(op: KeyOp, strategies: StrategySet, choice: int, axis: int, sharded: bool) -> str:
    step = strategies.choices[choice][axis]
    if not isinstance(step, Part):
        word = "replicated" if step is None else "on partial sums"
        return f"{word} (stored sharded)" if sharded else word
    if step.goes_home:
        return "expert-parallel"
    if op.parameter and strategies.operand_layouts[op.operand][choice][axis] is not None:
        word = _tensor_parallel_word(op, strategies, step, strategies.result_layouts[0][choice][axis] == PENDING)
        return word if sharded else f"{word} (stored whole)"
    if step.is_batch:
        return _by_batch(sharded)
    if op.parameter:
        return "sequence-parallel with FSDP" if sharded else "sequence-parallel"
    if step.factor == "s" and op.node.kind in ATTENTIONS:
        return "context-parallel"
    return "head-parallel" if op.node.kind in ATTENTIONS else "tensor-parallel"


def _tensor_parallel_word(op: KeyOp, strategies: StrategySet, step: Part, summed: bool) -> str:
    if not is_heavy(op.node):
        return "vocabulary-parallel" if summed and op.node.kind == "aten::embedding" else "feature-parallel"
    dims = strategies.rule.operands[op.operand]
    if len(dims) == 3 and op.node.kind in MATRIX_PRODUCTS | GROUPED_PRODUCTS and step.factor in dims[0]:
        return "expert-parallel"
    return "row-parallel" if summed else "column-parallel"
