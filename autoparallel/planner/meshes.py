"""The mesh shapes worth trying for a number of devices."""

from __future__ import annotations

from autoparallel.cost.cluster import Cluster
from autoparallel.sharding.layout import MeshShape


def mesh_shapes(devices: int, cluster: Cluster) -> list[MeshShape]:
    """One axis, and two axes of which the second lies inside a node. Widest second axis first."""
    inner = [size for size in range(cluster.devices_per_node, 1, -1) if cluster.devices_per_node % size == 0]
    return [(devices,), *((devices // size, size) for size in inner if devices % size == 0 and size < devices)]


def default_axis_names(mesh: MeshShape) -> tuple[str, ...]:
    return {1: ("dp",), 2: ("dp", "tp")}.get(len(mesh), tuple(f"axis{axis}" for axis in range(len(mesh))))
