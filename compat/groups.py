"""Process groups that torch's public calls do not offer."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def gloo_group(ranks: Sequence[int]) -> Any:
    """Of ascending `ranks`, made without the other ranks; create it once.

    `new_group(use_local_synchronization=True)` names a group after how many the process has made, so it hangs where
    the members have made different numbers.
    """
    if len(ranks) == dist.get_world_size():
        return dist.new_group(backend="gloo")
    name: Any = f"autoparallel_{hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16]}"
    own, store = ranks.index(dist.get_rank()), c10d._get_default_store()
    group: Any = c10d._new_process_group_helper(
        len(ranks), own, list(ranks), dist.Backend("gloo"), store, name, timeout=dist.default_pg_timeout
    )[0]
    c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(ranks)}
    return group


def init_fake_group(world_size: int) -> None:
    """Become rank 0 of a process group whose collectives move nothing. It proves shapes and costs, never numbers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


def is_fake(group: Any = None) -> bool:
    return "fake" in dist.get_backend(group)
