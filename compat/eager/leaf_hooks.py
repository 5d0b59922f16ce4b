"""The hooks that `register_hook` has put on a leaf of autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Hook = Callable[[Tensor], Any]
Through = Callable[[Hook, Tensor], Any]


class Conversion(NamedTuple):
    """A hook of ours, which gives a gradient the form that its leaf needs."""

    convert: Callable[[Tensor], Tensor]

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.convert(gradient)


def convert_gradients(leaf: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    """Have a leaf convert its gradients from now on, unless it already does."""
    if not any(isinstance(_unwrapped(hook), Conversion) for hook in (leaf._backward_hooks or {}).values()):
        leaf.register_hook(Conversion(convert))


def hooks_on(leaf: Tensor) -> list[Hook]:
    """Return the user's hooks on a leaf, in the order in which autograd calls them."""
    hooks = map(_unwrapped, (leaf._backward_hooks or {}).values())
    return [hook for hook in hooks if not isinstance(hook, Conversion)]


def divert_hooks(leaf: Tensor, through: Through | None) -> None:
    """Make autograd call `through(hook, gradient)` in place of each hook that a leaf has now, or undo that.

    Either way, the hooks skip a gradient that is None.
    """
    hooks: Any = leaf._backward_hooks or {}
    for key, hook in hooks.items():
        hooks[key] = functools.partial(_diverted, _unwrapped(hook), through)


def spare_hooks(ctx: Any, gradients: Sequence[Tensor | None]) -> None:
    """Make the hooks of each leaf whose gradient is None skip that None.

    The engine would call them with it, whereas eager mode never reaches them.
    """
    for (node, _), gradient in zip(ctx.next_functions, gradients, strict=True):
        hooks: Any = node.variable._backward_hooks if gradient is None and hasattr(node, "variable") else None
        for key, hook in (hooks or {}).items():
            if _unwrapped(hook) is hook:
                hooks[key] = functools.partial(_diverted, hook, None)


def _diverted(hook: Hook, through: Through | None, gradient: Tensor | None) -> Any:
    if gradient is None:
        return None
    return through(hook, gradient) if through else hook(gradient)


def _unwrapped(hook: Any) -> Any:
    return hook.args[0] if getattr(hook, "func", None) is _diverted else hook
