"""accelerate's Accelerator, with `parallelize` in place of DDP."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import OPTIMIZER_NAME, SAFE_MODEL_NAME, DistributedType
from torch import nn
from torch.distributed.tensor import DTensor

from autoparallel.checkpoint.weights import load_weights
from autoparallel.checkpoint.wholes import gather_state_dict, save_whole
from autoparallel.integrations.trainers.models import Models, take_options
from autoparallel.integrations.trainers.optimizers import point_at, state_in_order
from autoparallel.runtime.module import current_state
from autoparallel.runtime.regions.model import in_place_of
from autoparallel.runtime.state.values import tensors_within
from compat.eager.moved import successor_of
from compat.patching import setting


def require_plain_ddp(accelerator: Any) -> None:
    """Raise unless accelerate would apply DDP to all ranks, or has only one."""
    if accelerator.num_processes == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            "Each rank would train alone, as it has found no GPU. To train on CPUs, set use_cpu=True in the "
            "TrainingArguments, or cpu=True in the Accelerator."
        )
    kind = accelerator.distributed_type
    if accelerator.parallelism_config or not (kind == DistributedType.NO or kind.name.startswith("MULTI_")):
        name = "parallelism_config" if accelerator.parallelism_config else kind.name.lower()
        raise ValueError(f"autoparallel cannot honour {name}, since the plan decides how the model is split.")


class Accelerator(accelerate.Accelerator):
    """accelerate's `Accelerator`, whose `prepare` shards each model in place. It gives the numbers of DDP.

    Each model stays sharded from `prepare` on. Every rank calls `save_state`, `load_state`, `save_model` and
    `get_state_dict`.

    Args:
        *args: The positional arguments of `accelerate.Accelerator`.
        **kwargs: Its keywords, and those of `parallelize`. Those that describe one model, such as `plan` or `weights`,
            apply to the first model that is prepared.

    Raises:
        ValueError: If accelerate is set up for another kind of parallelism than DDP, such as FSDP or DeepSpeed, or if
            each rank would train alone because it has found no GPU and `cpu=True` is not set.

    Example:
        >>> accelerator = autoparallel.accelerate.Accelerator(mixed_precision="bf16")
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    """

    _optimizers: list[Any]

    @functools.wraps(accelerate.Accelerator.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = take_options(kwargs)
        super().__init__(*args, **kwargs)
        require_plain_ddp(self)
        self._sharded = Models(self.device, options, lambda: self._optimizers)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        self._sharded.adopt(model)
        self._sharded.shard(stays=True)
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> Any:
        point_at(optimizer, successor_of)
        return super().prepare_optimizer(optimizer, device_placement)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return the whole state dict on the ranks that write files, and an empty one on the others."""
        if not in_place_of(model):
            return super().get_state_dict(model, unwrap)
        return gather_state_dict(current_state(model), self._writes)

    @property
    def _writes(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(each, DTensor) for each in tensors_within(obj)):
            raise ValueError("This would save only one rank's shards. Use get_state_dict, save_model or save_state.")
        super().save(obj, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        optimizers, peers = self._optimizers, self._sharded.peers

        def save_optimizers(models: list[nn.Module], weights: list[Any], folder: str) -> None:
            for at, optimizer in enumerate(optimizers):
                save_whole(state_in_order(optimizer), _file(folder, OPTIMIZER_NAME, at, "bin"), peers, self._writes)

        location = self._with_own(self.register_save_state_pre_hook(save_optimizers), super().save_state, args, kwargs)
        peers.agree()
        return location

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        optimizers, peers = self._optimizers, self._sharded.peers

        def load_shards(models: list[nn.Module], folder: str) -> None:
            files = [_file(folder, SAFE_MODEL_NAME, at, "safetensors") for at in range(len(models))]
            if peers.from_first(lambda: all(file.exists() for file in files)):  # or else accelerate reads torch's files
                for model, file in zip(models, files, strict=True):
                    load_weights(current_state(model), file, strict=kwargs.get("strict", True))
                models.clear()
            with peers.together():
                for at, optimizer in enumerate(optimizers):
                    options = {"mmap": True, "weights_only": True, **(kwargs.get("load_kwargs") or {})}
                    optimizer.load_state_dict(torch.load(_file(folder, OPTIMIZER_NAME, at, "bin"), "cpu", **options))

        self._with_own(self.register_load_state_pre_hook(load_shards), super().load_state, args, kwargs)

    def _with_own(self, hook: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a stock method, while a hook of ours takes care of the optimizers."""
        with hook, setting(self, "_optimizers", []):
            return method(*args, **kwargs)


def _file(folder: str, name: str, at: int, suffix: str) -> Path:
    return Path(folder, f"{name}{f'_{at}' * bool(at)}.{suffix}")
