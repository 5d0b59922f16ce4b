"""Kernels that write in a fixed order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def in_fixed_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it runs torch's deterministic kernels. Where the device has none, it runs on the CPU."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        # The public setter also changes Inductor's settings.
        torch._C._set_deterministic_algorithms(True, warn_only=False)
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if "use_deterministic_algorithms" not in str(error):
                raise
        finally:
            torch._C._set_deterministic_algorithms(before, warn_only=warn_only)
        device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        return tree_map_only(Tensor, lambda result: result.to(device), function(*args, **kwargs))

    return call
