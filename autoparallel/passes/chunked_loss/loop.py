"""The instruction that runs a projection and its loss in chunks of tokens: its cost, its memory and its loop."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import stream_seconds
from autoparallel.cost.moves import Cost
from autoparallel.ir.sharding.layout import PENDING, Cut, Shape, Split, cut, local_shape, splits_of
from autoparallel.ops.aten.matmul import sum_dtype
from autoparallel.ops.cost import CostCache
from autoparallel.schedule.executor import CodeCache, Compiled, Routine
from autoparallel.schedule.fusion import fused_costs, fusion_groups
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.liveness import Lifetimes
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.lower.transfer import take_piece
from autoparallel.schedule.placed import Placed
from compat import kernels

Cuts = list[list[Cut | None]]  # by chunk and buffer


@dataclass(frozen=True, eq=False)
class Chunking:
    """The body of a chunked loop. It runs once for each index of the last mesh axis of `placed`, which is time.

    `inputs` and `outputs` are one chunk's, in the order of the whole loop's. An output that is a pending sum on that
    axis is accumulated: by the product itself if it is among `products`, which are not among the instructions.
    """

    placed: Placed
    instructions: list[Instruction]
    inputs: list[Buffer]
    outputs: list[Buffer]
    products: dict[Buffer, Instruction]

    @property
    def count(self) -> int:
        return self.placed.mesh[-1]

    @property
    def all_instructions(self) -> list[Instruction]:
        return [*self.instructions, *self.products.values()]


@dataclass(eq=False, slots=True)
class ChunkedLoss(Instruction):
    """Run a vocabulary projection and its loss as one loop over chunks of tokens."""

    chunks: Chunking

    does_arithmetic = is_loop = True

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        chunks, instructions = self.chunks, self.chunks.all_instructions
        groups = fusion_groups(instructions, chunks.outputs.__contains__, chunks.placed)
        inner = fused_costs(instructions, groups, chunks.placed, costs)
        seconds = chunks.count * sum(each.seconds for each in inner) + self.own_seconds(costs.cluster)
        return Cost(seconds, chunks.count * [call for each in inner for call in each.collectives])

    def own_seconds(self, cluster: Cluster) -> float:
        """Return the time that the loop takes to cut its inputs, and to join and add up its results."""
        chunks, seconds = self.chunks, 0.0
        for buffer in (buffer for buffer in (*chunks.inputs, *chunks.outputs) if buffer.layout[-1]):
            traffic = 2 * buffer.nbytes
            if buffer.layout[-1] == PENDING:
                wide = buffer.nbytes * max(1, 4 // buffer.value.itemsize)
                traffic = wide if buffer in chunks.products else buffer.nbytes + 2 * wide
            seconds += cluster.launch_seconds + stream_seconds(traffic, cluster)
        return chunks.count * seconds

    def workspace_nbytes(self, placed: Placed, cluster: Cluster) -> int:
        """Return the peak bytes of one chunk, plus those of the sums that stay in float32 until the last chunk."""
        chunks = self.chunks
        instructions, taken = chunks.all_instructions, [buffer for buffer in chunks.inputs if buffer.layout[-1]]
        groups = fusion_groups(instructions, chunks.outputs.__contains__, chunks.placed)
        lives, changes = (
            Lifetimes(instructions, taken, {}, chunks.placed, cluster, groups),
            np.zeros(len(instructions) + 1, dtype=int),
        )
        sums = [each for each in chunks.outputs if each.layout[-1] == PENDING]
        widened = {each: wide for each in sums if each.dtype and (wide := sum_dtype(each.dtype)) != each.dtype}
        for buffer in lives.born.keys() - {*chunks.inputs, *(chunks.products.keys() - widened.keys())} | {*taken}:
            changes[lives.born[buffer]] += buffer.nbytes
            changes[len(instructions) if buffer in chunks.outputs else lives.dies[buffer] + 1] -= buffer.nbytes
        return int(changes.cumsum().max()) + sum(each.numel * wide.itemsize for each, wide in widened.items())

    @property
    def host_calls(self) -> float:
        return self.chunks.count * sum(instr.host_calls for instr in self.chunks.all_instructions)

    def looped(self, rank: MeshRank, is_backward: bool) -> ChunkLoop:
        return ChunkLoop(self.chunks, rank, is_backward)


def _results_of(chunks: Chunking) -> list[Buffer]:
    """Return what a chunk hands to the loop. A product that adds to a sum is left to the loop, with its operands."""
    found = (chunks.products[each].inputs if each in chunks.products else [each] for each in chunks.outputs)
    return [buffer for buffers in found for buffer in buffers]


class ChunkLoop:
    """A chunked loss on one rank.

    It takes each chunk's rows of the inputs, runs the chunk, and puts the results together. Equal chunks share code.
    """

    def __init__(self, chunks: Chunking, rank: MeshRank, is_backward: bool) -> None:
        self._chunks, mesh, coords = chunks, chunks.placed.mesh, rank.coords
        self.code_caches, self._routines = list[CodeCache](), list[Routine]()
        phase, known = Phase(instructions=chunks.instructions), dict[Hashable, Routine]()
        for own in map(rank.in_chunk, range(chunks.count)):
            sizes = tuple(local_shape(each.value.shape, each.layout, mesh, own.coords) for each in phase.made())
            if sizes not in known:
                self.code_caches.append(CodeCache(chunks.placed, own))
                known[sizes] = Routine(phase, chunks.inputs, _results_of(chunks), self.code_caches[-1], is_backward)
            self._routines.append(known[sizes])

        nodes = (instr.node for instr in chunks.instructions)
        tokens = next((node.result.shape[node.elastic_dim] for node in nodes if node.elastic_dim is not None), 0)

        def cut_of(buffer: Buffer, chunk: int) -> Cut | None:
            *others, split = buffer.layout
            if not isinstance(split, Split):
                return None
            found = cut(buffer.value.shape, splits_of(tuple(others)), len(others), split, mesh, (*coords, chunk))
            # An even split is written in whole chunks, but a list of another length must be cut between tokens.
            return found._replace(length=tokens, after=found.after * found.length // tokens) if tokens else found

        self._taken, self._put = (
            [[cut_of(buffer, chunk) for buffer in buffers] for chunk in range(chunks.count)]
            for buffers in (chunks.inputs, chunks.outputs)
        )
        self._shapes = [local_shape(each.value.shape, each.layout[:-1], mesh[:-1], coords) for each in chunks.outputs]
        self._is_elastic = bool(tokens)

    def run(self, inputs: list[Any], compiled: Compiled | None) -> list[Tensor]:
        chunks = self._chunks
        given = [x.contiguous() if where else x for x, where in zip(inputs, self._taken[0], strict=True)]
        wholes: list[Any] = [None] * len(chunks.outputs)
        taken, put, shapes = self._resized(given) if self._is_elastic else (self._taken, self._put, self._shapes)
        for chunk, cuts in enumerate(taken):
            pieces = [take_piece(x, where) if where else x for x, where in zip(given, cuts, strict=True)]
            results = self._routines[0 if self._is_elastic else chunk].run(None, pieces, compiled)[1]
            self._add(wholes, chunk, results, put[chunk], shapes)
        return [whole.to(buffer.dtype) for whole, buffer in zip(wholes, chunks.outputs, strict=True)]

    def _resized(self, given: Sequence[Tensor]) -> tuple[Cuts, Cuts, list[Shape]]:
        """Return the inputs' cuts, the outputs' cuts and the outputs' shapes for this step's count of tokens."""
        planned, x = next((where, x) for where, x in zip(self._taken[0], given, strict=True) if where)
        length = x.numel() // (planned.before * planned.after)
        count = -(-length // planned.chunk)

        def sized(shape: Shape, buffer: Buffer, size: int) -> Shape:
            dim = split.dim if isinstance(split := buffer.layout[-1], Split) else -1
            return tuple(
                size * buffer.value.shape[at] // planned.length if at == dim else n for at, n in enumerate(shape)
            )

        def cuts(first: Sequence[Cut | None], buffers: Sequence[Buffer], chunk: int) -> list[Cut | None]:
            found = (where and where._replace(length=length, ranks=count, coord=chunk) for where in first)
            pairs = zip(found, buffers, strict=True)
            return [x and x._replace(piece_shape=sized(x.piece_shape, buffer, x.held)) for x, buffer in pairs]

        inputs, outputs = self._chunks.inputs, self._chunks.outputs
        taken, put = (
            [cuts(self._taken[0], inputs, at) for at in range(count)],
            [cuts(self._put[0], outputs, at) for at in range(count)],
        )
        return taken, put, [sized(shape, buffer, length) for shape, buffer in zip(self._shapes, outputs, strict=True)]

    def _add(
        self, wholes: list[Any], chunk: int, results: list[Tensor], cuts: Sequence[Cut | None], shapes: Sequence[Shape]
    ) -> None:
        for at, (buffer, where) in enumerate(zip(self._chunks.outputs, cuts, strict=True)):
            result = results.pop(0)
            if buffer in self._chunks.products:
                wholes[at] = kernels.add_product(wholes[at], result, results.pop(0), sum_dtype(result.dtype))
            elif where:
                wholes[at] = wholes[at] if chunk else result.new_empty(shapes[at])
                place = wholes[at].view(where.before, where.length, where.after).narrow(1, where.start, where.held)
                place.copy_(result.reshape(place.shape))
            elif not chunk:
                wholes[at] = result.to(sum_dtype(result.dtype), copy=True)
            elif buffer.layout[-1] == PENDING:
                wholes[at] += result
