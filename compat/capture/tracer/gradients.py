"""Checks and repairs on the gradients that autograd computes during a trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from compat.errors import UnsupportedError


def tied_to(result: Any, gradients: Sequence[Any], node_of: Callable[[Any], fx.Node | None]) -> Any:
    """Return a result of hand-written backward code in a form that depends on the `gradients` that it was given.

    Eager mode runs such code only if a gradient arrives, even if it then ignores that gradient, as one that injects
    an auxiliary loss does. A graph skips only what depends on gradients that do not arrive.
    """
    given = [each for each in gradients if isinstance(each, Tensor)]
    sources, waiting = set(map(node_of, given)), [node_of(result)]
    if None in waiting or None in sources or not given:
        return result
    seen = set(waiting)
    for node in waiting:
        if node in sources:
            return result
        new = [each for each in node.all_input_nodes if each not in seen] if node and _is_backward(node) else []
        seen.update(new)
        waiting += new
    zeros = [each.new_zeros((), dtype=result.dtype) for each in given]
    return result + sum(zeros[1:], zeros[0])


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("backward", True)


def refuse_sparse_gradients(functions: Iterable[Any], place_of: Callable[[Any], str]) -> None:
    """Raise if one of these autograd nodes gives a sparse gradient."""
    for function in functions:
        if getattr(function, "_saved_sparse", False) or getattr(function, "_saved_sparse_grad", False):
            raise sparse_gradient(place_of(function))


def sparse_gradient(place: str) -> UnsupportedError:
    return UnsupportedError(
        f"{place} has a sparse gradient, and sparse gradients cannot be sharded",
        "Make it dense: leave out `sparse=True` or `sparse_grad=True`, and use an optimizer for dense gradients.",
        final=True,
    )
