"""Guess a step's time and memory under a standard layout, only to pick the configurations that are solved.

Ops, collectives and recomputation are priced as the solver prices them. Only their order in time is in closed form.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds, stream_seconds
from autoparallel.cost.moves import Interlude, collective_cost, send_cost
from autoparallel.cost.optimizer import OPTIMIZERS, Shard
from autoparallel.ir.nodes import SHARE, Node
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.route import ALL_GATHER
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.microbatches.balance import balanced
from autoparallel.microbatches.loop import Order, stages_of
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.microbatches.timetable import pace
from autoparallel.ops.choices import Choice, OpOptions, ShardedOp, StrategySet
from autoparallel.ops.cost import exposed_seconds, op_cost
from autoparallel.ops.registry import is_heavy, spec_of
from autoparallel.search.meshes import seen_by
from autoparallel.search.offloading import HIDDEN_SHARE, LEAST_GAIN, may_offload
from autoparallel.search.on_host import STATE, WEIGHTS, host_budget, levels_to_search, share_on_device
from autoparallel.search.recompute import kept_nbytes
from autoparallel.search.settings import Settings
from autoparallel.search.usage import in_flight, temporaries
from autoparallel.search.workload import Workload

_BLOCK_REDUCTIONS = 4  # tensor parallelism reduces a block's activations twice in forward, and twice in backward
# A vector of seconds has those of forward and backward, of the weights' gradients among them, and then of each tier's
# recomputation.
_ALL, _WEIGHTS, _TIERS = 0, 1, slice(2, None)
_FORWARD_SHARE = 0.3  # of the time of forward and backward
_LEVELLED_SHARE = 1 / 6  # of a block: about half of its largest op
_CONTEXT = 2  # among the axes of `Guess._standard_choice`
Axes = tuple[int, ...]


class StandardLayout(NamedTuple):
    """A mesh with the roles of its axes. Those that are not named split the batch."""

    mesh: MeshShape
    stage_axis: int | None
    tensor_axis: int | None
    context_axis: int | None

    @property
    def batch_axes(self) -> Axes:
        return tuple(axis for axis, ranks in enumerate(self.mesh) if ranks > 1 and axis not in self[1:])


class _Microbatch(NamedTuple):
    """What one microbatch costs a rank that runs the whole model."""

    seconds: np.ndarray
    share: float  # of the batch's activations
    weights: float  # the bytes of the gathered weights
    gradients: float  # the bytes of the gradients before they are reduced
    per_byte: float  # the seconds to gather or reduce one of those bytes
    latency: float  # of doing that for all blocks
    inner: int  # the ranks of the last axis that shares the weights, if there are several such axes
    inner_per_byte: float  # as `per_byte`, over that axis alone
    beside_gradients: float  # the seconds of collectives that the weights' gradients hide, unless they are deferred


class Guess:
    """A closed-form model of a step on the devices of `mesh`, in any shape. Its totals are for the whole batch."""

    def __init__(self, workload: Workload, settings: Settings, mesh: MeshShape) -> None:
        settings = replace(settings, cluster=seen_by(SubAxes.of(mesh, ()), settings.cluster))
        graph, segments = workload.graph, workload.segments
        self._workload, self._rows, self._settings = workload, workload.rows, settings
        self._cluster, self._devices = settings.cluster, math.prod(mesh)
        runs, kept = zip(*levels_to_search(workload, settings).needs, strict=True)
        self._ops, self._by_segment = _distinct_ops(workload, settings, runs)
        self._kept = np.array([kept_nbytes(workload, each - graph.weights.keys()).sum() for each in kept])
        self._blocks = max(1, sum(map(bool, segments.names)))
        self._working = sum(value.nbytes for value in temporaries(workload, kept[0])) + self._kept[0] / self._blocks
        self._kept *= share_on_device(workload, settings)
        crossing = [
            value.nbytes
            for value, users in graph.users.items()
            if not value.node.backward and segments.names[segments.index[value.node]]
            if any(not user.backward and segments.index[user] > segments.index[value.node] for user in users)
        ]
        self._between = sum(crossing) / self._blocks or self._working  # what one block hands to the next
        itemsize = settings.param_dtype.itemsize if settings.param_dtype else None
        self._weights = sum(x.result.numel * (itemsize or x.result.itemsize) for x in graph.of_kind("parameter"))
        self._gradients = sum(node.result.numel * max(4, node.result.itemsize) for node in graph.trained)
        self._tied = _tied_nbytes(workload)
        self._in_flight = sum(value.nbytes for value in in_flight(workload)) / (self._weights + self._gradients or 1)
        wholes = (Shard.of(node.result, (), ()) for node in graph.trained)
        states = sum(map(OPTIMIZERS[settings.optimizer].state_nbytes, wholes)) * (STATE not in settings.on_host)
        stored = graph.trained if WEIGHTS in settings.on_host else graph.of_kind("parameter")
        self._outputs = sum(node.operands[0].nbytes for node in graph.of_kind("output")) / self._devices
        self._stored = (sum(node.result.nbytes for node in stored) + states) / self._devices
        self._stacked = sum(node.result.nbytes for node in workload.stacks) / (graph.parameter_nbytes or 1)
        rules = (workload.analysis.rules[node] for node in self._ops)
        self._most_homes = min((rule.sizes[rule.homes] for rule in rules if rule.homes), default=1)
        self.has_experts = self._most_homes > 1
        attending = [node for node in self._ops if spec_of(node).positions and not node.differentiates]
        # The longest sequence that attention reads, and the bytes of the keys and values of all blocks.
        self.positions = max(
            (workload.analysis.rules[x].sizes.get(spec_of(x).positions, 1) for x in attending), default=1
        )
        self._keys = sum(self._ops[x][_ALL] * sum(value.nbytes for value in x.operands[1:3]) for x in attending)
        self._op_costs, self._microbatches = functools.cache(self._price_ops), functools.cache(self._in_each_layout)
        self._busiest = functools.cache(self._busiest_share)

    def _price_ops(
        self, mesh: MeshShape, routed: bool, together: int = 0
    ) -> tuple[np.ndarray, dict[Interlude, np.ndarray]]:
        """Return the ops' seconds, and how often they run each collective, under `_standard_choice` on `mesh`.

        The ops are those of the experts if `routed`, and else all others. If tokens are relayed, `together` of the
        experts' ranks share a node.
        """
        seconds, collectives = np.zeros(2 + len(self._kept)), defaultdict[Interlude, np.ndarray](lambda: np.zeros(1))
        options = OpOptions(self._settings.compile, (1, together, 1, 1) if together else ())
        for node, times in self._ops.items():
            if bool((rule := self._workload.analysis.rules[node]).homes) == routed:
                strategies = StrategySet(rule, [self._standard_choice(node, mesh)], mesh)
                cost = op_cost(ShardedOp(node, strategies, 0, options=options), self._cluster)
                seconds += times * cost.seconds
                for each in (each for each in cost.collectives if routed or each.axes == (_CONTEXT,)):
                    collectives[each] = collectives[each] + times
        return seconds, collectives

    def _standard_choice(self, node: Node, mesh: MeshShape) -> Choice:
        """Return a choice on four axes: two that split the batch, one for context and one for tensor parallelism.

        On the second axis, tokens go to their experts.
        """
        rule, parts = self._workload.analysis.rules[node], self._workload.analysis.parts[node]
        batch = next((part for part in parts if part.is_batch), None)
        shunned = {batch and batch.factor, spec_of(node).positions, *rule.synced}
        parts = tuple(part for part in parts if not rule.homes or part.factor == rule.sends)
        tensor = max(parts, key=lambda part: (part.factor not in shunned, part.size), default=None)
        sequences = (part for part in parts if part.size == self.positions and not part.is_batch)
        context = max(sequences, key=lambda part: part.factor in shunned, default=None)
        works = batch, batch and batch._replace(goes_home=bool(rule.homes)), context, tensor
        return tuple(work if ranks > 1 else None for work, ranks in zip(works, mesh, strict=True))

    def rows_of_a_rank(self, layout: StandardLayout) -> int:
        """Return the most rows that a rank has in a step. A graph of each rank's own batch has no others."""
        return self._rows if self._workload.per_rank else -(-self._rows // _ranks(layout.mesh, layout.batch_axes))

    def _in_each_layout(self, layout: StandardLayout, count: int) -> list[_Microbatch]:
        """Price a microbatch for each usual way to spread experts."""
        cluster, found, mesh, batch_axes = self._cluster, [], layout.mesh, layout.batch_axes
        tensor_axes, context_axes = (() if axis is None else (axis,) for axis in layout[2:])
        data_axes = tuple(sorted(batch_axes + context_axes))
        wide, long = _ranks(mesh, tensor_axes), _ranks(mesh, context_axes)
        rows = math.ceil(self.rows_of_a_rank(layout) / count)
        share = rows / max(self._rows, 1) / wide / long
        # Keys and values are gathered in forward, and their gradients are reduced.
        latency, per_byte = _gather(mesh, context_axes, cluster)
        exchange = 2 * (self._blocks * latency + self._keys * share * long * per_byte)
        exchange += self._exchange(mesh, tensor_axes, share * wide, cluster)
        dense, collectives = self._op_costs((math.ceil(self._rows / (rows or 1)) or 1, 1, long, wide), False)
        for each, times in collectives.items():
            dense = dense + times * exposed_seconds(each._replace(axes=context_axes), mesh, cluster)
        neighbours = self._workload.op_options(mesh, self._settings).neighbours
        for home_axes in dict.fromkeys([(), batch_axes[:1], batch_axes[-1:], batch_axes]):
            if (homes := _ranks(mesh, home_axes)) > self._most_homes:
                continue
            ways = math.ceil(self._rows / (rows * homes or 1)) or 1
            together = _ranks(neighbours, home_axes) if neighbours else 0
            seconds, collectives = self._op_costs((ways, homes, long, wide), True, together)
            seconds = seconds + dense
            for each, times in collectives.items():
                seconds = seconds + times * exposed_seconds(each._replace(axes=home_axes), mesh, cluster)
            stacks, others = self._stacked / homes / wide, (1 - self._stacked) / wide
            seconds = seconds * (1 + exchange / (seconds[_ALL] or 1))
            seconds[_ALL] += copy_seconds(stacks * self._gradients, cluster)  # no product adds these to their sums
            latency, per_byte = _gather(mesh, data_axes, cluster)
            of_stacks = _gather(mesh, tuple(axis for axis in data_axes if axis not in home_axes), cluster)[1]
            held, last = stacks + others, data_axes[1:][-1:] if homes == 1 else ()
            links = (stacks * of_stacks + others * per_byte) / held, latency * self._blocks
            inner = _ranks(mesh, last), _gather(mesh, last, cluster)[1]
            found.append(
                _Microbatch(seconds, share, held * self._weights, held * self._gradients, *links, *inner, exchange / 4)
            )
        return found

    def _exchange(self, mesh: MeshShape, tensor_axes: Axes, share: float, cluster: Cluster) -> float:
        """Return the seconds in which tensor parallelism scatters and gathers a share of the batch's activations."""
        latency, per_byte = _gather(mesh, tensor_axes, cluster)
        return 2 * _BLOCK_REDUCTIONS * self._blocks * (latency + self._between * share * per_byte)

    def _busiest_share(self, stages: int, order: Order) -> float:
        """Return the time between two microbatches in the pipeline's steady state, as a share of one's whole time."""
        shares = self._by_segment / (self._by_segment.sum() or 1)
        edges = [0, *balanced(list(shares), stages, order), len(shares)]
        chunks = [float(shares[start:end].sum()) for start, end in itertools.pairwise(edges)]
        # A V does not mind uneven chunks, so cuts inside blocks can level its stages.
        levelled = max(1 / stages + _LEVELLED_SHARE * float(np.median(shares)), shares.max())
        return min(pace(chunks, stages, order), levelled if order.folds else math.inf)

    def _offloaded(self, seconds: np.ndarray, flying: float = 1.0) -> float:
        """Return the bytes that the host takes unnoticed from a pass of these seconds, if `flying` such passes wait."""
        if not may_offload(self._settings) or self._settings.on_host:
            return 0.0
        hidden = HIDDEN_SHARE * _FORWARD_SHARE * seconds[_ALL] * self._cluster.host_bandwidth
        return min(hidden, host_budget(self._cluster) / (flying or 1))

    def _recomputing(self, seconds: np.ndarray, most_kept: float) -> float:
        """Return the time of a pass that keeps at most `most_kept` of the batch's bytes, or infinity if none can."""
        return seconds[_ALL] + float(np.interp(most_kept, self._kept[::-1], seconds[_TIERS][::-1], left=math.inf))

    def work(self, layout: StandardLayout, count: int) -> float:
        """Return the seconds of a step that recomputes nothing, and waits neither for weights nor for other stages."""
        least = min(one.seconds[_ALL] for one in self._microbatches(layout, count))
        return count * least / stages_of(layout.mesh, layout.stage_axis)

    def of(self, config: MicrobatchConfig, budget: int) -> tuple[float, float]:
        """Return the step's seconds, which are infinite if it does not fit, and the least bytes in which it would."""
        layout = StandardLayout(config.mesh, config.loop.stage_axis, config.tensor_axis, config.context_axis)
        layouts = self._microbatches(layout, config.loop.count)
        seconds, nbytes = zip(*(step for each in layouts for step in self._steps(config, each, budget)), strict=True)
        return min(seconds), min(nbytes)

    def _steps(self, config: MicrobatchConfig, one: _Microbatch, budget: int) -> Iterator[tuple[float, float]]:
        """Yield the seconds and the least bytes for each usual way to hold weights and gradients between microbatches.

        Each is held whole, or sharded over the last axis that shares it, or over all of them.
        """
        cluster, count, order, axis = self._cluster, config.loop.count, config.order, config.loop.stage_axis
        stages, send, handing_over = stages_of(config.mesh, axis), 0.0, 0.0
        stored = at_end = self._held(stages)
        if axis is not None:
            latency, per_byte = send_cost(axis, config.mesh, cluster)
            send = latency + self._between * one.share * per_byte
            # The last stage gets its shards of a tied weight, and returns their gradients. A V ends where it began.
            handing_over = 2 * self._tied * stages / self._devices * per_byte * (not order.folds)
            # Every stage returns the outputs, so the one that computes them packs and sends a copy for each.
            handing_over += (stages - 1) * stages * self._outputs * per_byte
            at_end += stages * stages * self._outputs
        busiest = self._busiest(stages, order._replace(defers=order.folds)) if stages > 1 else 1.0
        weights, gradients, latency = busiest * one.weights, busiest * one.gradients, busiest * one.latency
        # The first stage has the most microbatches in flight, and the last the most gradients deferred.
        chunk, flying = one.share / (order.rounds * stages), order.most_in_flight(count, stages)
        deferred = min(count * order.rounds, (stages - 1) * (1 + order.folds)) * order.defers * chunk * self._kept[0]
        beside_deferred = min(flying, 2 if order.folds else 1 + (order.rounds - 1) * stages)
        loads = [(flying * chunk, 0.0), (beside_deferred * chunk, deferred)]
        sharded = self._gradients / self._devices + self._in_flight * (one.weights + one.gradients)
        hides = max(0.0, 1 - order.rounds * stages / self._blocks)  # nothing hides the copies of a chunk's last block
        away = self._offloaded(hides * one.seconds, flying / (order.rounds * stages)) / one.share
        whole, spread = (1.0, 0.0), (0.0, one.per_byte)  # the share that is held, and what each use pays for a byte
        within = [((1 / one.inner, one.inner_per_byte),) * 2] * (one.inner > 1)
        ways = [] if config.loop.recasts else [(whole, whole), (whole, spread), *within]
        for (has_weights, to_gather), (has_gradients, to_reduce) in [*ways, (spread, spread)]:
            fixed = stored + self._working * one.share + has_weights * weights + has_gradients * gradients
            casts = 0 if has_weights or config.loop.recasts else self._weights / self._devices
            fixed += casts + sharded * (has_gradients < 1)
            most_kept = min((budget - fixed - extra) / (held or 1) for held, extra in loads)
            turn, around = busiest * self._recomputing(one.seconds, most_kept), handing_over
            if away and (turn < math.inf or (config.needs_host and most_kept > 0)):
                turn = min(turn, busiest * self._recomputing(one.seconds, most_kept + away) / (1 - LEAST_GAIN))
            around += (has_weights > 0) * (weights * (one.per_byte - to_gather) + latency)
            around += (has_gradients > 0) * (gradients * (one.per_byte - to_reduce) + latency)
            if has_gradients < 1:  # they are widened and packed, and the collectives slow what they hide behind
                flight = 2 * weights * to_gather + gradients * to_reduce + (1 + 2 * (has_weights < 1)) * latency
                # Nothing hides the gather of a turn's first block, nor the reduction of its last.
                exposed = flight * min(1.0, order.rounds * stages / self._blocks)
                turn = max(cluster.together(turn, flight - exposed) + exposed, flight)
                turn += stream_seconds(weights + gradients, cluster)
            if config.loop.recasts:  # forward and backward each read the stored shards, and write their casts
                turn += 2 * stream_seconds((self._gradients + self._weights) / self._devices, cluster)
            turn += busiest * one.beside_gradients * order.defers
            sending = 2 * (order.rounds - order.folds / stages) * send  # nothing is sent where a V turns
            if not cluster.overlaps:
                turn += sending
            else:
                turn = max(turn, sending) if order.hides_sends else turn + sending * (stages - 1) / stages
            # Deferred gradients of weights are not waited for as the pipeline drains, and fill as much of its bubble.
            waited = max(turn - 2 * order.defers * busiest * one.seconds[_WEIGHTS], 0.0)
            waited_sends = 4 if order.folds else 2  # a V has no slack while it fills and drains
            bubble = (stages - 1) * (waited / order.rounds + waited_sends * send) if stages > 1 else 0.0
            least = max(at_end, *(fixed + self._kept[-1] * held + extra for held, extra in loads))
            yield count * turn + bubble + around if at_end <= budget else math.inf, least

    def _held(self, stages: int) -> float:
        """Return the bytes that a device holds throughout: its state, and the outputs of this step and the last."""
        return self._stored + stages * self._outputs * (1 + self._settings.keeps_outputs)

    def at_best(self, sub_axes: SubAxes, budget: int) -> float:
        """Return a hopeful time for a step without microbatches, for which the solver has many more layouts.

        All work and memory are split evenly, and only the busiest of the device and its links counts.
        """
        mesh, cluster, devices = sub_axes.shape, seen_by(sub_axes, self._cluster), self._devices
        work = self._op_costs((1, 1, 1, 1), False)[0] + self._op_costs((1, 1, 1, 1), True)[0]
        room = budget - self._held(1) + self._offloaded(work / devices)
        compute = self._recomputing(work / devices, room * devices)
        trained, links = self._gradients * (1 - self._stacked), []
        for first in range(len(mesh) + 1):  # of the axes of tensor parallelism
            data_axes, tensor_axes = tuple(range(first)), tuple(range(first, len(mesh)))
            # Each gradient is reduced, and the weight that it updates is gathered, in half precision at least.
            flight = 1.5 * trained / _ranks(mesh, tensor_axes) * _gather(mesh, data_axes, cluster)[1]
            links.append(max(flight, self._exchange(mesh, tensor_axes, 1 / _ranks(mesh, data_axes), cluster)))
        return max(compute, min(links))


def _ranks(mesh: MeshShape, axes: Axes) -> int:
    return math.prod(mesh[axis] for axis in axes)


def _gather(mesh: MeshShape, axes: Axes, cluster: Cluster) -> tuple[float, float]:
    return collective_cost(ALL_GATHER, axes, mesh, cluster) if _ranks(mesh, axes) > 1 else (0.0, 0.0)


def _tied_nbytes(workload: Workload) -> int:
    """Return the bytes of the parameters that both ends of the model read."""
    graph, segments, readers = workload.graph, workload.segments, defaultdict[Node, set[int]](set)
    for node, parameter in graph.weights.items():
        users = (user for value in node.values for user in graph.users[value] if user not in graph.weights)
        readers[parameter].update(segments.index[user] for user in users if not user.differentiates)
    return sum(node.result.nbytes for node, read in readers.items() if {0, len(segments.names) - 1} <= read)


def _distinct_ops(
    workload: Workload, settings: Settings, runs: Sequence[Set[Node]]
) -> tuple[dict[Node, np.ndarray], np.ndarray]:
    """Return one node for each op of a microbatch with how often it runs, and the seconds of each segment.

    How often has the entries of a vector of seconds. `runs` has the nodes that each tier recomputes.
    """
    bodies, copies = workload.bodies, Counter(workload.bodies.of_segment)
    examples, ops, seconds = dict[Hashable, Node](), dict[Node, np.ndarray](), defaultdict[int, float](float)
    for body, members in dict(zip(bodies.of_segment, bodies.members, strict=True)).items():
        for node in members:
            is_free = node.is_view or node.is_boundary or node.kind == SHARE or node in workload.idle
            for_weights = all(value in workload.gradients for value in node.values)
            if not (is_free or node in workload.graph.weights or (for_weights and not is_heavy(node))):
                example = examples.setdefault((workload.graph.signatures[node], workload.analysis.parts[node]), node)
                times = np.array([1.0, for_weights, *(node in run for run in runs)]) * workload.share(node, settings)
                ops[example] = ops.get(example, 0) + copies[body] * times
                seconds[body] += workload.seconds(node, settings)
    return ops, np.array([seconds[body] for body in bodies.of_segment], dtype=float)
