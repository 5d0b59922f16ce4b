"""Record how forward's outputs are related in eager mode, which the graph's plain results no longer show."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from compat.capture.slots import Slot
from compat.capture.tracer.annotate import autograd_nodes


class Relations(NamedTuple):
    """The relations of each output, by its index, to other outputs and to inputs, parameters and buffers."""

    same: dict[int, Slot]  # the earlier slot that is the very same object
    aliases: dict[int, list[Slot]]  # the slots that share its memory
    upstream: dict[int, list[int]]  # the nearest outputs that its gradient flows into
    retained: frozenset[int]  # the outputs on which forward called retain_grad

    def among(self, outputs: Container[int]) -> Relations:
        """Return the relations of some outputs, which share no memory with the others."""

        @functools.cache
        def nearest(at: int) -> set[int]:
            return {x for each in self.upstream.get(at, ()) for x in ({each} if each in outputs else nearest(each))}

        return self._replace(
            same={at: slot for at, slot in self.same.items() if at in outputs},
            aliases={at: slots for at, slots in self.aliases.items() if at in outputs},
            upstream={at: sorted(nearest(at)) for at in self.upstream if at in outputs},
        )


def relate(outputs: Mapping[int, Tensor], given: Mapping[Slot, Tensor], sources: Mapping[int, Tensor]) -> Relations:
    """Return how `outputs` are related to each other and to the inputs, parameters and buffers in `given`.

    Some outputs are copies that stand for another tensor. `sources` maps the id of each such copy to that tensor.
    """
    first: dict[int, Slot] = {}
    sharing: dict[Any, list[Slot]] = collections.defaultdict(list)
    for slot, tensor in [*given.items(), *((Slot("output", index=at), each) for at, each in outputs.items())]:
        if first.setdefault(id(tensor), slot) is slot:
            sharing[_memory(tensor)].append(slot)
    same = {at: first[id(tensor)] for at, tensor in outputs.items() if first[id(tensor)] != Slot("output", index=at)}
    tensors = {**given, **{Slot("output", index=at): each for at, each in outputs.items()}}
    others = {
        at: [s for s in sharing[_memory(tensor)] if s != Slot("output", index=at) and not _apart(tensor, tensors[s])]
        for at, tensor in outputs.items()
    }
    differentiable = {at: t for at, t in outputs.items() if t.grad_fn is not None and at not in same}
    retained = frozenset(at for at, tensor in differentiable.items() if tensor.retains_grad)
    upstream = _upstream({at: sources.get(id(t), t) for at, t in differentiable.items()}) if differentiable else {}
    return Relations(same, {at: slots for at, slots in others.items() if slots}, upstream, retained)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _apart(one: Tensor, other: Tensor) -> bool:
    """Return whether two views of one storage are sure to have no element in common, like the parts of a `chunk`."""
    numbers = [number for each in (one, other) for number in (*each.shape, *each.stride(), each.storage_offset())]
    if not all(type(number) is int for number in numbers) or (one.stride(), one.dtype) != (other.stride(), other.dtype):
        return False
    offsets, room, is_apart = (int(one.storage_offset()), int(other.storage_offset())), math.inf, False
    for dim in sorted((dim for dim in range(one.ndim) if one.stride(dim)), key=one.stride, reverse=True):
        stride = one.stride(dim)
        (first, left), (second, right) = (divmod(offset, stride) for offset in offsets)
        ends = first + one.shape[dim], second + other.shape[dim]
        if max(ends) * stride > room:  # it runs over into the next row
            return False
        offsets, room, is_apart = (left, right), stride, is_apart or max(first, second) >= min(ends)
    return is_apart or offsets[0] != offsets[1]


def _upstream(outputs: Mapping[int, Tensor]) -> dict[int, list[int]]:
    at_edge: dict[Any, list[int]] = collections.defaultdict(list)
    for at, tensor in outputs.items():
        at_edge[tensor.grad_fn, tensor.output_nr].append(at)
    nearest: dict[Any, frozenset[int]] = collections.defaultdict(frozenset)
    for function in sorted(autograd_nodes(outputs.values()) if outputs.keys() else (), key=lambda f: f._sequence_nr()):
        edges = function.next_functions
        nearest[function] = frozenset().union(*(at_edge.get(edge) or nearest[edge[0]] for edge in edges))
    found = {at: sorted(nearest[tensor.grad_fn]) for at, tensor in outputs.items() if tensor.grad_fn is not None}
    return {at: earlier for at, earlier in found.items() if earlier}
