"""Run code on one rank, while the others do not take part."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Alone(TorchDispatchMode):
    """A dispatch mode in which a collective raises instead of hanging. So does any op on a DTensor."""

    def __init__(self, what: str) -> None:
        super().__init__()
        self._what = what

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace or any(issubclass(each, DTensor) for each in types):
            raise RuntimeError(
                f"{self._what} runs on one rank, so it cannot use a collective or a DTensor, but it calls {func}."
            )
        return func(*args, **(kwargs or {}))


def default_store() -> dist.Store:
    """Return the key-value store through which the processes found each other."""
    return c10d._get_default_store()
