"""Find in a Trainer's data the largest call of the model, and what to pad its inputs with."""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from autoparallel.planner.request import ForwardInputs
from compat.patching import setting
from compat.trees import map_tensors

_BATCHES_READ = 64
_TOKENS = ("input_ids", "decoder_input_ids")
_FILLS = dict.fromkeys(("attention_mask", "decoder_attention_mask", "token_type_ids", "position_ids"), 0)
_FILLS |= dict.fromkeys(("labels", "shift_labels"), -100)


class _Called(BaseException):
    """Carries the arguments of a call that is not made, past any handler of errors."""


@contextlib.contextmanager
def reading_ahead(trainer: Any) -> Iterator[None]:
    """Training must then get the data, and draw the numbers, that it would have."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(setting(trainer, "data_collator", copy.copy(trainer.data_collator)))
        if isinstance(trainer.train_dataset, IterableDataset):
            try:
                stack.enter_context(setting(trainer, "train_dataset", copy.deepcopy(trainer.train_dataset)))
            except TypeError as error:
                raise ValueError(
                    f"autoparallel's Trainer reads ahead, so it cannot honour a stream that cannot be copied: {error}."
                ) from error
        yield


def largest_batch(loader: DataLoader[Any]) -> Mapping[str, Any]:
    """Among this rank's first ones. Only token ids differ in length."""
    largest = None
    for batch in itertools.islice(loader, _BATCHES_READ):
        largest = batch if largest is None else max(largest, batch, key=_tokens)
        if not any(name in batch for name in _TOKENS):
            break
    getattr(loader, "end", bool)()  # accelerate's loader would count as running
    if largest is None:
        raise ValueError("The data set gives no batch, so there is nothing to plan for.")
    return largest


def _tokens(batch: Mapping[str, Any]) -> int:
    return sum(batch[name].numel() for name in (*_TOKENS, "labels") if torch.is_tensor(batch.get(name)))


def call_made_by(run: Callable[[], Any], model: nn.Module) -> ForwardInputs:
    """The arguments with which `run` calls the model. It is stopped there."""

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Called(args, kwargs)

    with model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
        try:
            run()
        except _Called as called:
            return ForwardInputs(*called.args)
    raise ValueError("autoparallel's Trainer cannot honour a compute_loss that does not call the model itself.")


def whole_sample(call: ForwardInputs) -> ForwardInputs:
    """With the rows of all ranks, at the longest of their lengths. Every rank calls this."""

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        shapes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shapes, tuple(tensor.shape))
        sizes = [max(each) if dim else sum(each) for dim, each in enumerate(zip(*shapes, strict=True))]
        return torch.empty(sizes, dtype=tensor.dtype, device="meta")

    return ForwardInputs(*map_tensors(whole, (call.args, dict(call.kwargs))))


def fills(model: nn.Module, sample: ForwardInputs) -> dict[str | int, float]:
    """For token ids and what goes with them, position by position."""
    if not any(name in sample.kwargs for name in _TOKENS):
        labels = sample.kwargs.get("labels")
        return (
            {"labels": -100} if torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point() else {}
        )
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    token = max(getattr(config, "pad_token_id", None) or 0, 0)
    known = dict.fromkeys(_TOKENS, token) | _FILLS
    given = {name: x for name, x in sample.kwargs.items() if name in known and torch.is_tensor(x)}
    # A float label cannot be ignored, and a float mask of scores hides nothing by a zero.
    return {
        name: known[name] for name, x in given.items() if not (x.is_floating_point() and (known[name] or x.ndim > 2))
    }
