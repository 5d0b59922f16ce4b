"""The strategy for Lightning's Trainer and for Fabric. Each has its own `DDPStrategy`, in each of two packages."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoparallel.checkpoint.wholes import gather_tensors, save_whole
from autoparallel.integrations.trainers.models import Models, fits_whole, is_on_meta, require_options
from autoparallel.integrations.trainers.optimizers import point_at, state_in_order
from autoparallel.runtime.regions.model import in_place_of
from autoparallel.runtime.state.values import with_tensors
from compat.eager.moved import successor_of
from compat.patching import setting

_HOSTS = "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"
_STOCK_OPTIONS = "timeout", "process_group_backend"


class AutoParallelStrategy:
    """A strategy for Lightning's `Trainer` or for `Fabric` that shards each model in place, with the numbers of DDP.

    Import `lightning`, `pytorch_lightning` or `lightning_fabric` before you make one. Its checkpoints are the single
    files that `DDPStrategy` writes.

    Args:
        **options: Keywords of `parallelize`, and `DDPStrategy`'s `timeout` and `process_group_backend`.

    Raises:
        TypeError: If an option is unknown.

    Example:
        >>> trainer = lightning.Trainer(strategy=autoparallel.lightning.AutoParallelStrategy())
        >>> fabric = lightning.Fabric(strategy=autoparallel.lightning.AutoParallelStrategy(memory_budget="70GiB"))
    """

    # The host, a Trainer or a Fabric, reads these before it sets `accelerator`.
    _accelerator = _precision = _precision_plugin = _checkpoint_io = None

    def __init__(self, **options: Any) -> None:
        self._stock_options = {name: options.pop(name) for name in _STOCK_OPTIONS if name in options}
        require_options(options)
        self._options = options
        for host in filter(sys.modules.__contains__, _HOSTS):
            importlib.import_module(f"{host}.strategies").Strategy.register(AutoParallelStrategy)

    @property
    def accelerator(self) -> Any:
        return None

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """Become the strategy of the host that the accelerator belongs to. Each host sets this attribute first."""
        modules = [cls.__module__ for cls in type(accelerator).__mro__]
        host = next(host for module in modules for host in _HOSTS if module.startswith(f"{host}."))
        self.__class__ = _class_for(host)
        type(self).__init__(self, accelerator=accelerator, **self._stock_options)


@functools.cache
def _class_for(host: str) -> Any:
    stock = importlib.import_module(f"{host}.strategies").DDPStrategy
    ours = _ForFabric if host.endswith("fabric") else _ForTrainer
    return type(
        AutoParallelStrategy.__name__, (ours, stock, AutoParallelStrategy), {"__init__": stock.__init__, "_host": host}
    )


class _Sharding:
    """What the strategies for Trainer and Fabric share. Checkpoints are the single files that `DDPStrategy` writes."""

    _host: str
    _options: dict[str, Any]
    checkpoint_io: Any
    is_global_zero: bool
    root_device: torch.device

    @functools.cached_property
    def _models(self) -> Models:
        return Models(self.root_device, self._options, lambda: getattr(self, "optimizers", ()))

    def _is_plain_file(self, path: Any) -> bool:
        return type(self.checkpoint_io).__name__ == "TorchCheckpointIO" and "://" not in os.fspath(path)

    def _save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        peers = self._models.peers
        if self._is_plain_file(path) and storage_options is None:
            return save_whole(checkpoint, Path(path), peers, self.is_global_zero)
        wholes = gather_tensors(checkpoint, peers, self.is_global_zero)
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(with_tensors(checkpoint, wholes), path, storage_options=storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint. A plain file is mapped into memory, so that each rank reads only its own shards."""

        def load(path: Any, weights_only: bool | None = None) -> Any:
            return torch.load(path, "cpu", mmap=True, weights_only=weights_only)

        mapping = types.SimpleNamespace(load_checkpoint=load)
        with setting(self, "_checkpoint_io", mapping) if self._is_plain_file(path) else nullcontext():
            return super().load_checkpoint(path, *args, **kwargs)  # type: ignore[misc]


class _NoSync:
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()


class _ForFabric(_Sharding):
    _convert_stateful_objects_in_state: Callable[..., dict[str, Any]]

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._backward_sync_control = _NoSync()
        self._models.adopt(module)
        self._models.shard(stays=True)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        point_at(optimizer, successor_of)
        return optimizer

    def module_to_device(self, module: nn.Module) -> None:
        """Move a model to the device if it fits whole. One that is too large, or on `meta`, moves as it is sharded."""
        is_real = not (in_place_of(module) or is_on_meta(module))
        if is_real and fits_whole([module], self.root_device):
            module.to(self.root_device)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return state_in_order(optimizer)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint. A folder is read as a distributed checkpoint, as `ModelParallelStrategy` writes."""
        if os.path.isdir(path):
            sharded = importlib.import_module(f"{self._host}.strategies.model_parallel")
            return sharded._load_checkpoint(Path(path), *args, **kwargs)
        return super().load_checkpoint(path, *args, **kwargs)

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        self._save(self._convert_stateful_objects_in_state(state, filter=filter or {}), path, storage_options)


class _ForTrainer(_Sharding):
    """The strategy for Lightning's `Trainer`, under which the module is sharded from `setup` to `teardown`."""

    lightning_module: Any
    optimizers: list[Optimizer]
    precision_plugin: Any
    _has_failed, _shards = False, True

    def setup(self, trainer: Any) -> None:
        self._has_failed = False
        self._shards = trainer.state.fn != "predict"  # there the ranks' batches differ in number
        stock: Any = super()
        self.precision_plugin.convert_module(self.lightning_module)
        self._models.adopt(self.lightning_module, is_main=True)
        if trainer.state.fn == "fit" or not (self._shards or in_place_of(self.lightning_module)):
            return stock.setup(trainer)
        # The stock method would also broadcast the weights, which `parallelize` does.
        stock.accelerator.setup(trainer)
        self.model_to_device()
        stock.setup_precision_plugin()

    def model_to_device(self) -> None:
        module = self.lightning_module
        if self._shards:
            self._models.shard()
        if not is_on_meta(module):
            module.to(self.root_device)  # this sets its `device`

    def configure_ddp(self) -> None:
        """Do nothing, since the sharded module reduces its own gradients."""

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)  # type: ignore[misc]
        for optimizer in self.optimizers:
            point_at(optimizer, successor_of)

    def _step(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run a step as one call of the model, in which the ranks may differ, unless it steps its own optimizers."""
        module, step = self.lightning_module, getattr(super(), name)
        runtime = in_place_of(module)
        if runtime is None or (name == "training_step" and not module.automatic_optimization):
            return step(*args, **kwargs)
        return runtime.call(module, step, args, kwargs, method=name)

    training_step = functools.partialmethod(_step, "training_step")
    validation_step = functools.partialmethod(_step, "validation_step")
    test_step = functools.partialmethod(_step, "test_step")

    def load_model_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if is_on_meta(self.lightning_module):  # it has nowhere to put the values yet
            self._models.adopt(self.lightning_module, is_main=True)
            self._models.shard()
            if is_on_meta(self.lightning_module):
                self.lightning_module.to_empty(device=self.root_device)
        super().load_model_state_dict(*args, **kwargs)  # type: ignore[misc]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return state_in_order(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self._save(checkpoint, filepath, storage_options)

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True  # the other ranks may not come to gather the weights

    def teardown(self) -> None:
        if not self._has_failed:
            self._models.restore(torch.device("cpu"))
        with self._hiding_shards():
            super().teardown()  # type: ignore[misc]

    @contextmanager
    def _hiding_shards(self) -> Iterator[None]:
        """Hide the optimizers and a sharded module from the stock `teardown`.

        It moves everything to the CPU, where shards could no longer be gathered.
        """
        module = self.lightning_module
        with (
            setting(self, "_optimizers", []),
            setting(self, "_lightning_module", None if in_place_of(module) else module),
        ):
            yield
