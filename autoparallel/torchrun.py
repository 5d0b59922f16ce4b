"""Give a process of a job its device and its process group."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist


def take_gpu(local_rank: int, local_ranks: int) -> None:
    """Select this rank's GPU.

    Ranks share the GPUs if there are too few, which NCCL allows only if they seem to be on different hosts.
    """
    gpus = torch.cuda.device_count()
    if local_ranks > gpus:
        os.environ.update(NCCL_HOSTID=f"rank{local_rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(local_rank % gpus)


def _device() -> torch.device:
    """Return this rank's GPU if there is one and the process group can use it, or else the CPU."""
    on_gpu = torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def _start_group(timeout: timedelta | None, wants_gpu: bool = True) -> None:
    """Join the ranks that a launcher's environment variables describe, or else make a group of this process alone."""
    on_gpu = wants_gpu and torch.cuda.is_available()
    if on_gpu and "LOCAL_RANK" in os.environ:
        take_gpu(int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    alone = {} if "WORLD_SIZE" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timeout, **alone)  # type: ignore[arg-type]


def join(wants_gpu: bool = True) -> torch.device:
    """Create the process group for the rest of the process, unless there is one, and return this rank's device."""
    if not dist.is_initialized():
        _start_group(None, wants_gpu)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return _device()


@contextlib.contextmanager
def joined(timeout: timedelta | None = None) -> Iterator[torch.device]:
    """Yield this rank's device. Under torchrun, create the process group for the block unless there is one."""
    with contextlib.ExitStack() as stack:
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            _start_group(timeout)
            stack.callback(dist.destroy_process_group)
        yield _device()
