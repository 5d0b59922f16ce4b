"""Wrap a node's kernel so that its replicas agree, and so that a compiler keeps what makes them agree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from autoparallel.ir.nodes import Node
from autoparallel.ops.local import LocalOp
from autoparallel.ops.registry import UNORDERED, is_random, spec_of
from autoparallel.schedule.lower.seeding import seeded
from autoparallel.schedule.placed import Placed
from compat import kernels
from compat.compile.opaque import Opaque


def wrapped(
    kernel: Callable[..., Any], node: Node, here: LocalOp, placed: Placed, first_draw: int
) -> Callable[..., Any]:
    """Return the kernel, wrapped where it must be seeded, add in a fixed order, or be opaque to a compiler.

    A random node's function takes the call's seed first. Compiled and eager runs draw the same numbers.
    """
    function, on_blanks = kernel, _on_blanks(kernel, here)
    if placed.must_round_alike(node) and _may_be_unordered(node, here):
        function = kernels.in_fixed_order(function)
    if is_random(node, here.rule):
        if not (spec_of(node).is_random or here.rule.foreign):
            function = _on_packed(function)
        function = seeded(function, placed.graph.position[node] - first_draw, here.shard_number, here.rank.device)
        return Opaque(function, lambda seed, /, *args, **kwargs: on_blanks(*args, **kwargs))
    if here.rule.opaque or function is not kernel:
        return Opaque(function, on_blanks)
    return kernel


def _on_blanks(kernel: Callable[..., Any], here: LocalOp) -> Callable[..., Any]:
    if here.rule.shapes:
        return functools.partial(here.rule.shapes, here)
    takes_blanks = (here.rule.takes_blanks or here.group) and not here.is_empty
    return functools.partial(kernel, is_blank=True) if takes_blanks else kernel


def _may_be_unordered(node: Node, here: LocalOp) -> bool:
    """Return whether the op may add in a varying order. That is assumed of any ATen op with no rule."""
    is_unknown = here.rule.fallback and node.kind.startswith("aten::")
    return is_unknown or (node.kind in UNORDERED and node.args.get("transposed", True))


def _on_packed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a random op so that its tensor arguments are packed in memory first.

    Numbers are drawn in the order of memory, and on CUDA in vectors whose length depends on the address.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(kernels.packed(arg) if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)

    return call
