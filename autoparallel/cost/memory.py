"""The memory that shards take, and how much of a device is left for them."""

from __future__ import annotations

import math

from autoparallel.cost.cluster import GIB, Cluster
from autoparallel.ir.nodes import Value
from autoparallel.ir.sharding.layout import Layout, MeshShape, local_shape

# `docs/cost-model.md` gives the reasons for these.
_CONTEXT_NBYTES, _COMMUNICATOR_NBYTES = GIB, GIB // 2
_USABLE_SHARE, _USABLE_SHARE_OF_FIXED_SEGMENTS = 0.9, 0.77


def room_nbytes(
    gpu_nbytes: int, mesh: MeshShape, expandable_segments: bool = True, stages: int = 1, held_nbytes: int = 0
) -> int:
    """Return the bytes left for a step's tensors, after CUDA, NCCL, `held_nbytes` and the allocator's slack."""
    axes = sum(ranks > 1 for ranks in mesh)
    communicators = axes + 2 if axes else 0  # one per axis, the default group's, and the consistency check's
    communicators += max(0, axes - 2)  # flattened groups; that of all axes is the default group
    communicators += min(stages - 1, 2)  # for the sends to and from each neighbour in a pipeline
    outside = min(_CONTEXT_NBYTES + communicators * _COMMUNICATOR_NBYTES, gpu_nbytes // 2)
    share = _USABLE_SHARE if expandable_segments else _USABLE_SHARE_OF_FIXED_SEGMENTS
    return max(int((gpu_nbytes - outside - held_nbytes) * share), 1)


def default_budget(cluster: Cluster, mesh: MeshShape, expandable_segments: bool, stages: int, held_nbytes: int) -> int:
    if cluster.is_gpu:
        return room_nbytes(cluster.memory_nbytes, mesh, expandable_segments, stages, held_nbytes)
    return int(_USABLE_SHARE * cluster.memory_nbytes)


def local_nbytes(value: Value, layout: Layout, mesh: MeshShape) -> int:
    return math.prod(local_shape(value.shape, layout, mesh)) * value.dtype.itemsize if value.dtype else 0
