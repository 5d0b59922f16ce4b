"""transformers' Trainer, with a parallel module in place of DDP."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import trainer as stock

from autoparallel.api import AutoParallel
from autoparallel.huggingface import batches, optimizers, sampling
from autoparallel.huggingface.original import Original
from autoparallel.huggingface.refusals import require_honoured
from autoparallel.ranks.job import EQUAL
from autoparallel.runtime.module import runner_of
from autoparallel.saving.weights import full_state_dict
from compat.patching import setting


class _LikeDDP(AutoParallel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._local_loss = EQUAL


class Trainer(transformers.Trainer):
    """Takes `transformers.Trainer`'s arguments. All ranks together give its results in one process on their batches.

    The model is planned for at the first training or evaluation. `trainer.model` is the parallel module from then on.
    `microbatches`, `microbatch_statistics` and `roles` are those of `auto_parallel`.
    """

    model: Any
    model_wrapped: Any
    args: Any
    _original: Original | None = None
    _rows = 0  # of this rank's last batch in evaluation

    @functools.wraps(transformers.Trainer.__init__)  # type: ignore[misc]
    def __init__(
        self,
        *args: Any,
        microbatches: int | str = 1,
        microbatch_statistics: bool = False,
        roles: Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> None:
        self._timing: dict[str, Any] = {
            "microbatches": microbatches,
            "microbatch_statistics": microbatch_statistics,
            "roles": roles,
        }
        super().__init__(*args, **kwargs)

    @property
    def _is_parallel(self) -> bool:
        return self.args.world_size > 1

    def create_accelerator_and_postprocess(self) -> None:
        if self._is_parallel:
            require_honoured(self.args, None)
        elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError("Each rank would train alone, as it has found no GPU. To train on CPUs, set use_cpu=True.")
        super().create_accelerator_and_postprocess()
        if self._is_parallel:
            accelerator = self.accelerator
            accelerator.prepare_data_loader = functools.partial(batches.dealt, accelerator)
            accelerator.prepare_model = functools.partial(_unwrapped, accelerator.prepare_model)
            accelerator.clip_grad_norm_ = _clip_grad_norm

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        if self._is_parallel:
            require_honoured(self.args, self.model_init)
        return super().call_model_init(*args, **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._is_parallel:  # or else only its shards go there
            super()._move_model_to_device(model, device)

    def _parallelize(self, loader: Callable[[], Any], is_training: bool) -> Original:
        if self._original:
            self._original.require_unchanged()
            return self._original
        model, was_training = self.model, self.model.training
        with contextlib.suppress(TypeError):
            runner_of(model)
            raise ValueError("autoparallel's Trainer makes the parallel module itself. Give it the original model.")
        model.train(is_training)
        with sampling.reading_ahead(self):
            batch = self._prepare_inputs(sampling.largest_batch(loader()))
            count = self.get_batch_samples(iter([batch]), 1, self.args.device)[1]
            call = sampling.call_made_by(lambda: self.compute_loss(model, batch, num_items_in_batch=count), model)
            sample = sampling.whole_sample(call)
            mesh = init_device_mesh(self.args.device.type, (self.args.world_size,), mesh_dim_names=("dp",))
            optimizer = ("sgd" if self.args.optim == "sgd" and not self.optimizer else "adam") if is_training else None
            pad = sampling.fills(model, sample)
            with (
                self.accelerator.autocast(),
                _LikeDDP(model, lambda: sample, mesh, optimizer=optimizer, pad=pad, **self._timing) as autop,
            ):
                module = autop.apply_placement()
        module.register_forward_hook(functools.partial(_as_a_share, self.args.world_size), with_kwargs=True)
        self.model = self.model_wrapped = self.callback_handler.model = module.train(was_training)
        if self.optimizer is not None:
            optimizers.point_at(self.optimizer, model, module)
        self._original = Original(model.train(was_training), module)
        return self._original

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:  # a run that was killed while it saved has left a part of a checkpoint
            states = Path(self.args.output_dir).glob(f"{stock.PREFIX_CHECKPOINT_DIR}-*/{stock.TRAINER_STATE_NAME}")
            whole = {
                int(step): path.parent for path in states if (step := path.parent.name.rpartition("-")[2]).isdigit()
            }
            resume_from_checkpoint = str(whole[max(whole)]) if whole else True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if not self._is_parallel:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        original = self._parallelize(self.get_train_dataloader, is_training=True)
        original.fall_behind()
        result = super()._inner_training_loop(batch_size, *args, **kwargs)
        original.pull()
        return result

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._is_parallel:
            optimizers.require_elementwise(getattr(optimizer, "optimizer", optimizer))
        return optimizer

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_parallel:
            trains = self.train_dataset is not None
            self._parallelize(self.get_train_dataloader if trains else lambda: dataloader, trains)
            gather = functools.partial(batches.gather_rows, self.accelerator, self.args.eval_batch_size)
            self.gather_function = lambda value: gather(self._rows, value)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        self._rows = stock.find_batch_size(inputs) or 0
        return super()._prepare_inputs(inputs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._original:
            return super()._save(output_dir, state_dict)
        folder, peers = Path(output_dir or self.args.output_dir), runner_of(self.model).job.peers
        peers.from_first(lambda: folder.mkdir(parents=True, exist_ok=True))
        if isinstance(self.model, transformers.PreTrainedModel) or stock._is_peft_model(self.model):
            self.model.save_pretrained(str(folder))
        else:
            weights, file = full_state_dict(self.model), folder / stock.SAFE_WEIGHTS_NAME
            peers.from_first(lambda: safetensors.torch.save_file(weights, file, {"format": "pt"}))
        with peers.together():
            if peers.is_first:
                if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / stock.TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._original:
            return super()._save_optimizer_and_scheduler(output_dir)
        job = runner_of(self.model).job
        states = {
            stock.OPTIMIZER_NAME: optimizers.whole_state(self.optimizer, job),
            stock.SCHEDULER_NAME: self.lr_scheduler.state_dict(),
        }
        with job.peers.together():
            for name, state in states.items() if job.peers.is_first else ():
                torch.save(state, Path(output_dir, name))

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._is_parallel:  # the file that marks a checkpoint as whole comes next
            dist.barrier()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._original:
            return super()._load_optimizer_and_scheduler(checkpoint)
        files = [Path(checkpoint or "", name) for name in (stock.OPTIMIZER_NAME, stock.SCHEDULER_NAME)]
        if checkpoint and all(map(Path.is_file, files)):
            optimizer, scheduler = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in files)
            optimizers.load_whole_state(self.optimizer, optimizer)
            self.lr_scheduler.load_state_dict(copy.deepcopy(scheduler))

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """transformers loads whole weights, into the original."""
        if not self._original:
            yield
            return
        self._original.pull()
        with setting(self, "model", self._original.model):
            yield
        self._original.push()

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._loading():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with self._loading():
            super()._load_best_model()


def _as_a_share(ranks: int, module: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> Any:
    """Given the count of all ranks' labels, a model under DDP returns only its rank's part of the loss."""
    if kwargs.get("num_items_in_batch") is None:
        return output
    if isinstance(output, dict) and "loss" in output:
        output["loss"] = output["loss"] / ranks
    elif isinstance(output, tuple | list) and torch.is_tensor(output[0]) and not output[0].ndim:
        return output[0] / ranks, *output[1:]
    return output


def _unwrapped(prepare: Callable[..., nn.Module], model: nn.Module, *_: Any, **__: Any) -> nn.Module:
    """With autocast and compiling, but no DDP."""
    return prepare(model, evaluation_mode=True)


def _clip_grad_norm(parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
    norm = nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
    return norm.full_tensor() if isinstance(norm, DTensor) else norm
