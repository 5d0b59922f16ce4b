"""Parameters that a model has replaced, while optimizers, lists or moving averages may still hold them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from compat.eager.autograd import AttributesAndHooks


class _Moved(nn.Parameter):
    """A replaced parameter, which forwards every op and property to the parameter that took its place."""

    _successor: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__hash__":  # it stays a key of an optimizer's state
            return id(args[0])
        args, kwargs = tree_map_only(_Moved, successor_of, (args, kwargs or {}))
        if name == "__set__":  # the successor's class may override the property
            return setattr(args[0], func.__self__.__name__, args[1])
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_successor"], name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo[id(self._successor)] if id(self._successor) in memo else self._successor.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._successor.__reduce_ex__(protocol)


def successor_of(tensor: Tensor) -> Tensor:
    """Return the parameter that has taken this one's place, or else this one."""
    return tensor._successor if type(tensor) is _Moved else tensor


def hand_over(old: Any, new: Tensor) -> None:
    """Give `new` the attributes and hooks of `old`, which frees its memory and stands for `new` from then on."""
    AttributesAndHooks(old).put_on(new)
    old.grad, old.data = None, torch.empty(0, dtype=old.dtype, device=old.device)
    old.__class__ = _Moved
    old.__dict__ = {"_successor": new}


def take_back(old: Any, new: Tensor, values: Tensor) -> Tensor:
    """Undo `hand_over`, and return `old` holding `values`. If `old` is None, return a new parameter like `new`."""
    if old is None:
        old = nn.Parameter(values, new.requires_grad)
    else:
        old.__class__, old.__dict__ = nn.Parameter, {}
        old.requires_grad_(False).data = values
    AttributesAndHooks(new).put_on(old.requires_grad_(new.requires_grad))
    return old
