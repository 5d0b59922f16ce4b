"""Find out which cluster a mesh's ranks sit in."""

from __future__ import annotations

from torch.distributed.device_mesh import DeviceMesh

from autoparallel.cost.cluster import Cluster, detect_cluster
from autoparallel.cost.topology import cluster_of_seats, own_seat, with_ranks
from autoparallel.runtime.ranks.peers import Peers


def find_cluster(given: Cluster | None, peers: Peers, mesh: DeviceMesh) -> Cluster:
    """Return the given cluster, or else the detected one, with the mesh's ranks placed in it. Every rank calls this."""
    shape = tuple(mesh.shape)
    if given or peers.is_fake:
        return with_ranks(given or detect_cluster(mesh.device_type), peers.ranks, shape)
    with peers.together():
        seat = own_seat(mesh.device_type)
    return cluster_of_seats(peers.gather(seat), shape)
