"""The norms that `clip_grad_norm_` takes. Those of all gradients share one collective for each mesh axis."""

from __future__ import annotations

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compat.dtensor import elementwise, general, reductions
from compat.dtensor.collectives import moved, stacked
from compat.dtensor.layouts import PENDING, Layout, layout_of
from compat.dtensor.tensor import ExactDTensor, of_class, wrap
from compat.ops import call_arguments, name_arguments

_NEAR_FRAMES = 8  # enough to reach past dispatch to an op's caller


def _shard(tensor: Any, order: float) -> Tensor:
    """Return the local tensor whose norm counts. An empty one is replaced by a number that changes no norm."""
    layout, shard = layout_of(tensor), tensor._local_tensor
    shard = moved(shard, layout, layout.summed()) if layout.is_pending else shard
    return shard if shard.numel() or not tensor.numel() else shard.new_full((1,), math.inf if order < 0 else 0)


def _combined(norms: Sequence[Tensor], layouts: Sequence[Layout], order: float) -> list[Tensor]:
    """Return the norms of whole tensors, given those of their shards."""
    norms, groups = list(norms), defaultdict(list)
    for at, (norm, layout) in enumerate(zip(norms, layouts, strict=True)):
        groups[id(layout.mesh), norm.dtype, norm.device].append(at)
    for group in groups.values():
        mesh = layouts[group[0]].mesh
        for axis in range(mesh.ndim):
            split = [at for at in group if layouts[at].splits[axis] not in (None, PENDING)]
            if split and mesh.size(axis) > 1:
                parts = stacked(torch.stack([norms[at] for at in split]), mesh, axis)
                for at, norm in zip(split, reductions.norm_of_norms(parts, order).unbind(), strict=True):
                    norms[at] = norm
    return norms


def foreach_norm(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    named = name_arguments(op, args, kwargs)
    ours = [tensor for tensor in named["self"] if isinstance(tensor, ExactDTensor)]
    others = [tensor for tensor in named["self"] if not isinstance(tensor, ExactDTensor)]
    layouts = list(map(layout_of, ours))
    local_args, local_kwargs = call_arguments(op, named | {"self": [_shard(each, named["ord"]) for each in ours]})
    norms = _combined(op(*local_args, **local_kwargs), layouts, named["ord"])
    our_norms = map(wrap, norms, (layout.as_number for layout in layouts))
    other_norms = iter(elementwise.by_index(op, (others, *args[1:]), kwargs) if others else ())
    return [next(our_norms if isinstance(tensor, ExactDTensor) else other_norms) for tensor in named["self"]]


class _LateNorm(ExactDTensor):
    """A norm whose per-shard parts are combined when it is first read. It never leaves torch's clipping functions."""

    _source: Layout | None
    _order: float
    _norm: Tensor

    @property  # type: ignore[override]
    def _local_tensor(self) -> Tensor:
        _finish([self])
        return self._norm

    @_local_tensor.setter
    def _local_tensor(self, norm: Tensor) -> None:
        self._norm = norm


def _finish(tensors: Sequence[Tensor]) -> None:
    late: list[Any] = [tensor for tensor in tensors if isinstance(tensor, _LateNorm) and tensor._source]
    for order, run in itertools.groupby(late, lambda each: each._order):
        alike = list(run)
        norms = _combined([each._norm for each in alike], [each._source for each in alike], order)
        for each, norm in zip(alike, norms, strict=True):
            each._norm, each._source = norm, None


def _is_clipping() -> bool:
    frame: Any = sys._getframe()
    for _ in range(_NEAR_FRAMES):
        if (frame := frame.f_back) is None or frame.f_globals is vars(torch.nn.utils.clip_grad):
            return frame is not None
    return False


def vector_norm(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """Run `linalg_vector_norm`, and defer its collective if torch's gradient clipping is the caller.

    With `foreach=False`, clipping takes one norm at a time and stacks them. Any other caller's norm is combined at
    once.
    """
    named = name_arguments(op, args, kwargs)
    if not _is_clipping() or named["dim"] is not None or named["keepdim"]:
        return reductions.reduce(op, args, kwargs)
    layout, part = layout_of(args[0]), op(_shard(args[0], named["ord"]), *args[1:], **kwargs)
    late = of_class(_LateNorm, part, layout.as_number.spec(part.dtype))
    late._source, late._order = layout, named["ord"]
    return late


def stack(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    tensors = args[0]
    _finish(tensors)
    layouts = [layout_of(tensor) if isinstance(tensor, ExactDTensor) else None for tensor in tensors]
    if (first := layouts[0]) is None or not first.is_number or any(layout is not first for layout in layouts):
        return general.run(op, args, kwargs)
    return wrap(op([tensor._local_tensor for tensor in tensors], *args[1:]), first.replicated([len(tensors)]))
