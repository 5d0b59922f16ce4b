"""transformers' Trainer, with `parallelize` in place of DDP."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from autoparallel.integrations.trainers.accelerator import require_plain_ddp
from autoparallel.integrations.trainers.callbacks import standing_by
from autoparallel.integrations.trainers.checkpoints import Checkpointing
from autoparallel.integrations.trainers.models import Models, require_options, take_options
from autoparallel.integrations.trainers.optimizers import innermost, point_at, priced_as, priced_class
from autoparallel.integrations.trainers.vllm import send_whole_weights
from autoparallel.runtime.regions.model import InPlace, in_place_of
from compat.eager.moved import successor_of
from compat.patching import setting

AnyTrainer = TypeVar("AnyTrainer", bound=transformers.Trainer)
_OTHER_WAY = "the plan decides how the model is split"
_REFUSED = {
    "deepspeed": _OTHER_WAY,
    "fsdp": _OTHER_WAY,
    "parallelism_config": _OTHER_WAY,
    "auto_find_batch_size": "ranks run out of memory at different times; the plan recomputes until the batch fits",
    "enable_jit_checkpoint": "every rank must save at the same step",
}


class Trainer(Checkpointing):
    """transformers' `Trainer` on a sharded model. It gives the numbers of the stock one under DDP.

    The model is sharded while the trainer trains, evaluates or predicts, and is whole again afterwards, unless it was
    loaded with `weights`. In one process, and with no keyword of `parallelize`, this is the stock trainer.

    Args:
        *args: The positional arguments of `transformers.Trainer`.
        **kwargs: Its keywords, and those of `parallelize`.

    Raises:
        ValueError: If the training arguments set `deepspeed`, `fsdp`, `parallelism_config`, `auto_find_batch_size` or
            `enable_jit_checkpoint`, if one process would use several GPUs, or if the model is from `auto_parallel`.

    Example:
        >>> trainer = autoparallel.huggingface.Trainer(model, args, train_dataset=rows, memory_budget="70GiB")
        >>> trainer.train()
    """

    _parallel_options: Mapping[str, Any] = {}

    @functools.wraps(transformers.Trainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._parallel_options = {**self._parallel_options, **take_options(kwargs)}
        super().__init__(*args, **kwargs)
        if self._models:
            self._models.set_default("optimizer", self._priced_optimizer())
            self._models.adopt(self.model, is_main=True)
            self.evaluation_loop = functools.partial(self._around_evaluation, self.evaluation_loop)  # type: ignore[method-assign]

    def create_accelerator_and_postprocess(self) -> None:
        args, options = self.args, self._parallel_options
        is_ours = args.world_size > 1 or bool(options)
        if is_ours and (found := [f"{name} ({why})" for name, why in _REFUSED.items() if getattr(args, name, None)]):
            raise ValueError(f"autoparallel's Trainer cannot honour {'; '.join(found)}.")
        if is_ours and args.n_gpu > 1:
            raise ValueError(f"This process sees {args.n_gpu} GPUs. Start one process for each, with torchrun.")
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        if is_ours or accelerator.num_processes == 1:
            require_plain_ddp(accelerator)
        if is_ours:
            self._models = Models(args.device, {"compile": bool(args.torch_compile), **options}, self._own_optimizers)
            accelerator.prepare_model = functools.partial(self._prepare_model, accelerator.prepare_model)
            accelerator.wait_for_everyone = functools.partial(self._wait_for_everyone, accelerator.wait_for_everyone)

    def _priced_optimizer(self) -> str:
        if self.optimizer is not None:
            optimizer = innermost(self.optimizer)
            bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)
            return priced_class(type(optimizer), {**getattr(optimizer, "defaults", {}), "optim_bits": bits})
        if self.optimizer_cls_and_kwargs is not None:
            return priced_class(*self.optimizer_cls_and_kwargs)
        return priced_as(self.args.optim)

    def _own_optimizers(self) -> list[Any]:
        return [each for each in (getattr(self, "optimizer", None), *self.accelerator._optimizers) if each is not None]

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._models:  # otherwise `Models.adopt` moves it
            super()._move_model_to_device(model, device)

    def _prepare_model(
        self, prepare: Callable[..., Any], model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Adopt a model, and let accelerate add autocast and compilation to it, but no DDP.

        Subclasses prepare their reference models and teachers through this too.
        """
        assert self._models is not None
        self._models.adopt(model, is_main=model is self.model)
        if not evaluation_mode:  # a subclass may train in a loop of its own
            self._models.shard(stays=True)
        return prepare(model, device_placement=False, evaluation_mode=True)

    def _sharded(self) -> InPlace | None:
        if not self._models:
            return None
        self._models.adopt(self.model, is_main=True)  # `model_init` or the script may have replaced it
        runtime, args = self._models.shard(), self.args
        runtime.broadcasts_buffers = args.ddp_broadcast_buffers is not False
        send_whole_weights(getattr(self, "vllm_generation", None))
        if args.torch_compile:
            self.model.compile(backend=args.torch_compile_backend or "inductor", mode=args.torch_compile_mode)
        return runtime

    def _working(self) -> contextlib.AbstractContextManager[None]:
        return self._models.working() if self._models else contextlib.nullcontext()

    def _wait_for_everyone(self, wait: Callable[[], None]) -> None:
        if runtime := in_place_of(self.model):
            runtime.apart.is_together("waits for everyone")  # a rank may still need this one's shards
        wait()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._working():
            return super().train(self._checkpoint_to_resume(resume_from_checkpoint), *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with standing_by(self.callback_handler, self._sharded()):
            return super()._inner_training_loop(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not in_place_of(self.model):  # the script has called this, and expects the gradients to be averaged
            self._sharded()
        return super().training_step(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._models:
            point_at(optimizer, successor_of)
        return optimizer

    def _around_evaluation(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run an evaluation loop with the model sharded. It wraps a subclass's loop, which may use the model later.

        sentence-transformers has each rank encode other rows, in other numbers of calls, unless it sees FSDP.
        """
        with self._working(), setting(self, "is_fsdp_enabled", getattr(self, "evaluator", None) is not None):
            self._sharded()
            return loop(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with setting(self, "is_fsdp_enabled", self.is_fsdp_enabled and not self._models):
            return super().evaluation_loop(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Compute the loss with the ranks' mean count of labels, in place of their total.

        The stock Trainer passes the total, and multiplies the loss by the number of ranks. That is wrong for any part
        of a loss that ignores the count, while the mean count is right for both kinds.
        """
        if not (self._models and self.args.average_tokens_across_devices):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        count = None if num_items_in_batch is None else num_items_in_batch / self.args.world_size
        with setting(self.args, "average_tokens_across_devices", False):
            return super().compute_loss(model, inputs, return_outputs, count)


def parallel(cls: type[AnyTrainer], **options: Any) -> type[AnyTrainer]:
    """Return a subclass of any of transformers' trainers that shards its models, as `Trainer` does.

    Args:
        cls: A subclass of `transformers.Trainer`, such as `Seq2SeqTrainer` or one of TRL's.
        **options: Keywords of `parallelize`. The constructor takes them too.

    Returns:
        The class to use in place of `cls`.

    Raises:
        TypeError: If `cls` is no such class, or an option is unknown.

    Example:
        >>> GRPOTrainer = autoparallel.huggingface.parallel(trl.GRPOTrainer, memory_budget="70GiB")
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise TypeError(f"parallel takes a subclass of transformers.Trainer, not {cls!r}.")
    require_options(options)
    bases = (cls,) if issubclass(cls, Trainer) else (Trainer,) if cls is transformers.Trainer else (cls, Trainer)
    own = inspect.signature(cls.__init__).parameters

    @functools.wraps(cls.__init__)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        theirs = {name: kwargs.pop(name) for name in own.keys() & kwargs.keys()}
        self._parallel_options = {**options, **self._parallel_options, **take_options(kwargs)}
        bases[0].__init__(self, *args, **kwargs, **theirs)

    return type(cls.__name__, bases, {"__init__": construct, "__doc__": cls.__doc__, "__module__": cls.__module__})
