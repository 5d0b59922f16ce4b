"""Find the ops whose split users ask about, and describe those splits in the usual words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autoparallel.ir.kinds import FLOAT8_PRODUCTS
from autoparallel.ir.nodes import TAKE_PART, Graph, Node
from autoparallel.ir.sharding.layout import PENDING
from autoparallel.ir.sharding.placements import Codes
from autoparallel.ops.choices import Part, StrategySet
from autoparallel.ops.registry import is_heavy, is_kernel_state
from autoparallel.schedule.placed import Placed
from autoparallel.search.roles import CONTEXT, EXPERT, TENSOR, role_in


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
        if node.differentiates or node.is_boundary or node in weights or node.kind == TAKE_PART:
            continue
        read = [at for at, value in enumerate(node.operands) if value.node in weights]
        if read:
            at = max(read, key=lambda at: node.operands[at].numel)
            found.append(KeyOp(node, weights[node.operands[at].node], at))
        elif is_heavy(node) and not all(map(is_kernel_state, node.values)):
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
            word = _by_batch(sharded) if placed.per_rank else _word(op, strategies, choice, axis, sharded, placed.graph)
            axes[word].append(name)
    text = ", ".join(f"{word} over {' and '.join(names)}" for word, names in axes.items()) or "whole, on one device"
    return f"{text}, float8" if op.node.kind in FLOAT8_PRODUCTS else text


def _by_batch(sharded: bool) -> str:
    return "FSDP" if sharded else "data-parallel"


def _word(op: KeyOp, strategies: StrategySet, choice: int, axis: int, sharded: bool, graph: Graph) -> str:
    step = strategies.choices[choice][axis]
    if not isinstance(step, Part):
        word = "replicated" if step is None else "on partial sums"
        return f"{word} (stored sharded)" if sharded else word
    if step.goes_home:
        return "expert-parallel"
    role = role_in(op.node, strategies.rule, step, graph)
    if op.parameter and strategies.operand_layouts[op.operand][choice][axis] is not None:
        word = _tensor_parallel_word(op, role, strategies.result_layouts[0][choice][axis] == PENDING)
        return word if sharded else f"{word} (stored whole)"
    if step.is_batch:
        return _by_batch(sharded)
    if op.parameter:
        return "sequence-parallel with FSDP" if sharded else "sequence-parallel"
    return "context-parallel" if role == CONTEXT else "head-parallel" if role == TENSOR else "tensor-parallel"


def _tensor_parallel_word(op: KeyOp, role: str | None, summed: bool) -> str:
    if not is_heavy(op.node):
        return "vocabulary-parallel" if summed and op.node.kind == "aten::embedding" else "feature-parallel"
    return "expert-parallel" if role == EXPERT else "row-parallel" if summed else "column-parallel"
