"""Gather the DTensors in a value, such as a state dict, into whole tensors on the CPU or in a file."""

from __future__ import annotations

import mmap
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.files import drafting
from autoparallel.integrations.quantized.layers import unpacked_state_dict
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.state.entries import State, memory_of
from autoparallel.runtime.state.values import tensors_within, with_tensors


def _by_memory(value: Any) -> list[list[Tensor]]:
    """Return a value's tensors, grouping those that are the same memory, as tied weights are."""
    groups: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors_within(value):
        groups.setdefault(memory_of(tensor), []).append(tensor)
    return list(groups.values())


def _in_turn(groups: Sequence[Sequence[Tensor]], peers: Peers) -> Iterator[Tensor]:
    """Yield the whole value of each group, one at a time. Every rank must iterate to the end."""
    if not peers.are_alike([(tuple(x.shape), x.dtype, x.placements) for x, *_ in groups if isinstance(x, DTensor)]):
        raise ValueError("The ranks hold different DTensors to save. Every rank must pass its own part of each.")
    for tensor in (group[0].detach() for group in groups):
        yield tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _by_id(groups: Sequence[Sequence[Tensor]], replacements: Sequence[Tensor]) -> dict[int, Tensor]:
    return {id(old): new for group, new in zip(groups, replacements, strict=True) for old in group}


def gather_tensors(value: Any, peers: Peers, keeps: bool) -> dict[int, Tensor]:
    """Return a whole CPU copy of each tensor in a value by its id, or nothing unless this rank `keeps` them.

    Every rank calls this, with the same DTensors.
    """
    groups = _by_memory(value)
    wholes = [whole.to("cpu", copy=True) for whole in _in_turn(groups, peers) if keeps]
    return _by_id(groups, wholes) if keeps else {}


def gather_state_dict(state: State, keeps: bool) -> dict[str, Any]:
    """Return the whole state dict, or an empty one unless this rank `keeps` it. Every rank calls this."""
    with state.job.peers.together():
        state.require_values()
        sharded = state.model.state_dict()
        tensors = tensors_within(sharded)
    wholes = gather_tensors(tensors, state.job.peers, keeps)
    return unpacked_state_dict(state.model, with_tensors(sharded, wholes)) if keeps else {}


def save_whole(value: Any, file: Path, peers: Peers, writes: bool) -> None:
    """Write what `torch.save` would for a value with whole tensors, holding one at a time. Every rank calls this.

    A rank that `writes` first saves the value with room for its tensors, and then fills those through a memory map.
    """
    groups, targets = _by_memory(value), []
    with ExitStack() as stack:
        with peers.together():
            if writes:
                file.parent.mkdir(parents=True, exist_ok=True)
                draft = stack.enter_context(drafting(file))
                blanks = [torch.empty(each[0].shape, dtype=each[0].dtype, device="cpu") for each in groups]
                with torch.serialization.skip_data():
                    torch.save(with_tensors(value, _by_id(groups, blanks)), draft)
                with draft.open("r+b") as opened:  # or a full disk would kill the process
                    os.posix_fallocate(opened.fileno(), 0, draft.stat().st_size)
                with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
                    targets = tensors_within(torch.load(draft, mmap=True, weights_only=False))
        for whole in _in_turn(groups, peers):
            if writes:
                targets.pop(0).copy_(whole)
        with peers.together():
            stack.close()
