"""Kernels that write in a fixed order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def in_fixed_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` by torch's deterministic kernels, wherever it has them."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.are_deterministic_algorithms_enabled():
            return function(*args, **kwargs)
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        # The public setter also changes Inductor's settings.
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._set_deterministic_algorithms(False, warn_only=warn_only)

    return call
