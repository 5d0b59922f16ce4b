"""The table of op specifications, which is all that the other stages know of a particular op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost
from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.rewrite import FACTORIES
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.rule import MisfitError, Rule, from_notation, letters, make
from compat import ops

Builder: TypeAlias = Callable[[Node], Rule | None]


class HeadStart(NamedTuple):
    """The first sends of an op, which may start before other work that the op does not depend on.

    They read the op's first operands, and return a handle that the op then takes in place of the very first.

    Attributes:
        operands: Returns how many operands they read.
        cost: Returns their time and their collectives, for which they do not wait.
        nbytes: Returns the bytes that they hold until the op has run.
        kernel: Returns the function of those operands that one rank calls.
    """

    operands: Callable[[Node], int]
    cost: Callable[[ShardedOp, Cluster], Cost]
    nbytes: Callable[[ShardedOp], int]
    kernel: Callable[[Node], Callable[..., Any]]


@dataclass(frozen=True)
class OpSpec:
    """Everything that is particular to one op. Most ops need only a rule.

    Attributes:
        rule: Returns how a node may be split and what a rank then runs, or None if it knows no split.
        is_heavy: Whether arithmetic bounds the op's time. Memory bounds that of the others.
        positions: For attention, the factor of the queries' positions. Its other factors are the batch and the heads.
        takes_stacks: Whether the op multiplies by each matrix of a three-dimensional operand separately.
        cost: Returns a rank's time and its collectives. By default they follow from the rule and the sizes.
        workspace: Returns the bytes that the op holds while it runs, besides its operands and results.
        may_recompute: Whether backward may run the op again instead of keeping its results.
        may_send: Whether the op decides in each step to communicate, so that it is never compiled or reordered.
        head_start: For an op that sends before it computes, the part that other work may overlap.
        is_state: Returns whether a result is opaque, so that only later ops on the same shard can read it.
        makes_state_alone: Whether the op does less work when only its last result, the state, is read.
        is_random: Returns whether a node draws random numbers, by position and whatever its operands' strides.
        follow_padding: Takes the place of the rule in the proof that padding changes nothing.
        find_nonlinear: Takes the place of `linearity.find_nonlinear`, for an op that holds other ops.
        details: Returns entries for `Plan.details`, once for each plan whose graph has the op.
    """

    rule: Builder | None = None
    is_heavy: bool = False
    positions: str = ""
    takes_stacks: bool = False
    cost: Callable[[ShardedOp, Cluster], Cost] | None = None
    workspace: Callable[[ShardedOp, Cluster], int] | None = None
    may_recompute: bool = True
    may_send: bool = False
    head_start: HeadStart | None = None
    is_state: Callable[[Value], bool] | None = None
    makes_state_alone: bool = False
    is_random: Callable[[Node], bool] | None = None
    follow_padding: Callable[..., Any] | None = None
    find_nonlinear: Callable[..., Node | None] | None = None
    details: Callable[..., Any] | None = None


SPECS: dict[str, OpSpec] = {}  # keyed by the operator's name without its overload
_UNKNOWN = OpSpec()
POINTWISE = "pointwise"  # the key of the rule for all ops that torch tags as pointwise
# CUDA's kernels for these add or write in no fixed order, so two ranks that repeat one may get different results.
UNORDERED = frozenset(
    f"aten::{name}"
    for names in (
        "index_add index_reduce index_copy index_put _unsafe_index_put put",
        "scatter scatter_add scatter_reduce cumsum convolution",
    )
    for name in names.split()
)


def qualified(names: str) -> list[str]:
    return [name if "::" in name else f"aten::{name}" for name in names.split()]


def register(names: str, spec: OpSpec) -> None:
    SPECS.update(dict.fromkeys(qualified(names), spec))


def rule(names: str, heavy: bool = False, **fields: Any) -> Callable[[Builder], Builder]:
    """Return a decorator that registers the rule builder of the named ops. Keywords are other `OpSpec` fields."""

    def decorate(builder: Builder) -> Builder:
        register(names, OpSpec(builder, heavy, **fields))
        return builder

    return decorate


def table(names: str, notation: str, **options: Any) -> None:
    rule(names)(lambda node: from_notation(node, notation, **options))


def spec_of(node: Node) -> OpSpec:
    return SPECS.get(node.kind, _UNKNOWN)


def builder_of(node: Node) -> Builder | None:
    return spec_of(node).rule or (SPECS[POINTWISE].rule if ops.has_tag(node.op, POINTWISE) else None)


def has_rule(node: Node) -> bool:
    return builder_of(node) is not None or not node.operands or node.kind in FACTORIES


def is_heavy(node: Node) -> bool:
    return spec_of(node).is_heavy


def is_kernel_state(value: Value) -> bool:
    """Return whether only later ops on the same shard can read a value, so that it must not be moved."""
    is_state = spec_of(value.node).is_state
    return is_state is not None and is_state(value)


def is_last_result(value: Value) -> bool:
    return value is value.node.results[-1]


def is_random(node: Node, rule: Rule) -> bool:
    """Return whether a node may draw random numbers. An unknown op from outside ATen is assumed to."""
    if decide := spec_of(node).is_random:
        return decide(node)
    foreign = rule.fallback and not node.kind.startswith("aten::")
    return foreign or rule.draws or ops.has_tag(node.op, "nondeterministic_seeded")


def rule_of(node: Node) -> Rule:
    builder, found = builder_of(node), None
    guessed = not all(value.is_static for value in (*node.operands, *node.values))
    known = not guessed and (builder is SPECS[POINTWISE].rule or not node.scalars)
    # Our own ops need their rule whatever their sizes, since it says how they run.
    if builder and (known or node.kind.startswith("autoparallel::")):
        with contextlib.suppress(MisfitError):  # a form of the op that its rule does not foresee
            found = builder(node)
    if found is None or (found.fixed and guessed):
        fallback = known and bool(node.operands) and not node.manual and not node.scalars
        return unsplit(node, fallback=fallback, foreign=builder is None or fallback)
    # Inside local_map each rank has tensors of its own, so there is nothing to split.
    if (node.manual or not known) and not found.fixed:
        return replace(found, whole=frozenset(found.sizes), linear=())
    return found


def unsplit(node: Node, **fields: Any) -> Rule:
    """Return a rule under which every rank runs the op on whole tensors."""
    operands = [["_"] * value.ndim for value in node.operands]
    return make(node, operands, [["_"] * value.ndim if value else [] for value in node.results], **fields)


def along(node: Node, dims: list[int], **options: Any) -> Rule:
    """Return the rule of an op that mixes elements along `dims` and treats every other dimension independently."""
    ndim = max(value.ndim for value in (*node.operands, *node.values))
    mixed = {dim % max(ndim, 1) for dim in dims}
    pattern = ["_" if dim in mixed else label for dim, label in enumerate(letters(ndim))]
    operands = [pattern[ndim - value.ndim :] for value in node.operands]
    return make(node, operands, [pattern[ndim - v.ndim :] if v else [] for v in node.results], **options)
