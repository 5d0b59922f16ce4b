"""The settings, mesh, ranks and plan that all the parts of one parallel module work with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh

from autoparallel.cost.cluster import Cluster, detect_cluster
from autoparallel.cost.topology import cluster_of_seats, own_seat, with_ranks
from autoparallel.ir.sharding.placements import Codes
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.search.fills import Fills
from autoparallel.search.settings import Settings

# How losses that are taken on local outputs combine. DDP, and so the Trainer, weighs all ranks equally.
MEAN, SUM, EQUAL = "mean", "sum", "equal"


@dataclass(frozen=True, kw_only=True)
class Team:
    """The ranks that hold one model, and how they run it."""

    settings: Settings
    mesh: DeviceMesh
    rank: MeshRank
    peers: Peers
    identity: int  # the same on every rank
    local_loss: str = MEAN

    @property
    def replicated(self) -> Codes:
        return ("R",) * self.mesh.ndim

    def whole(self, shape: Sequence[int]) -> Sharding:
        return Sharding(tuple(shape), self.replicated, self.mesh)


@dataclass(frozen=True, kw_only=True)
class Job(Team):
    """A team with the plan that it runs."""

    plan: Plan
    fills: Fills | None = None

    @property
    def resizes(self) -> bool:
        """Whether a call may have other sizes than the sample."""
        return self.settings.dynamic or self.fills is not None


def find_cluster(given: Cluster | None, peers: Peers, mesh: DeviceMesh) -> Cluster:
    """Return the given cluster, or else the detected one, with the mesh's ranks placed in it. Every rank calls this."""
    shape = tuple(mesh.shape)
    if given or peers.is_fake:
        return with_ranks(given or detect_cluster(mesh.device_type), peers.ranks, shape)
    with peers.together():
        seat = own_seat(mesh.device_type)
    return cluster_of_seats(peers.gather(seat), shape)
