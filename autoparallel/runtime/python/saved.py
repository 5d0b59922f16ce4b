"""Keep gathered weights out of what autograd saves, and count the bytes of all that it does save."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoparallel.runtime.python.gatherer import Pass, Place
from compat.eager.gathered import gathered_base, saved_tensor_hooks
from compat.python.hooks import versions


class Activations:
    """Counts the bytes that one model's saved tensors hold at this moment."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._holders: Counter[int] = Counter()

    def add(self, address: int, nbytes: int, holders: int) -> None:
        before = self._holders.pop(address, 0)
        if before + holders:
            self._holders[address] = before + holders
        self.nbytes += nbytes * (bool(before + holders) - bool(before))

    def count_while_alive(self, owner: object, nbytes: int) -> None:
        """Count `nbytes` until `owner` is freed, for saved tensors that no hook sees."""
        self.add(-id(owner), nbytes, 1)
        weakref.finalize(owner, self.add, -id(owner), nbytes, -1)


def _changed(what: str) -> RuntimeError:
    return RuntimeError(
        f"One of the variables needed for gradient computation has been modified by an inplace operation: {what}."
    )


class _Activation:
    """A saved activation that checks its own version, which autograd does not do for a tensor that a hook packed."""

    __slots__ = ("_changes", "_counter", "_memory", "_tensor")

    def __init__(self, tensor: Tensor, counter: Activations) -> None:
        self._counter = counter
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()  # or an output would hold itself
        self._changes, self._memory = versions([tensor]), None
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            self._memory = storage.data_ptr(), storage.nbytes()
            counter.add(*self._memory, 1)

    def __call__(self) -> Tensor:
        if versions([self._tensor]) != self._changes:
            raise _changed(f"a tensor of shape {tuple(self._tensor.shape)}")
        return self._tensor

    def __del__(self) -> None:
        if self._memory:
            self._counter.add(*self._memory, -1)


class _Weight:
    """A saved view of a gathered weight. It keeps only the view's geometry, and backward gathers the weight again."""

    __slots__ = ("_changes", "_during", "_geometry", "_place")

    def __init__(self, view: Tensor, base: Tensor, place: Place, during: Pass) -> None:
        self._during, self._place, self._changes = during, place, versions([place.unit.parameters[place.at]])
        self._geometry = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def __call__(self) -> Tensor:
        during, place, (shape, stride, offset) = self._during, self._place, self._geometry
        if versions([place.unit.parameters[place.at]]) != self._changes:
            with during.gatherer.team.peers.propagate_errors():
                raise _changed("a parameter, after the forward that used it")
        during.begin()
        whole = during.gatherer.whole(place, during)
        return whole.as_strided(shape, stride, whole.storage_offset() + offset)


def saving(during: Pass, frees_weights: bool, counter: Activations) -> contextlib.AbstractContextManager[Any]:
    """Return the context in which a call's Python runs. Hooks that the caller has set still get the activations."""
    outer = saved_tensor_hooks()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        base, place = gathered_base(tensor)
        if place and frees_weights:
            return _Weight(tensor, base, place, during)
        if outer:
            packed = outer[0](tensor)
            return lambda: outer[1](packed)
        return _Activation(tensor, counter)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed())
