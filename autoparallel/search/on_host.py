"""The kinds of tensors that may be offloaded: which nodes they are, and how much of the host's memory they take."""

from __future__ import annotations

import math
from collections.abc import Set

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.memory import local_nbytes
from autoparallel.cost.optimizer import OPTIMIZERS, Shard
from autoparallel.ir.nodes import Node
from autoparallel.schedule.offload.copies import is_offloadable
from autoparallel.schedule.offload.link import pinned_nbytes
from autoparallel.schedule.placed import Placed
from autoparallel.search.recompute import RecomputeLevels, needed_again, recomputation_levels
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload

STATE, ACTIVATIONS, WEIGHTS = "optimizer state", "activations", "frozen weights"
# A step with microbatches holds a cast of every weight. To keep those off the device, each microbatch casts again.
CASTS = "casts"
BLOCKS_ON_DEVICE = 2  # those whose offloaded activations are in use or on their way
_USABLE_SHARE = 0.9  # the rest of the host's memory is for the processes themselves and for their data loaders


def host_budget(cluster: Cluster) -> int:
    """Return the bytes that one device may offload."""
    return int(_USABLE_SHARE * cluster.host_memory_nbytes)


def levels_to_search(workload: Workload, settings: Settings) -> RecomputeLevels:
    """Return the recomputation levels. Activations are offloaded to fit only once the most is recomputed."""
    levels = recomputation_levels(workload, settings)
    if ACTIVATIONS not in settings.on_host:
        return levels
    return RecomputeLevels(levels.tiers[-1:], levels.needs[-1:], [0.0], [(0, 0)])


def share_on_device(workload: Workload, settings: Settings) -> float:
    """Return the share of the saved activations that a search expects to be on the device at once."""
    return min(1.0, BLOCKS_ON_DEVICE / len(workload.segments.names)) if ACTIVATIONS in settings.on_host else 1.0


def activations_among(kept: Set[Node], workload: Workload) -> set[Node]:
    """Return the kept nodes whose offloading would free memory. Backward starts with the last segment's."""
    graph, index, last = workload.graph, workload.segments.index, len(workload.segments.names) - 1
    return {
        node
        for node in kept
        if index[node] < last and any(is_offloadable(value, graph) for value in node.values)
        if not any(user.is_boundary for value in node.values for user in graph.users[value])
    }


def all_on_host(workload: Workload, settings: Settings, recomputed: Set[Node]) -> set[Node]:
    """Return all nodes of the kinds that the search has on the host."""
    graph, found = workload.graph, set[Node]()
    if STATE in settings.on_host:
        found |= graph.trained
    if WEIGHTS in settings.on_host:
        found |= {*graph.of_kind("parameter")} - graph.trained
    if ACTIVATIONS in settings.on_host:
        found |= activations_among(needed_again(graph, recomputed)[1], workload)
    return found


def shard_nbytes(node: Node, placed: Placed) -> int:
    return sum(local_nbytes(value, placed.layout(value), placed.mesh) for value in node.values)


def sizes_on_host(placed: Placed, settings: Settings) -> dict[str, dict[Node, int]]:
    """Return, by kind, the bytes that each offloaded node keeps off one device."""
    found: dict[str, dict[Node, int]] = {STATE: {}, ACTIVATIONS: {}, WEIGHTS: {}}
    for node in placed.offloaded:
        if node in placed.graph.trained:
            shard = Shard.of(node.result, placed.layout(node.result), placed.mesh)
            found[STATE][node] = OPTIMIZERS[settings.optimizer].state_nbytes(shard)
        else:
            found[WEIGHTS if node.kind == "parameter" else ACTIVATIONS][node] = shard_nbytes(node, placed)
    return found


def host_nbytes(placed: Placed, settings: Settings, flying: float) -> dict[str, int]:
    """Return, by kind, the pinned memory of one device. It holds `flying` times the activations of one forward."""
    sizes = {kind: placed.on_fullest_stage(own) for kind, own in sizes_on_host(placed, settings).items()}
    pinned = {kind: sum(map(pinned_nbytes, own.values())) for kind, own in sizes.items()}
    pinned[ACTIVATIONS] = math.ceil(pinned[ACTIVATIONS] * flying)
    return {kind: nbytes for kind, nbytes in pinned.items() if nbytes}
