"""Give every rank the first rank's buffers before a call, as DDP does, once any rank has changed one."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.ranks.peers import stable_hash
from autoparallel.runtime.ranks.shards import from_first_rank
from compat.python.hooks import versions


class Buffers:
    """Keeps a model's buffers, which are plain tensors, equal across the ranks.

    BatchNorm changes some without a trace, so all of a module's buffers are sent if one has changed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._owners = [module for module in model.modules() if _own(module)]
        self._seen = list(map(_look, self._owners))

    def have_changed(self) -> bool:
        return list(map(_look, self._owners)) != self._seen

    def level(self, team: Team) -> None:
        """Broadcast the first rank's buffers of each module in which any rank has changed one.

        Every rank calls this, right after a consistency check. A module whose buffers differ in size by rank keeps its
        own.
        """
        shapes = [stable_hash([(x.shape, x.dtype) for x in _own(module)]) for module in self._owners]
        changed = [_look(module) != seen for module, seen in zip(self._owners, self._seen, strict=True)]
        flags, highest, lowest = team.peers.largest(np.array([changed, shapes, [-each for each in shapes]]))
        chosen = (
            module
            for module, flag, high, low in zip(self._owners, flags, highest, lowest, strict=True)
            if flag and high == -low
        )
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in (buffer for module in chosen for buffer in _own(module) if not buffer.is_meta):
            by_dtype.setdefault(buffer.dtype, []).append(buffer)
        with torch.inference_mode():
            for buffers in by_dtype.values():
                first = from_first_rank(
                    torch.cat([each.reshape(-1).to(team.rank.device) for each in buffers]), team.rank
                )
                for buffer, values in zip(buffers, first.split([each.numel() for each in buffers]), strict=True):
                    # Write through `.data`: with a new version, a pending backward would raise.
                    buffer.data.copy_(values.view(buffer.shape))
        self._seen = list(map(_look, self._owners))


def _own(module: nn.Module) -> list[Tensor]:
    return list(module.buffers(recurse=False))


def _look(module: nn.Module) -> tuple[list[int], list[int]]:
    buffers = _own(module)
    return list(map(id, buffers)), versions(buffers)
