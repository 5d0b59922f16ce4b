"""Recompute a block of the model's Python in backward, as if it had run only once."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from compat.eager.autograd import leaving_checkpoints
from compat.python.holders import entries, has_entries, refill
from compat.trees import flatten


class _Snapshot:
    """A snapshot of what a block's forward may both read and change: attributes, buffers and Python's generators."""

    def __init__(self, block: nn.Module) -> None:
        tables = list(map(vars, block.modules()))
        held = [value for table in tables for value in table.values() if isinstance(value, list | dict | set)]
        self._containers = [(each, entries(each)) for each in (*tables, *held)]
        self._random = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        for container, before in self._containers:
            if not has_entries(container, *before):
                refill(container, *before)
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])


def recomputed(block: nn.Module, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `function`, keeping none of its activations. Its second run starts from the state that the first one saw.

    That run gets copies of the arguments that it may change, such as a key-value cache, and leaves no trace.
    """
    tensors = {id(leaf): leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Tensor)}
    shared = {id(module): module for module in block.modules()}
    before, arguments = _Snapshot(block), copy.deepcopy((args, kwargs), tensors | shared)
    buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
    runs = 0

    def run(*_: Tensor) -> Any:
        nonlocal runs, args, kwargs
        runs += 1
        if runs == 1:
            given, args, kwargs = (args, kwargs), (), {}
            return function(*given[0], **given[1])
        with as_it_was(block, buffers, before):
            again = copy.deepcopy(arguments, tensors | shared)
            return function(*again[0], **again[1])

    with leaving_checkpoints():
        return checkpoint(run, *tensors.values(), use_reentrant=False)


@contextlib.contextmanager
def as_it_was(
    block: nn.Module, buffers: Sequence[tuple[Tensor, Tensor]], before: _Snapshot | None = None
) -> Iterator[None]:
    """Give the block's buffers the earlier values that they are paired with, and undo all changes on exit."""
    now, copies = _Snapshot(block), {id(buffer): old.clone() for buffer, old in buffers}
    try:
        (before or now).restore()
        with torch.no_grad():
            for module in block.modules():
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, copies.get(id(buffer), buffer))
        yield
    finally:
        now.restore()
