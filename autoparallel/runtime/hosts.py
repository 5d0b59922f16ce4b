"""Training libraries that call us, and what they take for granted."""

from __future__ import annotations

import traceback

from torch import nn


def satisfy_fabric(original: nn.Module, replica: nn.Module) -> None:
    """Fabric goes on reading state from the model that it gave `parallelize_fn`, so that one gets the replica's."""
    callers = {
        frame.f_code.co_name: frame.f_locals.get("module")
        for frame, _ in traceback.walk_stack(None)
        if "fabric.strategies." in frame.f_globals.get("__name__", "")
    }
    if callers.get("setup_module") is not original:
        return
    if "setup_module_and_optimizers" in callers:
        raise ValueError(
            "The optimizer holds the original's parameters, which will not be trained. Call fabric.setup_module, make "
            "the optimizer from its result, and call fabric.setup_optimizers."
        )
    original.__dict__ = vars(replica)
