"""Fit a cluster to where the ranks of a real mesh are."""

from __future__ import annotations

import math
import os
import platform
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from autoparallel.cost.cluster import Cluster, detect_cluster, host_nbytes
from autoparallel.cost.links import network_rate
from autoparallel.ir.sharding.layout import MeshShape


class Seat(NamedTuple):
    """What one rank knows of its own machine."""

    host: str
    gpu: str | None
    cluster: Cluster
    network_bandwidth: float | None  # the rank's share of the machine's network bandwidth
    host_nbytes: int | None = None  # all of the machine's memory


def own_seat(device_type: str) -> Seat:
    cluster, host = detect_cluster(device_type), platform.node()
    if device_type != "cuda":
        return Seat(host, None, cluster, None)
    gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    network = network_rate()
    share = network and network / max(torch.cuda.device_count(), cluster.devices_per_node)
    return Seat(os.environ.get("NCCL_HOSTID", host), gpu, cluster, share, host_nbytes())


def cluster_of_seats(seats: Sequence[Seat], mesh: MeshShape) -> Cluster:
    """Return the cluster that the ranks' seats, in the mesh's order, describe.

    It has the slowest GPU, the slowest links and the least memory of any rank.
    """
    hosts, sharers = [seat.host for seat in seats], Counter(seat.gpu for seat in seats if seat.gpu)
    mates = Counter(hosts)

    def host_share(seat: Seat) -> int:
        return seat.host_nbytes // mates[seat.host] if seat.host_nbytes else seat.cluster.host_memory_nbytes

    cluster = replace(
        min((seat.cluster for seat in seats), key=lambda cluster: cluster.half_flops),
        memory_nbytes=min(seat.cluster.memory_nbytes // max(1, sharers[seat.gpu or ""]) for seat in seats),
        node_bandwidth=min(seat.cluster.node_bandwidth for seat in seats),
        network_bandwidth=min(seat.network_bandwidth or seat.cluster.network_bandwidth for seat in seats),
        devices_per_node=max(mates.values()),
        host_memory_nbytes=min(map(host_share, seats)),
    )
    return replace(cluster, neighbours=_neighbours(hosts, mesh))


def with_ranks(cluster: Cluster, ranks: Sequence[int], mesh: MeshShape) -> Cluster:
    """Return the cluster for a mesh over the given ranks of a job, whose ranks fill the cluster's nodes in order."""
    if list(ranks) == list(range(math.prod(mesh))):
        return cluster
    return replace(cluster, neighbours=_neighbours([rank // cluster.devices_per_node for rank in ranks], mesh))


def _neighbours(nodes: Sequence[Hashable], mesh: MeshShape) -> tuple[int, ...]:
    grid = np.reshape(np.asarray(nodes), mesh)
    groups = (np.moveaxis(grid, axis, -1).reshape(-1, ranks).tolist() for axis, ranks in enumerate(mesh))
    return tuple(min(min(Counter(group).values()) for group in along_axis) for along_axis in groups)
