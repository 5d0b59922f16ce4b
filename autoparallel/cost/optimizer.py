"""The memory and the time of an optimizer's update on one rank. `docs/cost-model.md` derives the counts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import matmul_seconds, stream_seconds
from autoparallel.cost.moves import collective_cost
from autoparallel.ir.nodes import Value
from autoparallel.ir.sharding.layout import Layout, MeshShape, Shape, local_shape
from autoparallel.ir.sharding.route import ALL_TO_ALL

_BLOCK, _LEAST_QUANTISED = 256, 4096  # elements that share an fp32 scale, and the fewest that are kept in 8 bits
_NEWTON_SCHULZ_STEPS = 5
_HALF, _ALIGNED = 2, 16  # the bytes of a bf16, and of the loads of tensor cores


class Shard(NamedTuple):
    """One rank's part of a trained parameter."""

    whole: Shape
    local: Shape
    itemsize: int

    @classmethod
    def of(cls, value: Value, layout: Layout, mesh: MeshShape) -> Shard:
        return cls(value.shape, local_shape(value.shape, layout, mesh), value.itemsize)

    @property
    def numel(self) -> int:
        return math.prod(self.local)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize


class Optimizer:
    """An optimizer whose one fused kernel keeps `states` tensors of each parameter's size and dtype."""

    is_in_lockstep = False  # whether all ranks wait for each parameter's update, also those that hold none of it

    def __init__(self, states: int) -> None:
        self.states = states

    def state_nbytes(self, shard: Shard) -> int:
        return self.states * shard.nbytes

    def copies_all(self, cluster: Cluster) -> bool:
        """Return whether the update takes one more copy of all shards at once, as torch's `foreach` kernels do."""
        return cluster.is_gpu

    def scratch_nbytes(self, shard: Shard) -> int:
        """Return the temporary memory of an update that goes shard by shard, while it is at this one."""
        return 2 * shard.nbytes

    def seconds(self, shard: Shard, mesh: MeshShape, cluster: Cluster) -> float:
        """Return the time to read the gradient, and to read and write the parameter and its state."""
        return stream_seconds(3 * shard.nbytes + 2 * self.state_nbytes(shard), cluster)

    def in_rounds(self, shards: Iterable[Shard], mesh: MeshShape, cluster: Cluster) -> tuple[int, float]:
        """Return the bytes in flight and the seconds of waiting, if the ranks deal the parameters out."""
        return 0, 0.0


class _NoUpdate(Optimizer):
    def copies_all(self, cluster: Cluster) -> bool:
        return False

    def scratch_nbytes(self, shard: Shard) -> int:
        return 0

    def seconds(self, shard: Shard, mesh: MeshShape, cluster: Cluster) -> float:
        return 0.0


class _ShardByShard(Optimizer):
    def copies_all(self, cluster: Cluster) -> bool:
        return False


def _launches(count: int, cluster: Cluster) -> float:
    return count * max(cluster.launch_seconds, cluster.host_seconds * cluster.is_gpu)


class _Adam8bit(_ShardByShard):
    def state_nbytes(self, shard: Shard) -> int:
        if shard.numel < _LEAST_QUANTISED:
            return self.states * 4 * shard.numel
        return self.states * (shard.numel + 4 * -(-shard.numel // _BLOCK))

    def seconds(self, shard: Shard, mesh: MeshShape, cluster: Cluster) -> float:
        return super().seconds(shard, mesh, cluster) + _launches(1, cluster)


class _Adafactor(_ShardByShard):
    """It keeps a variance for each row and for each column of a matrix, and runs one kernel for each op."""

    _PASSES, _KERNELS = 19, 20
    is_in_lockstep = True

    def state_nbytes(self, shard: Shard) -> int:
        if len(shard.whole) < 2:
            return shard.nbytes
        *stack, rows, columns = shard.local
        return math.prod(stack) * (rows + columns) * shard.itemsize

    def seconds(self, shard: Shard, mesh: MeshShape, cluster: Cluster) -> float:
        # The norms of the parameter and of the update, and the means over the dimension that is split.
        sums = 3 * _all_to_all(mesh, cluster)[0] * (shard.local != shard.whole)
        return stream_seconds(self._PASSES * shard.nbytes, cluster) + _launches(self._KERNELS, cluster) + sums


class _Muon(_ShardByShard):
    """Each matrix is orthogonalised in bf16 by one rank of the mesh. Adam updates the other parameters."""

    _PASSES, _KERNELS = 12, 8

    def state_nbytes(self, shard: Shard) -> int:
        return (1 if _is_matrix(shard) else 2) * shard.nbytes

    def scratch_nbytes(self, shard: Shard) -> int:
        if not _is_matrix(shard):
            return super().scratch_nbytes(shard)
        return shard.nbytes + _HALF * (4 * math.prod(shard.whole) + 2 * min(shard.whole) ** 2)

    def seconds(self, shard: Shard, mesh: MeshShape, cluster: Cluster) -> float:
        """Return the time that a matrix adds to the update, if all ranks have equally many of its size."""
        if not _is_matrix(shard):
            return super().seconds(shard, mesh, cluster)
        ranks, (latency, per_byte) = math.prod(mesh), _all_to_all(mesh, cluster)
        pieces, nbytes = min(math.prod(shard.whole) / shard.numel, ranks), _HALF * shard.numel
        dealing = 2 * (latency + per_byte * nbytes * pieces) / ranks * (pieces > 1)
        broadcast = (latency + per_byte * nbytes) * (2 * pieces <= ranks)
        own = stream_seconds(self._PASSES * shard.nbytes, cluster) + _launches(self._KERNELS, cluster)
        return own + dealing + broadcast + _newton_schulz_seconds(shard, cluster) / ranks

    def in_rounds(self, shards: Iterable[Shard], mesh: MeshShape, cluster: Cluster) -> tuple[int, float]:
        """Count rounds that give each rank one matrix, and that last as long as the largest takes."""
        ranks, counts = math.prod(mesh), Counter(filter(_is_matrix, shards))
        seconds = {shard: _newton_schulz_seconds(shard, cluster) for shard in counts}
        matrices = sorted(counts.elements(), key=seconds.__getitem__, reverse=True)
        rounds = [matrices[first : first + ranks] for first in range(0, len(matrices), ranks)]
        nbytes = max((2 * _HALF * sum(shard.numel for shard in each) for each in rounds), default=0)
        return nbytes, sum(seconds[each[0]] - sum(map(seconds.__getitem__, each)) / ranks for each in rounds)


def _is_matrix(shard: Shard) -> bool:
    return len(shard.whole) == 2 and shard.numel > 0


def _newton_schulz_seconds(shard: Shard, cluster: Cluster) -> float:
    short, long = sorted(shard.whole)
    return _NEWTON_SCHULZ_STEPS * sum(
        matmul_seconds(m * n, k, _HALF * (m * n + (m + n) * k), _HALF, _ALIGNED, cluster)
        for m, n, k in ((short, short, long), (short, short, short), (short, long, short))
    )


def _all_to_all(mesh: MeshShape, cluster: Cluster) -> tuple[float, float]:
    return collective_cost(ALL_TO_ALL, tuple(range(len(mesh))), mesh, cluster)


OPTIMIZERS: dict[str | None, Optimizer] = {
    "adam": Optimizer(2),
    "adamw": Optimizer(2),
    "adamw8bit": _Adam8bit(2),
    "adafactor": _Adafactor(1),
    "muon": _Muon(1),
    "momentum": Optimizer(1),
    "sgd": Optimizer(0),
    None: _NoUpdate(0),
}


class Update(NamedTuple):
    """What an optimizer costs one rank."""

    state_nbytes: int
    scratch_nbytes: int
    seconds: float


def update_of(optimizer: Optimizer, shards: Iterable[Shard], mesh: MeshShape, cluster: Cluster) -> Update:
    shards = list(shards)
    counts, (in_flight, waiting) = Counter(shards).items(), optimizer.in_rounds(shards, mesh, cluster)
    copies = sum(count * shard.nbytes for shard, count in counts)
    largest = max((optimizer.scratch_nbytes(shard) for shard, _ in counts), default=0)
    return Update(
        sum(count * optimizer.state_nbytes(shard) for shard, count in counts),
        copies if optimizer.copies_all(cluster) else largest + in_flight,
        waiting + sum(count * optimizer.seconds(shard, mesh, cluster) for shard, count in counts),
    )
