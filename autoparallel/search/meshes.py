"""The mesh shapes worth trying for a number of devices, and the axes of a mesh that are divided or act as one."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import collective_cost
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import Codes
from autoparallel.ir.sharding.route import ALL_GATHER
from autoparallel.ir.sharding.sub_axes import SubAxes


def mesh_shapes(devices: int, cluster: Cluster) -> list[MeshShape]:
    """Return the one-axis shape, and then the two-axis shapes whose second axis lies inside a node, widest first."""
    inner = [size for size in range(cluster.devices_per_node, 1, -1) if cluster.devices_per_node % size == 0]
    return [(devices,), *((devices // size, size) for size in inner if devices % size == 0 and size < devices)]


def wider_shapes(devices: int, cluster: Cluster) -> list[MeshShape]:
    """Return the two-axis shapes whose second axis spans several nodes.

    Tokens then go to fewer ranks, which hold more experts each.
    """
    sizes = [nodes * cluster.devices_per_node for nodes in (2, 4, 8)]
    return [(devices // size, size) for size in sizes if devices % size == 0 and size < devices]


def default_axis_names(mesh: MeshShape, stage_axis: int | None = None) -> tuple[str, ...]:
    if stage_axis is not None:
        others = default_axis_names(mesh[1:]) if len(mesh) > 1 else ()
        others = ("dp", "cp", "tp") if len(others) == 3 else others
        return (*others[:stage_axis], "pp", *others[stage_axis:])
    return {1: ("dp",), 2: ("dp", "tp")}.get(len(mesh), tuple(f"axis{axis}" for axis in range(len(mesh))))


def join_axes(mesh: MeshShape, cluster: Cluster, asked: Collection[Codes], most_free: int) -> tuple[int, ...]:
    """Return the axes that must repeat the previous axis's choice, so that only `most_free` axes choose freely.

    Each free axis multiplies the number of every op's strategies. Neighbours with the most alike links are joined
    first. Two axes on which the user has `asked` for different placements stay apart.
    """

    def byte_seconds(axis: int) -> float:
        return collective_cost(ALL_GATHER, (axis,), mesh, cluster)[1] * mesh[axis] / (mesh[axis] - 1)

    def unlikeness(axis: int) -> float:
        return round(abs(math.log(byte_seconds(axis) / byte_seconds(axis - 1))), 6)

    real = [axis for axis, ranks in enumerate(mesh) if ranks > 1]
    joinable = [axis for axis in real if axis - 1 in real and all(codes[axis] == codes[axis - 1] for codes in asked)]
    return tuple(sorted(sorted(joinable, key=unlikeness)[: max(0, len(real) - most_free)]))


def sub_axes_to_try(mesh: MeshShape, cluster: Cluster) -> tuple[tuple[int, ...], ...]:
    """Return the sizes of the sub-axes to try for a mesh with one real axis, or () if there are none.

    The axis is divided where it leaves a node, or else near its square root.
    """
    ranks = math.prod(mesh)
    inner = math.gcd(ranks, cluster.devices_per_node)
    if inner in (1, ranks):
        inner = max(size for size in range(1, math.isqrt(ranks) + 1) if ranks % size == 0)
    if inner == 1 or ranks not in mesh:
        return ()
    return tuple((ranks // inner, inner) if size > 1 else (1,) for size in mesh)


def seen_by(sub_axes: SubAxes, cluster: Cluster) -> Cluster:
    """Return the cluster at the pace of the mesh's slowest device, with the ranks of a node counted by sub-axis."""
    pace = cluster.pace(math.prod(sub_axes.mesh))
    matmul, attention = pace * cluster.matmul_efficiency, pace * cluster.attention_efficiency
    cluster = replace(cluster, matmul_efficiency=matmul, attention_efficiency=attention)
    if not cluster.neighbours:
        return cluster
    neighbours = [
        min(ranks, max(1, together // math.prod(sizes[at + 1 :])))
        for together, sizes in zip(cluster.neighbours, sub_axes.sizes, strict=True)
        for at, ranks in enumerate(sizes)
    ]
    return replace(cluster, neighbours=tuple(neighbours))
