"""NCCL's settings, which a process group reads when it is created. Importing this module does not import torch."""

from __future__ import annotations

import os
import sys

from compat.version import nccl_records_streams

STASH_VARIABLE = "TORCH_NCCL_AVOID_RECORD_STREAMS"
_asked_too_late = False


def free_buffers_at_wait() -> None:
    """Make NCCL free a collective's buffers when it is waited for, unless the user has set the variable for that.

    Otherwise the buffers stay reserved until the device has caught up with the host.
    """
    global _asked_too_late
    if STASH_VARIABLE not in os.environ and nccl_records_streams():
        os.environ[STASH_VARIABLE] = "1"
        distributed = sys.modules.get("torch.distributed")
        _asked_too_late = distributed is not None and distributed.is_available() and distributed.is_initialized()


def frees_buffers_late() -> bool:
    return nccl_records_streams() and (_asked_too_late or os.environ.get(STASH_VARIABLE) != "1")
