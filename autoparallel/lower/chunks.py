"""On one rank, take each chunk's rows of a step's inputs, and put its results together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from autoparallel.lower.transfer import take_piece
from autoparallel.schedule.phases import Buffer, Chunking
from autoparallel.schedule.sums import sum_dtype
from autoparallel.sharding.layout import PENDING, Coords, Cut, Split, cut, local_shape, splits_of
from compat import kernels

# Given a chunk's number and its inputs, which it empties, it returns what `results_of` names.
RunChunk = Callable[[int, list[Any]], Sequence[Tensor]]


def results_of(chunks: Chunking) -> list[Buffer]:
    """A product that adds to a sum is left to the loop, which then needs its operands."""
    found = (chunks.products[each].inputs if each in chunks.products else [each] for each in chunks.outputs)
    return [buffer for buffers in found for buffer in buffers]


class ChunkLoop:
    def __init__(self, chunks: Chunking, coords: Coords) -> None:
        self._chunks, mesh = chunks, chunks.placed.mesh

        def cut_of(buffer: Buffer, chunk: int) -> Cut | None:
            *others, split = buffer.layout
            if not isinstance(split, Split):
                return None
            return cut(buffer.value.shape, splits_of(tuple(others)), len(others), split, mesh, (*coords, chunk))

        self._taken, self._put = (
            [[cut_of(buffer, chunk) for buffer in buffers] for chunk in range(chunks.count)]
            for buffers in (chunks.inputs, chunks.outputs)
        )
        self._shapes = [local_shape(each.value.shape, each.layout[:-1], mesh[:-1], coords) for each in chunks.outputs]

    def run(self, inputs: list[Any], run_chunk: RunChunk) -> list[Tensor]:
        chunks = self._chunks
        given = [x.contiguous() if where else x for x, where in zip(inputs, self._taken[0], strict=True)]
        wholes: list[Any] = [None] * len(chunks.outputs)
        for chunk, cuts in enumerate(self._taken):
            pieces = [take_piece(x, where) if where else x for x, where in zip(given, cuts, strict=True)]
            self._add(wholes, chunk, list(run_chunk(chunk, pieces)))
        return [whole.to(buffer.dtype) for whole, buffer in zip(wholes, chunks.outputs, strict=True)]

    def _add(self, wholes: list[Any], chunk: int, results: list[Tensor]) -> None:
        for at, (buffer, where) in enumerate(zip(self._chunks.outputs, self._put[chunk], strict=True)):
            result = results.pop(0)
            if buffer in self._chunks.products:
                wholes[at] = kernels.add_product(wholes[at], result, results.pop(0), sum_dtype(result.dtype))
            elif where:
                wholes[at] = wholes[at] if chunk else result.new_empty(self._shapes[at])
                place = wholes[at].view(where.before, where.length, where.after).narrow(1, where.start, where.held)
                place.copy_(result.reshape(place.shape))
            elif not chunk:
                wholes[at] = result.to(sum_dtype(result.dtype), copy=True)
            elif buffer.layout[-1] == PENDING:
                wholes[at] += result
