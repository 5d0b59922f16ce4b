"""Do to a model's buffers what eager mode does when backward runs a checkpointed region for the second time.

The graph holds each region once. BatchNorm's second update is repeated in backward, and `normalize` refuses any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compat.capture.front import checkpointing
from compat.errors import UnsupportedError
from compat.python.follower import Follower

ADVICE = "Remove the checkpoint: AutoParallel decides by itself what to recompute."
_BATCH_NORM = nn.modules.batchnorm._BatchNorm.forward.__code__


class SecondUpdates:
    """Arranges for backward to repeat the updates of BatchNorm calls inside checkpointed regions.

    `buffers` holds the ids of the buffers that those calls update.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self.buffers: set[int] = set()
        self._seen: set[tuple[FrameType, int]] = set()
        self._waiting: dict[FrameType, list[tuple[Tensor, float, Tensor]]] = {}

    def around(self, func: Any, call: Callable[[], Any], args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        """Run `call`, which lies in a checkpointed region, note any BatchNorm update, and return its result."""
        if func is F.batch_norm and kwargs["training"] and args[1] is not None and torch.is_grad_enabled():
            result = self._batch_norm(call, args[1:3], kwargs["momentum"], caller)
        else:
            result = call()
        has_backward = self._waiting and isinstance(result, Tensor) and result.grad_fn is not None
        if has_backward and (updates := self._waiting.pop(_regions(caller)[0], None)):
            result.register_hook(functools.partial(self._in_backward, updates))
        return result

    def _batch_norm(self, call: Callable[[], Any], statistics: Any, momentum: Any, caller: Any) -> Any:
        region, *outer = _regions(caller)
        while caller is not None and caller.f_code is not _BATCH_NORM:
            caller = caller.f_back
        module = caller and caller.f_locals["self"]
        if outer or (region, id(statistics[0])) in self._seen or (module and module.momentum is None):
            raise UnsupportedError(
                "a BatchNorm that has no momentum, is called twice or is checkpointed twice updates its statistics in "
                "a checkpointed region, and eager mode would repeat that in backward",
                ADVICE,
                final=True,
            )
        self._seen.add((region, id(statistics[0])))
        before = [each.clone() for each in statistics]
        result, kept = call(), 1 - momentum
        updates = [(now, kept, now - kept * old) for now, old in zip(statistics, before, strict=True)]
        if module and module.num_batches_tracked is not None:
            updates.append((module.num_batches_tracked, 1, torch.ones_like(module.num_batches_tracked)))
        self.buffers.update(id(buffer) for buffer, _, _ in updates)
        self._waiting.setdefault(region, []).extend(updates)
        return result

    def _in_backward(self, updates: list[tuple[Tensor, float, Tensor]], gradient: Tensor) -> None:
        for buffer, kept, added in updates:  # adding a zero makes the update depend on the gradient's arrival
            self._follower.repeat(_update, buffer, kept, added + gradient.new_zeros((), dtype=added.dtype))


def _regions(frame: FrameType | None) -> list[FrameType]:
    """Return the frames of the regions that are running, innermost first."""
    found = []
    while frame is not None:
        if frame.f_code.co_filename == checkpointing.FILE and checkpointing.runs_region(frame):
            found.append(frame)
        frame = frame.f_back
    return found


def _update(buffer: Tensor, kept: float, added: Tensor) -> None:
    own, added = (getattr(tensor, "_local_tensor", tensor).detach() for tensor in (buffer, added))
    own.copy_(own * kept + added)
