"""Which rule a node gets."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from autoparallel.graph.nodes import Node
from autoparallel.graph.rewrite import FACTORIES
from autoparallel.rules.rule import MisfitError, Rule, from_notation, letters, make
from compat import ops

Builder: TypeAlias = Callable[[Node], Rule | None]

BUILDERS: dict[str, Builder] = {}
POINTWISE = "pointwise"  # the key of the rule for all ops with that tag
HEAVY: set[str] = set()  # ops bound by arithmetic; the rest are bound by memory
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


def rule(names: str, heavy: bool = False) -> Callable[[Builder], Builder]:
    """Register a function that builds the rule of the named ops. It returns None where it knows no split."""

    def register(builder: Builder) -> Builder:
        BUILDERS.update(dict.fromkeys(qualified(names), builder))
        if heavy:
            HEAVY.update(qualified(names))
        return builder

    return register


def table(names: str, notation: str, **options: Any) -> None:
    rule(names)(lambda node: from_notation(node, notation, **options))


def builder_of(node: Node) -> Builder | None:
    return BUILDERS.get(node.kind) or (BUILDERS[POINTWISE] if ops.has_tag(node.op, POINTWISE) else None)


def has_rule(node: Node) -> bool:
    return builder_of(node) is not None or not node.operands or node.kind in FACTORIES


def is_heavy(node: Node) -> bool:
    return node.kind in HEAVY


def rule_of(node: Node) -> Rule:
    builder, found = builder_of(node), None
    guessed = not all(value.is_static for value in (*node.operands, *node.values))
    known = not guessed and (builder is BUILDERS[POINTWISE] or not node.scalars)
    # Our own ops need their rule whatever their sizes, since it says how they run.
    if builder and (known or node.kind.startswith("autoparallel::")):
        with contextlib.suppress(MisfitError):  # a form of the op that its rule does not foresee
            found = builder(node)
    if found is None or (found.fixed and guessed):
        fallback = known and bool(node.operands) and not node.manual and not node.scalars
        return unsplit(node, fallback=fallback, foreign=builder is None or fallback)
    # Inside local_map each rank has tensors of its own, so there is nothing to share out.
    if (node.manual or not known) and not found.fixed:
        return replace(found, whole=frozenset(found.sizes), linear=())
    return found


def unsplit(node: Node, **fields: Any) -> Rule:
    """Every rank runs the op on whole tensors."""
    operands = [["_"] * value.ndim for value in node.operands]
    return make(node, operands, [["_"] * value.ndim if value else [] for value in node.results], **fields)


def along(node: Node, dims: list[int], **options: Any) -> Rule:
    """For an op that mixes elements along `dims` and treats every other dimension independently."""
    ndim = max(value.ndim for value in (*node.operands, *node.values))
    mixed = {dim % max(ndim, 1) for dim in dims}
    pattern = ["_" if dim in mixed else label for dim, label in enumerate(letters(ndim))]
    operands = [pattern[ndim - value.ndim :] for value in node.operands]
    return make(node, operands, [pattern[ndim - v.ndim :] if v else [] for v in node.results], **options)
