"""Call the hooks on parameters as DDP does: once in each backward, on the whole of this rank's own gradient.

Such a gradient exists only where a parameter is gathered for Python. Autograd would call the hooks on the ranks'
average, so it is kept from calling them again.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.shards import Sharding
from compat.dtensor.tensor import plain
from compat.eager.autograd import backward_id, will_run
from compat.eager.leaf_hooks import Conversion, Hook, divert_hooks, hooks_on


class _Sum:
    """Adds up the terms that several nodes of autograd give, until the last of them in a backward has run."""

    def __init__(self) -> None:
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self.open: dict[int, tuple[set[Any], list[Tensor]]] = {}  # the nodes that have run and their sum, by backward

    def add(self, node: Any, term: Tensor | None) -> Tensor | None:
        """Return the sum if `node` is the last, and else None."""
        done, terms = self.open.pop(backward_id(), (set(), []))
        done.add(node)
        terms = terms if term is None else [terms[0] + term if terms else term]
        if not any(each not in done and will_run(each) for each in self.nodes):
            return terms[0] if terms else None
        self.open[backward_id()] = done, terms
        return None


@dataclass
class _Backward:
    """What has happened to one parameter's gradient in one backward."""

    delivered: Tensor | None = None  # the average of the gradients that the hooks have had
    has_changed: bool | Tensor = False  # whether they have changed this rank's
    is_all: bool = False  # whether that average is all that the parameter gets


class Hooked:
    """The hooks on one parameter. The autograd nodes that give terms of its gradient join `own` or `averaged`."""

    def __init__(self, name: str, peers: Peers) -> None:
        self.name, self._peers = name, peers
        self.own, self.averaged = _Sum(), _Sum()
        self._backwards = defaultdict[int, _Backward](_Backward)

    def reset(self) -> None:
        """Drop what earlier backwards have left."""
        for each in self._backwards, self.own.open, self.averaged.open:
            each.clear()

    def take_own(self, node: Any, parameter: Tensor, term: Tensor | None) -> Tensor | None:
        """Take a term of this rank's gradient. After the last, return what the hooks make of the sum."""
        if (gradient := self.own.add(node, None if term is None else term.to(parameter.dtype))) is None:
            return None
        for hook in hooks_on(parameter):
            with self._peers.propagate_errors():
                gradient, has_changed = _call(hook, gradient)
            self._backwards[backward_id()].has_changed |= has_changed
        return gradient

    def take_averaged(self, node: Any, parameter: Tensor, term: Tensor | None) -> Tensor | None:
        """Take a term of the ranks' average. After the last, return the sum, which the hooks will then not get."""
        gradient = self.averaged.add(node, term)
        self._backwards[backward_id()].delivered = gradient if hooks_on(parameter) else None
        return gradient

    def at_leaf(self, hook: Hook, gradient: Tensor) -> Tensor | None:
        """Stand in for a hook where autograd calls it.

        If the gradient has a term that did not come through `take_own`, the hook may only read the average.
        """
        now = self._backwards[backward_id()]
        now.is_all, now.delivered = now.is_all or gradient is now.delivered, None
        if isinstance(hook, Conversion):
            return hook(gradient)
        if now.is_all:
            return None
        with self._peers.propagate_errors():
            result, has_changed = _call(hook, plain(gradient))
            if self._peers.group is None:  # there is one rank, whose own gradient this is
                return Sharding.of(gradient).shard(result) if isinstance(gradient, DTensor) else result
            if now.has_changed or has_changed:
                raise RuntimeError(
                    f"A hook changes the gradient of {self.name}. It should get this rank's own gradient, but a part "
                    "of that is already averaged over the ranks. Register the hook before forward and use the "
                    "parameter only inside the model's calls, or else change `.grad` after backward."
                )
        return None


def _call(hook: Hook, gradient: Tensor) -> tuple[Tensor, bool | Tensor]:
    """Return the gradient that a hook leaves, and whether the hook has replaced it or written to it."""
    before, result = gradient.detach().clone(), hook(gradient)
    if result is None or result is gradient:
        return gradient, ~torch.isclose(before.to_dense(), gradient.to_dense(), rtol=0, atol=0, equal_nan=True).all()
    if (result.shape, result.dtype) != (gradient.shape, gradient.dtype):
        raise RuntimeError("A hook on a parameter has changed the shape or the dtype of its gradient.")
    return plain(result), True


class ParameterHooks:
    """The hooks on one model's parameters, if each rank has a gradient of its own."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._named: list[tuple[str, Tensor]] = []
        self._hooked: dict[int, Hooked] = {}  # by the parameter's id

    def follow(self, model: nn.Module) -> None:
        self._named = list(model.named_parameters()) if self._team.settings.per_rank else []
        self.refresh()

    def refresh(self) -> None:
        """Take over the hooks that the parameters have now."""
        earlier, self._hooked = self._hooked, {}
        for name, parameter in self._named:
            if parameter.requires_grad and hooks_on(parameter):
                hooked = self._hooked[id(parameter)] = earlier.get(id(parameter)) or Hooked(name, self._team.peers)
                divert_hooks(parameter, hooked.at_leaf)

    def begin_call(self) -> None:
        self.refresh()
        for hooked in self._hooked.values():
            hooked.reset()

    def among(self, parameters: Iterable[Tensor]) -> dict[int, Hooked]:
        """Return, by position, those of the parameters whose hooks need a gradient before it is averaged."""
        if not self._hooked or self._team.peers.group is None:
            return {}
        return {at: self._hooked[id(each)] for at, each in enumerate(parameters) if id(each) in self._hooked}
