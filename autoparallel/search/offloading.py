"""Choose the tensors that wait in the host's memory.

Where nothing fits, the search runs again with whole kinds of tensors on the host. Each tensor for which the device then
has room comes back, starting with those whose copies compute cannot hide.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace

import numpy as np

from autoparallel.cost.optimizer import OPTIMIZERS, Shard
from autoparallel.ir.nodes import LOOP, Node
from autoparallel.options import AUTO
from autoparallel.schedule.placed import Placed
from autoparallel.search.clock import Clock
from autoparallel.search.infeasible import no_room_on_host, out_of_time
from autoparallel.search.on_host import (
    ACTIVATIONS,
    BLOCKS_ON_DEVICE,
    CASTS,
    STATE,
    WEIGHTS,
    activations_among,
    host_budget,
    host_nbytes,
    shard_nbytes,
    sizes_on_host,
)
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.recompute import needed_again, recomputation_levels
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload

Found = tuple[Planner, PricedPlan]
_LEAST_TIME_SHARE = 0.25  # of the time limit, for a search that follows one which has used it up
LEAST_GAIN = 0.025  # the share of its time that a plan must save, to be worth offloading more than the budget needs
_MOST_SIMULATIONS = 4
HIDDEN_SHARE = 0.9  # of forward's compute, which the copies that are meant to be hidden may last


def may_offload(settings: Settings) -> bool:
    return settings.offload == AUTO and settings.cluster.is_gpu


def with_offloading(
    search: Callable[[Settings], Found],
    workload: Workload,
    devices: int,
    settings: Settings,
    constraints: Constraints,
) -> Found:
    """Return the plan that `search` finds with the fewest kinds of tensors on the host."""
    if not may_offload(settings):
        return search(settings)
    clock, errors = Clock(settings.time_limit), list[InfeasibleError]()
    for kinds in _kinds_to_try(workload, devices, settings, constraints) if settings.offloads_to_fit else [()]:
        seconds = max(clock.seconds_left, _LEAST_TIME_SHARE * settings.time_limit) if errors else settings.time_limit
        try:
            planner, best = search(replace(settings, on_host=kinds, time_limit=seconds))
        except InfeasibleError as error:
            if math.isinf(error.smallest_nbytes):  # memory is not the cause
                raise
            errors.append(error)
            continue
        except TimeoutError as error:
            raise (out_of_time(errors) if errors else error) from None
        if fits_host(planner, best):
            return planner, best
        needed = host_nbytes(best.placed, planner.settings, planner.cadence.flying)
        errors.append(no_room_on_host(planner.settings, planner.budget, best.placed, best.simulation, needed))
    raise min(reversed(errors), key=lambda error: (math.isfinite(error.smallest_nbytes), error.smallest_nbytes))


def _kinds_to_try(
    workload: Workload, devices: int, settings: Settings, constraints: Constraints
) -> list[tuple[str, ...]]:
    """Return ever more kinds of tensors to offload, from the first with which even shards of the rest would fit."""
    graph, optimizer = workload.graph, OPTIMIZERS[settings.optimizer]
    trained = sum(node.result.nbytes for node in graph.trained)
    casts = (node for node in graph.weights if node.kind == "aten::_to_copy")
    nbytes = {
        STATE: sum(optimizer.state_nbytes(Shard.of(node.result, (), ())) for node in graph.trained),
        CASTS: sum(node.result.nbytes for node in casts) * (settings.microbatches != 1),
        ACTIVATIONS: 0,
        WEIGHTS: graph.parameter_nbytes - trained,
    }
    order = [kind for kind, size in nbytes.items() if size or (kind == ACTIVATIONS and graph.of_kind("tangent"))]
    room = devices * constraints.budget(settings, (devices,), 1) - 2 * trained
    options = [tuple(order[:count]) for count in range(len(order) + 1)]
    # A step without microbatches holds no casts. The later searches try that too, but only the first needs no host.
    left = [sum(nbytes[kind] for kind in order if kind not in kinds and (kinds or kind != CASTS)) for kinds in options]
    left[0] += trained * optimizer.copies_all(settings.cluster)
    return [kinds for kinds, size in zip(options, left, strict=True) if size <= room] or options[-1:]


def fits_host(planner: Planner, priced: PricedPlan) -> bool:
    needed = host_nbytes(priced.placed, planner.settings, planner.cadence.flying)
    return sum(needed.values()) <= host_budget(planner.settings.cluster)


def settled(planner: Planner, priced: PricedPlan) -> PricedPlan:
    """Return the plan with no more on the host than it must have, or with other recomputation if that is faster."""
    if not may_offload(planner.settings):
        return priced
    if not priced.placed.offloaded and (planner.is_late or not _recomputes_much(planner, priced)):
        return priced
    best = _with_less_on_host(planner, priced)
    if planner.is_late or (placed := _at_best_tier(planner, priced)) is None:
        return best
    other = replace(priced, placed=placed, simulation=planner.simulate(placed))
    if not planner.fits(other) or not fits_host(planner, other := _with_less_on_host(planner, other)):
        return best
    gain = 0.0 if best.placed.offloaded else LEAST_GAIN
    return other if other.seconds < (1 - gain) * best.seconds or not fits_host(planner, best) else best


def _recomputes_much(planner: Planner, priced: PricedPlan) -> bool:
    if planner.settings.recompute != AUTO or not priced.solution.level:
        return False
    costs, _ = planner.problem.measure(priced.solution.candidates)
    return bool(costs[priced.solution.level] - costs[0] > LEAST_GAIN * priced.seconds)


def _compute_seconds(planner: Planner, placed: Placed, nodes: Iterable[Node]) -> float:
    workload, settings = planner.workload, planner.settings
    return sum(planner.pricing.by_choice(x)[placed.choices[x]] * workload.share(x, settings) for x in nodes)


def _hidden_nbytes(planner: Planner, placed: Placed) -> float:
    """Return the bytes that the link moves in one direction while one forward through the graph computes."""
    forward = (node for node in placed.graph.nodes if node.time == LOOP and not node.differentiates)
    share = HIDDEN_SHARE * (1 - (len(placed.execution.last_segments(placed)) - 1) / len(placed.segments.names))
    return share * _compute_seconds(planner, placed, forward) * planner.settings.cluster.host_bandwidth


def _worth_offloading(kept: Set[Node], workload: Workload, placed: Placed) -> set[Node]:
    """Return the kept nodes whose offloading would free memory, and whose copies could run beside compute."""
    staying = placed.execution.last_segments(placed)
    return {node for node in activations_among(kept, workload) if workload.segments.index[node] not in staying}


def _at_best_tier(planner: Planner, priced: PricedPlan) -> Placed | None:
    """Return the plan at the tier of recomputation that promises the most, with its activations on the host.

    Return None if no tier promises a clear gain. This is an estimate, which the simulator then judges.
    """
    placed, settings, (stages, passes, flying, *_) = priced.placed, planner.settings, planner.cadence
    workload, rate, hidden = planner.workload, settings.cluster.host_bandwidth, _hidden_nbytes(planner, placed)
    sizes = sizes_on_host(placed, settings)
    states, fixed = sum(placed.on_fullest_stage(sizes[STATE]).values()), {*sizes[STATE], *sizes[WEIGHTS]}
    staying = min(1.0, BLOCKS_ON_DEVICE / len(workload.segments.names))

    def split(kept: Set[Node], away: Set[Node]) -> tuple[float, float]:
        """Return the bytes that one forward keeps on the device, and those that it sends to the host."""
        moved = (1 - staying) * sum(shard_nbytes(node, placed) for node in away)
        return sum(shard_nbytes(node, placed) for node in kept if not node.is_boundary) - moved, moved

    def seconds(run: Set[Node], resident: float, moved: float) -> float:
        if (room := spare - flying * resident) < 0:
            return math.inf
        exposed = max(moved - hidden, 0.0)
        returned = min(exposed, room / flying)
        each_pass = _compute_seconds(planner, placed, run) + (exposed - returned) / rate
        return each_pass * passes / stages + max(states - room + flying * returned, 0.0) / rate

    run, kept = needed_again(placed.graph, placed.recomputed)
    now = split(kept, sizes[ACTIVATIONS].keys())
    spare = planner.budget - priced.simulation.peaks[0] + flying * now[0]
    best, least = None, seconds(run, *now) - LEAST_GAIN * priced.seconds
    levels = recomputation_levels(workload, settings)
    for redone, (run, kept) in zip(levels.tiers, levels.needs, strict=True):
        if (estimate := seconds(run, *split(kept, _worth_offloading(kept, workload, placed)))) < least:
            best, least = (redone, kept), estimate
    if best is None:
        return None
    placed = planner.recomputing(placed, best[0])
    return replace(placed, offloaded=fixed | _worth_offloading(best[1], workload, placed))


def _with_less_on_host(planner: Planner, priced: PricedPlan) -> PricedPlan:
    """Return the plan with those tensors back on the device that the budget has room for."""
    if not priced.placed.offloaded:
        return priced
    order, share = _dearest_first(planner, priced.placed), 1.0
    for _ in range(_MOST_SIMULATIONS):
        room, returned = share * (planner.budget - priced.simulation.peaks), set()
        for node, nbytes in order.items():
            if node in priced.placed.offloaded and (nbytes <= room).all():
                room -= nbytes
                returned.add(node)
        if not returned:
            break
        placed = replace(priced.placed, offloaded=priced.placed.offloaded - returned)
        other = replace(priced, placed=placed, simulation=planner.simulate(placed))
        priced, share = (other, share) if planner.fits(other) else (priced, share / 2)
        if planner.is_late:
            break
    return priced


def _dearest_first(planner: Planner, placed: Placed) -> dict[Node, np.ndarray]:
    """Return the offloaded tensors, from the one that costs the most time for its bytes to the one that costs least.

    Each has the bytes that it would add to the step's two peaks if it were on the device.
    """
    sizes, hidden, position = (
        sizes_on_host(placed, planner.settings),
        _hidden_nbytes(planner, placed),
        placed.graph.position,
    )
    weights, activations = (_exposed_and_hidden(sizes[kind], hidden, placed) for kind in (WEIGHTS, ACTIVATIONS))
    states = sorted(sizes[STATE], key=lambda node: (-sizes[STATE][node], position[node]))
    added = {node: np.array([nbytes, nbytes], float) for node, nbytes in (sizes[STATE] | sizes[WEIGHTS]).items()}
    added |= {node: np.array([nbytes * planner.cadence.flying, 0]) for node, nbytes in sizes[ACTIVATIONS].items()}
    if states and OPTIMIZERS[planner.settings.optimizer].copies_all(planner.settings.cluster):
        # With the last one back, the update no longer goes in groups, and so copies all shards at once.
        added[states[-1]][1] += sum(shard_nbytes(node, placed) for node in placed.graph.trained)
    return {node: added[node] for node in (*activations[0], *weights[0], *states, *weights[1], *activations[1])}


def _exposed_and_hidden(sizes: Mapping[Node, int], hidden: float, placed: Placed) -> tuple[list[Node], list[Node]]:
    """Split tensors into those whose copies compute would wait for, and at most `hidden` bytes that it would not.

    A copy hides only behind its own neighbours, so each segment gets its share. Both lists start at the last segment.
    """
    index, position = placed.segments.index, placed.graph.position
    share, members = hidden / (sum(sizes.values()) or 1), defaultdict[int, list[Node]](list)
    for node in sorted(sizes, key=lambda node: (-index[node], -sizes[node], position[node])):
        members[index[node]].append(node)
    turns, beside = dict[Node, int](), list[Node]()
    for nodes in members.values():
        quota = share * sum(map(sizes.__getitem__, nodes))
        for turn, node in enumerate(nodes):
            if sizes[node] <= quota:
                quota -= sizes[node]
                beside.append(node)
            else:
                turns[node] = turn
    return sorted(turns, key=turns.__getitem__), beside
