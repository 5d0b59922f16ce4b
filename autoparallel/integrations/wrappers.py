"""Refuse the wrappers that would reduce a parallel model's gradients again, or save other weights than it trains."""

from __future__ import annotations

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from compat.eager.facade import Facade
from compat.eager.modules import interceptor_of, uncompiled


@functools.cache
def refuse_wrappers() -> None:
    """From now on, check each wrapper at the moment when it takes a module."""
    register_module_module_registration_hook(_check)


def _check(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None:
        return
    if isinstance(wrapper, DistributedDataParallel) and any(map(_is_parallel, module.modules())):
        raise TypeError(
            "A parallel model reduces its own gradients, and cannot be wrapped in DistributedDataParallel. Use "
            "autoparallel.huggingface.Trainer, autoparallel.accelerate.Accelerator or "
            "autoparallel.lightning.AutoParallelStrategy, as in docs/fine-tuning.md."
        )
    if (type(wrapper).__name__, name) == ("_FabricModule", "_original_module"):
        trained = uncompiled(next(wrapper.children()))  # it has taken the module that it calls
        if isinstance(trained, Facade) and trained is not uncompiled(module):
            raise TypeError(
                "Fabric would save the model that it was given, while auto_parallel's copy trains. Use "
                "Fabric(strategy=autoparallel.lightning.AutoParallelStrategy()), which shards the model in place."
            )


def _is_parallel(module: nn.Module) -> bool:
    return isinstance(module, Facade) or interceptor_of(module) is not None
