"""Gather a unit's parameters, or reduce their gradients, in a few collectives that run beside compute."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from autoparallel.runtime.ranks.shards import Sharding, piece_of
from autoparallel.schedule.lower.rank import MeshRank
from compat.distributed import functional as collectives
from compat.distributed.dtensors import shards_of
from compat.dtensor import laid_out

_PACKED_NBYTES = 4 << 20  # smaller tensors are copied into one packet, and larger ones travel from where they lie


def started(
    transfer: Callable[..., Iterator[None]], held: list[Tensor], shardings: Sequence[Sharding], rank: MeshRank
) -> Callable[[], list[Tensor]]:
    """Start `gather` or `reduce`, and return a function that finishes it. Every rank calls both in the same order.

    Each yields whenever it has started some collectives, and leaves its results in `held`.
    """
    next(steps := transfer(held, shardings, rank), None)

    def finish() -> list[Tensor]:
        list(steps)
        results, held[:] = list(held), []  # or this function would keep them alive
        return results

    return finish


def _packets(tensors: dict[int, Tensor], sizes: dict[int, int]) -> list[list[int]]:
    small: dict[torch.dtype, list[int]] = defaultdict(list)
    large = []
    for at, tensor in tensors.items():
        if sizes[at] * tensor.itemsize >= _PACKED_NBYTES:
            large.append([at])
        else:
            small[tensor.dtype].append(at)
    return [*large, *small.values()]


def _joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(list(pieces), dim)


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Return the tensor with `dim` first, and lengthened to `length`."""
    tensor = tensor.movedim(dim, 0)
    return tensor if len(tensor) == length else F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, length - len(tensor)))


def _split_on(sharding: Sharding, axis: int, rank: MeshRank) -> tuple[int, int, int]:
    """Return the dimension that an axis splits, its length before that split, and the length of a chunk."""
    dim, mesh = int(sharding.codes[axis][1:]), tuple(sharding.mesh.shape)
    outer = (*sharding.codes[:axis], *["R"] * (len(mesh) - axis))
    part = piece_of(sharding.shape, outer, mesh, rank.coords)[dim]
    return dim, part.stop - part.start, -(-(part.stop - part.start) // mesh[axis])


def gather(held: list[Tensor], shardings: Sequence[Sharding], rank: MeshRank) -> Iterator[None]:
    """Replace shards with their whole tensors. Each is contiguous, and has its own memory unless it was never split."""
    for at, each in enumerate(shardings):
        if each.codes != each.at_home.codes:  # the other stages of a pipeline first get the shards of its own
            (held[at],) = shards_of([laid_out(each.wrap(held[at].detach()), each.at_home.layout)])
    shardings = [each.at_home for each in shardings]
    for axis, group in reversed(list(enumerate(rank.groups))):
        ranks = group.size()
        splits = {at: _split_on(x, axis, rank) for at, x in enumerate(shardings) if x.codes[axis] != "R" and ranks > 1}
        chunks = {at: _padded(held[at], dim, chunk) for at, (dim, _, chunk) in splits.items()}
        packets = _packets(chunks, {at: chunk.numel() * ranks for at, chunk in chunks.items()})
        arriving = _start_gathers([[chunks[at].reshape(-1) for at in packet] for packet in packets], rank, axis)
        shapes = {at: chunk.shape for at, chunk in chunks.items()}
        del chunks
        if packets:
            yield
        for packet in packets:
            for at, part in zip(packet, arriving.pop(0)(), strict=True):
                dim, length, chunk = splits[at]
                held[at] = part.view(ranks * chunk, *shapes[at][1:])[:length].movedim(0, dim).contiguous()


def reduce(held: list[Tensor], shardings: Sequence[Sharding], rank: MeshRank) -> Iterator[None]:
    """Replace whole gradients with this rank's shards of their sums over all ranks."""
    is_complex, stored, shardings = [x.is_complex() for x in held], shardings, [each.at_home for each in shardings]
    held[:] = [torch.view_as_real(x) if x.is_complex() else x for x in held]
    # An axis that shards leaves less to add up on the others.
    order = sorted(range(len(rank.groups)), key=lambda axis: all(x.codes[axis] == "R" for x in shardings))
    for axis in (axis for axis in order if rank.groups[axis].size() > 1):
        ranks = rank.groups[axis].size()
        splits = {at: _split_on(x, axis, rank) for at, x in enumerate(shardings) if x.codes[axis] != "R"}
        arriving, shapes = [], dict[int, torch.Size]()
        for is_split in (True, False):
            chosen = {at: x for at, x in enumerate(held) if (at in splits) == is_split}
            chosen |= {
                at: _padded(chosen[at], dim, chunk * ranks) for at, (dim, _, chunk) in splits.items() if is_split
            }
            shapes |= {at: x.shape for at, x in chosen.items()}
            for packet in _packets(chosen, {at: x.numel() for at, x in chosen.items()}):
                parts = ranks if is_split else 1
                sent = [chosen[at].reshape(parts, chosen[at].numel() // parts) for at in packet]
                arriving.append((packet, _start_sum(sent, is_split, rank, axis)))
        held[:], chosen, sent = [x.new_empty(0) for x in held], {}, []
        yield
        for packet, wait in arriving:
            parts = ranks if packet[0] in splits else 1
            for at, part in zip(packet, wait().split([shapes[at].numel() // parts for at in packet]), strict=True):
                if at in splits:
                    dim, length, chunk = splits[at]
                    own = max(min(chunk, length - chunk * rank.coords[axis]), 0)
                    held[at] = part.view(chunk, *shapes[at][1:])[:own].movedim(0, dim)
                else:
                    held[at] = part.view(shapes[at])
    pairs = zip(held, is_complex, strict=True)
    held[:] = [torch.view_as_complex(x.clone(memory_format=torch.contiguous_format)) if was else x for x, was in pairs]
    held[:] = [
        x if each.layout.is_here else x.new_empty(each.local_shape) for x, each in zip(held, stored, strict=True)
    ]


def _is_native(tensor: Tensor) -> bool:
    """Return whether to use the backend's own all-gather and reduce-scatter.

    On gloo, both are fastest as an all-to-all in which no rank sends to itself.
    """
    return not tensor.is_cpu


def _to_others(flat: Tensor, rank: MeshRank, axis: int) -> Tensor:
    """Start to send an equal part to each other rank."""
    ranks = rank.groups[axis].size()
    sizes = [len(flat) // (ranks - 1) * (each != rank.coords[axis]) for each in range(ranks)]
    return collectives.all_to_all(flat, sizes, sizes, rank.groups[axis])


def _start_gathers(packets: list[list[Tensor]], rank: MeshRank, axis: int) -> list[Callable[[], list[Tensor]]]:
    """Start to gather packets of flat tensors, and return for each packet a function that waits for it.

    That function returns the packet's tensors, each with one row for each rank.
    """
    if not packets:
        return []
    group, place, is_native = rank.groups[axis], rank.coords[axis], _is_native(packets[0][0])
    senders = group.size() - (not is_native)
    # As bytes, since the backends reject the rarer dtypes.
    sent = [_joined(packet * (1 if is_native else senders), 0).view(torch.uint8) for packet in packets]
    arriving = collectives.all_gather(sent, group) if is_native else [_to_others(each, rank, axis) for each in sent]

    def finish(packet: list[Tensor], flat: Tensor) -> list[Tensor]:
        parts = collectives.wait(flat).view(packet[0].dtype).view(senders, -1).split(list(map(len, packet)), 1)
        if not is_native:
            return [torch.cat([x[:place], own[None], x[place:]]) for x, own in zip(parts, packet, strict=True)]
        return [x.clone(memory_format=torch.contiguous_format) if len(parts) > 1 else x for x in parts]

    return [functools.partial(finish, *pair) for pair in zip(packets, arriving, strict=True)]


def _start_sum(packet: list[Tensor], is_split: bool, rank: MeshRank, axis: int) -> Callable[[], Tensor]:
    """Start to add up the ranks' matrices, side by side. If `is_split`, each rank gets the row with its number."""
    group, place = rank.groups[axis], rank.coords[axis]
    if is_split and not _is_native(packet[0]):
        others = _joined([rows[at] for at in range(group.size()) if at != place for rows in packet], 0)
        terms, own = _to_others(others, rank, axis), torch.cat([rows[place] for rows in packet])
        return lambda: functools.reduce(Tensor.add_, collectives.wait(terms).view(group.size() - 1, len(own)), own)
    (total,) = (collectives.reduce_scatter if is_split else collectives.all_reduce)([_joined(packet, 1)], group)
    return lambda: collectives.wait(total).view(-1)
