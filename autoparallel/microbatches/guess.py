"""Guess a step's time in closed form under a standard layout, only to pick the configurations that are solved."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from autoparallel.cost.kernels import stream_seconds
from autoparallel.cost.memory import OPTIMIZER_STATES
from autoparallel.cost.moves import collective_cost, send_cost
from autoparallel.ir.nodes import SHARE
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL
from autoparallel.microbatches.cuts import balanced
from autoparallel.microbatches.loop import batch_rows
from autoparallel.ops.moe.kinds import ROUTE
from autoparallel.ops.moe.rules import expert_stacks
from autoparallel.schedule.placed import Order
from autoparallel.search.recompute import kept_nbytes_range
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload

_FORWARD_SHARE = 1 / 3
_LIVE_LOGITS = 3  # tensors of the largest size that exist at once
_LIVE_BLOCKS = 2  # backward holds one block's activations, and as much in their gradients
_STALLING = 0.3  # the share that is lost, of the time that waiting for each round's longest chunk would take
_DEFERRED_BUBBLE = 0.45  # the share of the usual bubble that remains if the weights' gradients are deferred


class Guess:
    """A closed-form model of a step's time. Its totals are for the whole batch on one device."""

    def __init__(self, workload: Workload, settings: Settings) -> None:
        graph, cluster, segments = workload.graph, settings.cluster, workload.segments
        self._cluster, self._rows, self._seconds = cluster, batch_rows(graph), np.zeros(len(segments.names))
        self._launches = self._largest = 0
        for node in graph.nodes:
            if not (
                node.is_view or node.is_boundary or node.kind == SHARE or node in workload.idle or node in graph.weights
            ):
                self._seconds[segments.index[node]] += workload.seconds(node, settings)
                self._launches += 1
                self._largest = max(self._largest, node.result.nbytes * (not node.backward and not node.runs_in_chunks))
        self._least_kept, self._most_kept = kept_nbytes_range(workload)
        self._blocks = max(1, sum(map(bool, segments.names)))
        crossing = [
            value.nbytes
            for value, users in graph.users.items()
            if not value.node.backward and segments.names[segments.index[value.node]]
            if any(not user.backward and segments.index[user] > segments.index[value.node] for user in users)
        ]
        self._between = sum(crossing) / self._blocks or self._largest  # what one block hands to the next
        parameters = graph.of_kind("parameter")
        itemsize = settings.param_dtype.itemsize if settings.param_dtype else None
        self._weights = sum(node.result.numel * (itemsize or node.result.itemsize) for node in parameters)
        self._gradients = sum(node.result.numel * max(4, node.result.itemsize) for node in graph.trained)
        self._stored = graph.parameter_nbytes + OPTIMIZER_STATES[settings.optimizer] * self._gradients
        self._outputs = sum(node.operands[0].nbytes for node in graph.of_kind("output"))
        stacks, routes = expert_stacks(graph), graph.of_kind(ROUTE)
        self._stacked = sum(node.result.nbytes for node in stacks) / (graph.parameter_nbytes or 1)  # of the weights
        self._experts = min((node["experts"] for node in routes), default=1)
        self._routed = sum(node.result.numel * node["row_nbytes"] for node in routes)
        self._imbalance = functools.cache(self._busiest_share)

    @property
    def segments(self) -> int:
        return len(self._seconds)

    def _busiest_share(self, stages: int, rounds: int) -> float:
        edges = [0, *balanced(list(self._seconds), stages, rounds), self.segments]
        chunks = np.reshape([self._seconds[start:end].sum() for start, end in itertools.pairwise(edges)], (-1, stages))
        busiest, in_step = chunks.sum(0).max(), chunks.max(1).sum()
        return (busiest + _STALLING * (in_step - busiest)) / (self._seconds.sum() or 1)

    def seconds(
        self, mesh: MeshShape, stage_axis: int | None, tensor_axis: int | None, count: int, order: Order, budget: int
    ) -> float:
        """Return the guessed time of a step, or infinity if it does not fit the budget.

        All axes but the stage and tensor axes split the batch. Weights are gathered once a step or for each use,
        whichever is faster.
        """
        data_axes = tuple(axis for axis in range(len(mesh)) if axis not in (stage_axis, tensor_axis) and mesh[axis] > 1)
        ways = {(), data_axes[:1], data_axes[-1:], data_axes} if self._routed else {()}
        sensible = [axes for axes in ways if math.prod(mesh[axis] for axis in axes) <= self._experts]
        return min(self._under(mesh, stage_axis, tensor_axis, axes, count, order, budget) for axes in sensible)

    def _under(
        self,
        mesh: MeshShape,
        stage_axis: int | None,
        tensor_axis: int | None,
        expert_axes: tuple[int, ...],
        count: int,
        order: Order,
        budget: int,
    ) -> float:
        cluster, devices = self._cluster, math.prod(mesh)
        stages, wide = (1 if axis is None else mesh[axis] for axis in (stage_axis, tensor_axis))
        data_axes = tuple(axis for axis in range(len(mesh)) if axis not in (stage_axis, tensor_axis) and mesh[axis] > 1)
        data = devices // (stages * wide)
        share = math.ceil(math.ceil(self._rows / count) / data) / self._rows  # of the batch, in a rank's microbatch
        busiest = self._imbalance(stages, order.rounds) if stages > 1 else 1.0
        pace = cluster.pace(devices)
        compute = busiest * (self._seconds.sum() * share / (wide * pace) + self._launches * cluster.launch_seconds)
        exchange = send = handover = gather = lag = 0.0
        if tensor_axis is not None and wide > 1:
            latency, per_byte = collective_cost(ALL_REDUCE, (tensor_axis,), mesh, cluster)
            exchange = 4 * self._blocks * busiest * (latency + self._between * share * per_byte)
        if stage_axis is not None:
            latency, per_byte = send_cost(stage_axis, mesh, cluster)
            send = latency + self._between * share / wide * per_byte
            handover = (self._weights + self._gradients) / devices * per_byte
        homes = math.prod(mesh[axis] for axis in expert_axes)
        held = busiest / wide * (1 - self._stacked + self._stacked / homes)
        weights, gradients = self._weights * held, self._gradients * held
        # An expert gets so few of a small microbatch's tokens that its weights and gradients bound the time.
        stacks = busiest / wide * self._stacked / homes * (3 * self._weights + 2 * self._gradients)
        compute += stream_seconds(stacks, cluster)
        if expert_axes:
            latency, per_byte = collective_cost(ALL_TO_ALL, expert_axes, mesh, cluster)
            exchange += 4 * busiest * (self._blocks * latency + self._routed * share / wide * per_byte)
        if data_axes:
            latency, gather = collective_cost(ALL_GATHER, data_axes, mesh, cluster)
            lag = latency * self._blocks * busiest
        if expert_axes:
            rest = tuple(axis for axis in data_axes if axis not in expert_axes)
            of_stacks = collective_cost(ALL_GATHER, rest, mesh, cluster)[1] if rest else 0.0
            gather += (of_stacks - gather) * busiest / wide * self._stacked / homes / held
        flying = min(count * order.rounds, 1 + order.lead * (stages - 1) + (order.rounds - 1) * stages)
        chunk = share / wide / (order.rounds * stages)
        # The first stage has the most microbatches in flight, and the last the most gradients deferred.
        deferred = min(count * order.rounds, stages - 1) * order.defers * chunk * self._most_kept
        loads = [(flying * chunk, 0.0), (min(flying, 1 + (order.rounds - 1) * stages) * chunk, deferred)]
        working = max(_LIVE_LOGITS * self._largest, _LIVE_BLOCKS * self._most_kept / self._blocks)
        fixed = (self._stored + self._outputs) / devices + working * share / wide
        options = []
        for resident in (True, False) if count > 1 or stages > 1 else (False,):
            room = budget - fixed - (weights + gradients) / (1 if resident else data)
            spare = self._most_kept - self._least_kept or 1
            redone = max(0, *((self._most_kept * held + extra - room) / (spare * held) for held, extra in loads))
            if redone <= 1:
                turn = (compute + exchange) * (1 + _FORWARD_SHARE * redone**1.5)
                if not resident:  # its gradients are widened and packed, and the collectives slow what they hide behind
                    flight = (2 * weights + gradients) * gather + 3 * lag
                    turn = max(cluster.together(turn, flight), flight) + stream_seconds(weights + gradients, cluster)
                sending = 2 * order.rounds * send
                if not cluster.overlaps:
                    turn += sending
                else:
                    turn = max(turn, sending) if order.lead > 1 else turn + sending * (stages - 1) / stages
                bubble = (stages - 1) * (turn / order.rounds * (_DEFERRED_BUBBLE if order.defers else 1) + 2 * send)
                options.append(count * turn + bubble + handover + resident * ((weights + gradients) * gather + 2 * lag))
        return min(options, default=math.inf)
