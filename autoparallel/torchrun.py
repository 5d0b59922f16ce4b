"""Give a process of a job its device and its process group."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist


def take_card(local_rank: int, local_ranks: int) -> None:
    """Ranks share the cards if there are too few, which NCCL allows only if they seem to be on different hosts."""
    cards = torch.cuda.device_count()
    if local_ranks > cards:
        os.environ.update(NCCL_HOSTID=f"rank{local_rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(local_rank % cards)


@contextlib.contextmanager
def joined(timeout: timedelta | None = None) -> Iterator[torch.device]:
    """A GPU if there is one, or else the CPU. Under torchrun it makes the process group, unless there is one."""
    on_gpu = torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")
    with contextlib.ExitStack() as stack:
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            if on_gpu:
                take_card(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
            dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timeout)
            stack.callback(dist.destroy_process_group)
        yield torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
