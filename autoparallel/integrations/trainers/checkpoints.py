"""The Trainer's checkpoints, in the stock Trainer's format, saved and loaded while the model is sharded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import trainer as stock

from autoparallel.checkpoint.checksums import write_checksums
from autoparallel.checkpoint.disks import is_seen_by_all, spread
from autoparallel.checkpoint.weights import load_weights
from autoparallel.checkpoint.wholes import save_whole
from autoparallel.integrations.trainers import folders
from autoparallel.integrations.trainers.models import Models
from autoparallel.integrations.trainers.optimizers import state_in_order
from autoparallel.runtime.module import current_state
from autoparallel.runtime.regions.model import InPlace, in_place_of
from compat.patching import setting

_CHECKED = "*.safetensors", stock.OPTIMIZER_NAME


class Checkpointing(transformers.Trainer):
    """A Trainer that saves and loads checkpoints while its model is sharded.

    The first rank writes. Ranks that cannot see its files are sent them, if they load or save on each node.
    """

    model: Any
    args: Any
    _models: Models | None = None  # None in one process with no options, where this is the stock Trainer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A subclass may load in its own way, and not call ours.
        self._load_best_model = functools.partial(self._with_best_files, self._load_best_model)  # type: ignore[method-assign]

    def _sharded(self) -> InPlace | None:
        """Shard the model unless this is the stock Trainer, and return its runtime."""
        raise NotImplementedError

    def _checkpoint_to_resume(self, asked: Any) -> Any:
        """Return the folder that `resume_from_checkpoint` stands for, once every rank has its files."""
        peers = self._models and self._models.peers
        if asked is True:
            find = functools.partial(folders.last_checkpoint, Path(self.args.output_dir))
            asked = str(Path(self.args.output_dir, peers.from_first(find) if peers else find()))
        if asked and peers:
            folders.fetch(Path(asked), peers)
        return asked

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        runtime, save = in_place_of(self.model), super().save_model
        if runtime is None:
            return save(output_dir, *args, **kwargs)
        with setting(self.args, "save_on_each_node", False):
            _, is_together = runtime.apart.run(lambda: save(output_dir, *args, **kwargs))
        if is_together and self.args.save_on_each_node:
            spread(Path(output_dir or self.args.output_dir), runtime.team.peers, self.args.should_save)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if not self._models:
            return super()._save_checkpoint(model, trial, *args, **kwargs)
        run_dir, peers = Path(self._get_output_dir(trial=trial)), self._models.peers
        folder = run_dir / f"{stock.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        with folders.replacing(folder, peers, self.args.should_save):
            super()._save_checkpoint(model, trial, *args, **kwargs)
        self._agree_on_best(run_dir)

    def _agree_on_best(self, run_dir: Path) -> None:
        """Give every rank the first rank's best checkpoint. The stock Trainer notes it only where the disk has it."""
        if self._models:
            best, first_dir = self._models.peers.from_first(lambda: (self.state.best_model_checkpoint, run_dir))
            is_of_this_run = best is not None and Path(best).parent == first_dir
            self.state.best_model_checkpoint = str(run_dir / Path(best).name) if is_of_this_run else best

    def _load_callback_state(self) -> None:
        super()._load_callback_state()
        self._agree_on_best(Path(self.args.output_dir))  # the trainer's state has just been read

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._models:
            return super()._save_optimizer_and_scheduler(output_dir)
        folder, peers = Path(output_dir), self._models.peers
        save_whole(state_in_order(self.optimizer), folder / stock.OPTIMIZER_NAME, peers, peers.is_first)
        peers.from_first(lambda: torch.save(self.lr_scheduler.state_dict(), folder / stock.SCHEDULER_NAME))
        is_shared = is_seen_by_all(folder / stock.OPTIMIZER_NAME, peers)
        with peers.together():
            if is_shared or peers.is_first:
                write_checksums(folder, peers if is_shared else peers.alone(), _CHECKED)
        if self.args.save_on_each_node:
            spread(folder, peers, self.args.should_save)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._models:  # the file that marks a checkpoint as complete comes next
            self._models.peers.agree()

    def _load_weights(self, checkpoint: str) -> bool:
        """Have each rank read its own shards. Return False if the files are not a whole model's safetensors."""
        names = stock.SAFE_WEIGHTS_NAME, stock.SAFE_WEIGHTS_INDEX_NAME
        if not self._sharded() or stock._is_peft_model(self.model):
            return False
        if not any(Path(checkpoint, name).is_file() for name in names):
            return False
        # transformers leaves some weights out of its files, and those keep their values.
        is_strict = not getattr(self.model, "_keys_to_ignore_on_save", None)
        load_weights(current_state(self.model), checkpoint, strict=is_strict)
        return True

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._load_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        if not self._load_weights(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _with_best_files(self, load: Callable[[], None]) -> None:
        if not self._models:
            return load()
        folders.fetch(Path(self.state.best_model_checkpoint), self._models.peers)
        with self._models.peers.together():  # the first rank may go on to delete checkpoints
            load()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._models or checkpoint is None:
            return super()._load_optimizer_and_scheduler(checkpoint)
        optimizer, scheduler = (Path(checkpoint, name) for name in (stock.OPTIMIZER_NAME, stock.SCHEDULER_NAME))
        with self._models.peers.together():
            if optimizer.is_file() and scheduler.is_file():
                self.optimizer.load_state_dict(torch.load(optimizer, "cpu", weights_only=True, mmap=True))
                self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
