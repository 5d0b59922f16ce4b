"""What all the parts of one parallel module work with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh

from autoparallel.lower.rank import MeshRank
from autoparallel.planner.settings import Settings
from autoparallel.ranks.peers import Peers
from autoparallel.ranks.shards import Sharding
from autoparallel.report.plan import Plan
from autoparallel.sharding.placements import Codes


@dataclass(frozen=True)
class Job:
    plan: Plan
    settings: Settings
    mesh: DeviceMesh
    rank: MeshRank
    peers: Peers
    identity: int  # the same on every rank

    @property
    def replicated(self) -> Codes:
        return ("R",) * self.mesh.ndim

    def whole(self, shape: Sequence[int]) -> Sharding:
        return Sharding(tuple(shape), self.replicated, self.mesh)
