"""How long it takes to move a tensor between layouts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds
from autoparallel.ir.sharding.layout import Layout, MeshShape, layout_of, share, within_stage
from autoparallel.ir.sharding.packing import packing_of
from autoparallel.ir.sharding.route import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    LOCAL_MOVES,
    REDUCTIONS,
    Move,
    before_agreeing,
    route,
)

# nccl-tests reach 345 GB/s of 450 on NVLink.
NODE_EFFICIENCY = 0.77
NETWORK_EFFICIENCY = 0.9
# NCCL's tuning model gives a tree and a reduction in the switch these shares of a ring's rate on the same links.
_TREE_EFFICIENCY, _SWITCH_EFFICIENCY = 0.92, 0.85
_SWITCH_HOPS = 4  # to the switch and back for the sum, and again to spread it
_USUAL_NBYTES = 16 << 20
# The two legs of a relayed all-to-all: to the rank at the same place in each node, and among the ranks of one node.
BETWEEN_NODES, INSIDE_NODES = "all_to_all between nodes", "all_to_all inside nodes"


@functools.cache
def _sharing_a_node(axis: int, mesh: MeshShape, cluster: Cluster) -> int | None:
    """Return the fewest members of a process group on `axis` that share a node, or None if no group leaves its node."""
    ranks, stride, node = mesh[axis], math.prod(mesh[axis + 1 :]), cluster.devices_per_node
    if cluster.neighbours:
        return cluster.neighbours[axis] if cluster.neighbours[axis] < ranks else None
    # The groups lie in blocks of consecutive devices, which the nodes' edges cut into pieces. The pattern soon repeats.
    block = ranks * stride
    pieces = [min(block, node)]
    for start in range(0, min(math.prod(mesh), block * node), block):
        if start // node != (start + block - 1) // node:
            pieces += [node - start % node, (start + block - 1) % node + 1]
    return max(1, min(pieces) // stride) if min(pieces) < block and ranks > 1 else None


def leaves_nodes(kind: str, axes: tuple[int, ...], mesh: MeshShape, cluster: Cluster) -> bool:
    """Return whether a collective over `axes` goes through the network cards."""
    return kind != INSIDE_NODES and any(_sharing_a_node(axis, mesh, cluster) for axis in axes)


def neighbours_on(mesh: MeshShape, cluster: Cluster) -> tuple[int, ...]:
    """Return, for each axis, how many members of a process group share a node, or () if all ranks are in one."""
    sharing = [_sharing_a_node(axis, mesh, cluster) for axis in range(len(mesh))]
    return tuple(count or ranks for count, ranks in zip(sharing, mesh, strict=True)) if any(sharing) else ()


def collective_cost(
    kind: str, axes: tuple[int, ...], mesh: MeshShape, cluster: Cluster, nbytes: float = _USUAL_NBYTES
) -> tuple[float, float]:
    """Return a collective's latency, and its seconds per byte of the larger of its input and output.

    They are those of the algorithm that is fastest for `nbytes`, which is the one that NCCL picks.
    """
    if kind in (ALL_TO_ALL, BETWEEN_NODES, INSIDE_NODES):
        return _all_to_all_cost(kind, axes, mesh, cluster)
    ring = _ring_cost(kind, axes, mesh, cluster)
    if kind != ALL_REDUCE or not cluster.is_gpu:
        return ring
    return min(ring, *_tree_costs(axes, mesh, cluster), key=lambda cost: cost[0] + nbytes * cost[1])


@functools.cache
def _all_to_all_cost(kind: str, axes: tuple[int, ...], mesh: MeshShape, cluster: Cluster) -> tuple[float, float]:
    """Return the cost of an all-to-all. The shares for a rank's own node take its links, the rest its card."""
    ranks = math.prod(mesh[axis] for axis in axes)
    together = math.prod(_sharing_a_node(axis, mesh, cluster) or mesh[axis] for axis in axes)
    ranks, together = {BETWEEN_NODES: (-(-ranks // together), 1), INSIDE_NODES: (together, together)}.get(
        kind, (ranks, together)
    )
    link = cluster.node_bandwidth * NODE_EFFICIENCY
    card = min(link, cluster.network_bandwidth * NETWORK_EFFICIENCY)
    hop = cluster.node_hop_seconds + (cluster.network_hop_seconds - cluster.node_hop_seconds) / together * (
        ranks > together
    )
    return cluster.collective_seconds + (ranks - 1) * hop, max((together - 1) / link, (ranks - together) / card) / ranks


@functools.cache
def _tree_costs(axes: tuple[int, ...], mesh: MeshShape, cluster: Cluster) -> tuple[tuple[float, float], ...]:
    """Return the costs of the all-reduces that sum inside each node, and then go up and down a tree of the nodes.

    A node sums along a chain of its members, or in its switch if that can reduce.
    """
    together = math.prod(_sharing_a_node(axis, mesh, cluster) or mesh[axis] for axis in axes)
    nodes, link = -(-math.prod(mesh[axis] for axis in axes) // together), cluster.node_bandwidth * NODE_EFFICIENCY
    latency = cluster.collective_seconds + 2 * math.ceil(math.log2(nodes)) * cluster.network_hop_seconds
    # In NCCL's two trees a node sends the bytes twice, unless it has only one peer.
    between = min(nodes - 1, 2) / (together * cluster.network_bandwidth * NETWORK_EFFICIENCY * _TREE_EFFICIENCY)
    inside = [(2 * (together - 1), 2 / _TREE_EFFICIENCY)]
    if cluster.switch_reduces and together > 2:
        inside.append((_SWITCH_HOPS, (1 + 1 / together) / _SWITCH_EFFICIENCY))
    return tuple((latency + hops * cluster.node_hop_seconds, max(between, sent / link)) for hops, sent in inside)


@functools.cache
def _ring_cost(kind: str, axes: tuple[int, ...], mesh: MeshShape, cluster: Cluster) -> tuple[float, float]:
    ranks = math.prod(mesh[axis] for axis in axes)
    sharing = {axis: _sharing_a_node(axis, mesh, cluster) for axis in axes}
    bandwidth, hop = cluster.node_bandwidth * NODE_EFFICIENCY, cluster.node_hop_seconds
    if any(sharing.values()):
        together = math.prod(count or mesh[axis] for axis, count in sharing.items())
        # A ring leaves each node once, through the network cards of all its members there.
        bandwidth = min(bandwidth, together * cluster.network_bandwidth * NETWORK_EFFICIENCY)
        hop += (cluster.network_hop_seconds - hop) / together
    rounds = 2 if kind == ALL_REDUCE else 1
    return cluster.collective_seconds + rounds * (ranks - 1) * hop, rounds * (ranks - 1) / ranks / bandwidth


@functools.cache
def _crosses_nodes(axis: int, ends: tuple[int, int], mesh: MeshShape, cluster: Cluster) -> bool:
    nodes = np.arange(math.prod(mesh)).reshape(mesh).take(ends, axis) // cluster.devices_per_node
    return bool(cluster.neighbours or np.diff(nodes, axis=axis).any())


def send_cost(axis: int, mesh: MeshShape, cluster: Cluster, ends: tuple[int, int] | None = None) -> tuple[float, float]:
    """Return the latency and the seconds per byte of a send along `axis`, over the slowest link that it may take.

    `ends` are the sender's and the receiver's places on that axis, if they are known.
    """
    bandwidth, hop = cluster.node_bandwidth * NODE_EFFICIENCY, cluster.node_hop_seconds
    if _sharing_a_node(axis, mesh, cluster) and (ends is None or _crosses_nodes(axis, ends, mesh, cluster)):
        bandwidth, hop = min(bandwidth, cluster.network_bandwidth * NETWORK_EFFICIENCY), cluster.network_hop_seconds
    return cluster.collective_seconds + hop, 1 / bandwidth


class Interlude(NamedTuple):
    """A collective that an op runs itself, between its own kernels."""

    kind: str
    axes: tuple[int, ...]
    nbytes: int
    beside: float = 0.0  # the seconds of the op's own work that go on meanwhile


class Cost(NamedTuple):
    """The seconds of an op's or an instruction's own work, and the collectives that it runs in between."""

    seconds: float
    collectives: Sequence[Interlude] = ()


class MoveCost(NamedTuple):
    """The terms of a move's time, in seconds. `wire` and `copy` are per byte of the whole tensor."""

    latency: float
    launches: float
    wire: float
    copy: float


@functools.lru_cache(maxsize=1 << 17)
def move_cost(move: Move, mesh: MeshShape, cluster: Cluster) -> MoveCost:
    if move.kind in LOCAL_MOVES:
        return MoveCost(0.0, cluster.launch_seconds, 0.0, copy_seconds(share(move.target, mesh), cluster))
    size = share(move.target if move.kind == ALL_GATHER else move.source, mesh)
    latency, per_byte = collective_cost(move.kind, move.axes, mesh, cluster)
    packing = packing_of(move, mesh)
    copies = packing.reorders + packing.restores + packing.in_place
    return MoveCost(latency, copies * cluster.launch_seconds, size * per_byte, copies * copy_seconds(size, cluster))


def pays_to_flatten(nbytes: float, mesh: MeshShape, cluster: Cluster) -> bool:
    """Return whether a weight of `nbytes` that is sharded over the whole mesh is gathered faster in one collective."""
    sharded = layout_of(("S0",) * len(mesh), (math.prod(mesh),), mesh)

    def seconds(flattens: bool) -> float:
        costs = [move_cost(move, mesh, cluster) for move in route(sharded, (None,) * len(mesh), mesh, flattens)]
        return sum(cost.latency + cost.launches + nbytes * (cost.wire + cost.copy) for cost in costs)

    return seconds(True) < seconds(False)


class MoveTables:
    """Cached tables of the summed `MoveCost` of the route between two layouts, and of how many reductions it has."""

    def __init__(
        self, mesh: MeshShape, cluster: Cluster, flattens: bool = False, stage_axis: int | None = None
    ) -> None:
        self.mesh, self.cluster, self.flattens, self.stage_axis = mesh, cluster, flattens, stage_axis
        self._stage_mesh = within_stage(mesh, stage_axis)
        self.routes: dict[tuple[Layout, Layout], tuple[float, ...]] = {}
        self.tables: dict[tuple[tuple[Layout, ...], tuple[Layout, ...], bool], np.ndarray] = {}

    def _route(self, source: Layout, target: Layout) -> tuple[float, ...]:
        known = self.routes.get((source, target))
        if known is None:
            known = (0.0,) * 5
            if source != target:
                move = route(source, target, self.mesh, self.flattens, self.stage_axis)[0]
                cost = (*move_cost(move, self.mesh, self.cluster), move.kind in REDUCTIONS)
                known = tuple(map(float.__add__, self._route(move.target, target), map(float, cost)))
            self.routes[source, target] = known
        return known

    def _cost(self, source: Layout, target: Layout, agreeing: bool) -> tuple[float, ...]:
        if not agreeing or (middle := before_agreeing(source, target, self._stage_mesh)) == target:
            return self._route(source, target)
        return tuple(map(float.__add__, self._route(source, middle), self._route(middle, target)))

    def pairwise(self, sources: tuple[Layout, ...], targets: tuple[Layout, ...], agreeing: bool = False) -> np.ndarray:
        """Return the route from each source to its own target, as an array of shape (5, pairs).

        The five entries are the terms of `MoveCost` and the number of reductions. With `agreeing`, each route goes
        through `before_agreeing`.
        """
        return np.array([self._cost(*pair, agreeing) for pair in zip(sources, targets, strict=True)]).T

    def between(self, sources: tuple[Layout, ...], targets: tuple[Layout, ...], agreeing: bool = False) -> np.ndarray:
        """Return the entries that `pairwise` gives for every source with every target, as (5, sources, targets)."""
        key = (sources, targets, agreeing)
        if key not in self.tables:
            rows, columns = ({layout: at for at, layout in enumerate(dict.fromkeys(s))} for s in (sources, targets))
            table = np.array([[self._cost(source, target, agreeing) for target in columns] for source in rows])
            picked = table[np.ix_([rows[layout] for layout in sources], [columns[layout] for layout in targets])]
            self.tables[key] = np.moveaxis(picked, 2, 0)
        return self.tables[key]
