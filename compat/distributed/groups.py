"""Process groups that torch's public calls do not offer."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def backend_of(group: Any, device_type: str) -> str:
    """Return the name of the backend that `group`, which may have several, uses for a type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device_type, "")


def timeout_of(groups: Sequence[Any], device_type: str) -> timedelta:
    """Return the shortest timeout that was set on `groups`.

    If none was, return the default group's timeout, which a mesh's groups do not inherit.
    """
    for among in (groups, [dist.group.WORLD]):
        chosen = [timeout for group in among if (timeout := _chosen_timeout(group, device_type))]
        if chosen:
            return min(chosen)
    return c10d._get_default_timeout(backend_of(groups[0], device_type))  # type: ignore[arg-type]


def _chosen_timeout(group: Any, device_type: str) -> timedelta | None:
    device = next((each for each in group._device_types if each.type == device_type), group._device_types[0])
    timeout = getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)
    return None if timeout == c10d._get_default_timeout(dist.get_backend(group)) else timeout


def data_group(ranks: Sequence[int], like: Sequence[Any], device: torch.device, purpose: Any) -> Any:
    """Return a process group of `ranks` with the backend and the timeout of the groups in `like`.

    The default group is reused if it has the same ranks, backend and timeout.
    """
    ours, default = ((backend_of(g[0], device.type), timeout_of(g, device.type)) for g in (like, [dist.group.WORLD]))
    if len(ranks) == dist.get_world_size() and ours == default:
        return dist.group.WORLD
    return own_group(ranks, *ours, device, purpose)


def own_group(ranks: Sequence[int], backend: str, timeout: timedelta, device: torch.device, purpose: Any = None) -> Any:
    """Create a process group of the ascending `ranks`, without the other ranks. Call it once for each purpose.

    `new_group(use_local_synchronization=True)` names a group after how many the process has made, so it hangs where
    the members have made different numbers.
    """
    options: dict[str, Any] = {"timeout": timeout, "device_id": None if device.type == "cpu" else device}
    if len(ranks) == dist.get_world_size():
        return dist.new_group(backend=backend, **options)
    name: Any = (
        f"autoparallel_{hashlib.sha256(repr((list(ranks), backend, timeout, purpose)).encode()).hexdigest()[:16]}"
    )
    own, store, world = ranks.index(dist.get_rank()), c10d._get_default_store(), c10d._get_default_group()
    # From a default group that is bound to a device, NCCL would split the new one, which takes every rank.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group: Any = c10d._new_process_group_helper(
            len(ranks), own, list(ranks), dist.Backend(backend), store, name, **options
        )[0]
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(ranks)}
    return group


def init_fake_group(world_size: int) -> None:
    """Become rank 0 of a process group whose collectives move no data. It can check shapes and costs, not values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


def is_fake(group: Any = None) -> bool:
    return "fake" in dist.get_backend(group)
