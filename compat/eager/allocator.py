"""Configure CUDA's caching allocator."""

from __future__ import annotations

import os
import sys

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def expand_segments() -> bool:
    """Turn expandable segments on, unless the user has configured them. Return whether they are on."""
    current = getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
    current = (current or next(filter(None, map(os.environ.get, _VARIABLES)), "")).replace(" ", "")
    if "expandable_segments" in current:
        return "expandable_segments:True" in current
    if sys.platform != "linux" or torch.version.hip or "cudaMallocAsync" in current:
        return False
    apply = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
    apply(",".join(filter(None, [current, "expandable_segments:True"])))  # it resets every option that it is not given
    return True
