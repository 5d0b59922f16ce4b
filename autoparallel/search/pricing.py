"""Price every choice of every node, and every move between them, as the solver's problem."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from autoparallel.cost.kernels import copy_seconds
from autoparallel.cost.memory import local_nbytes
from autoparallel.cost.moves import MoveTables
from autoparallel.cost.optimizer import OPTIMIZERS
from autoparallel.ir.nodes import ADD_PART, BEFORE, LOOP, TAKE_PART, Node, Value
from autoparallel.ir.sharding.layout import MeshShape, share
from autoparallel.ops.choices import ShardedOp, StrategySet
from autoparallel.ops.cost import op_seconds
from autoparallel.search.on_host import STATE, WEIGHTS
from autoparallel.search.recompute import RecomputeLevels
from autoparallel.search.settings import Settings
from autoparallel.search.solver.problem import FORBIDDEN, Problem
from autoparallel.search.usage import trained_shards, usage_rows
from autoparallel.search.variables import Binding, Variables
from autoparallel.search.workload import Workload

_LEAST_HIDDEN_SHARE = 0.02  # a hidden collective still costs this share of its time, which keeps needless ones out
_IDLE_WEIGHT = 1e-3


class Cadence(NamedTuple):
    """How much of the graph the average rank runs and holds in one step."""

    stages: int = 1  # each rank has the nodes of one stage
    passes: float = 1.0  # how often it runs its part of the graph's loop, or waits as long in a bubble
    flying: float = 1.0  # the most activations that it holds, in units of one forward's through the whole graph
    # The values that may pass between stages, and the seconds that each of their bytes is expected to cost a stage.
    sent: Sequence[Value] = ()
    per_sent_byte: float = 0.0


class _Edge(NamedTuple):
    """All that decides the cost of moving one value from its node to one user."""

    producer: Binding
    result: int
    consumer: Binding
    operand: int
    nbytes: int
    bucketed_with: int = 1
    hidden_seconds: float | None = None  # the compute that the move can run beside
    may_reduce: bool = True
    agreeing: bool = False  # its replicas must end up equal to the bit
    widens: bool = False  # it is cast before it is reduced


class Pricing:
    def __init__(
        self,
        workload: Workload,
        mesh: MeshShape,
        settings: Settings,
        variables: Variables,
        recomputation: RecomputeLevels,
        bucket_nbytes: int,
        flattens: bool,
        cadence: Cadence,
        staying: Set[Node],
    ) -> None:
        # The share of the ranks that hold each parameter which stays on one stage.
        self._holders = dict.fromkeys(staying, 1 / cadence.stages)
        self.workload, self.mesh, self.settings = workload, mesh, settings
        self.variables, self.recomputation, self.cadence = variables, recomputation, cadence
        self.tables = MoveTables(mesh, settings.cluster, flattens, workload.stage_axis)
        self.seconds: dict[StrategySet, np.ndarray] = {}
        self._options = workload.op_options(mesh, settings)
        self.runs, self.kept = zip(*recomputation.needs, strict=True)
        self.cover = self._cover(bucket_nbytes)

    def by_choice(self, node: Node) -> np.ndarray:
        strategies, cluster = self.variables.strategy_sets[node], self.settings.cluster
        if strategies not in self.seconds:
            ops = (ShardedOp(node, strategies, at, False, self._options) for at in range(len(strategies.choices)))
            self.seconds[strategies] = np.array([op_seconds(op, cluster) for op in ops])
        return self.seconds[strategies]

    def _cover(self, bucket_nbytes: int) -> dict[Node, tuple[int, float]]:
        """Return, for each parameter, how many share its bucket, and its share of the compute that hides the bucket."""
        graph, index = self.workload.graph, self.workload.segments.index
        seconds: dict[int, float] = defaultdict(float)
        members: dict[int, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.kind == "parameter":
                members[index[node]].append(node)
            elif (
                not node.differentiates
                and self.settings.cluster.overlaps
                and self.variables.strategy_sets[node].rule.flops
            ):
                seconds[index[node]] += self.by_choice(node).min()
        cover: dict[Node, tuple[int, float]] = {}
        for segment, parameters in members.items():
            per_element = seconds[segment] / max(1, sum(node.result.numel for node in parameters))
            joined = bucket_nbytes // max(1, sum(node.result.nbytes for node in parameters))
            count = len(parameters) * min(max(joined, 1), len(members))
            cover |= {node: (count, per_element * node.result.numel) for node in parameters}
        return cover

    def _gradient_sink(self, node: Node) -> Node | None:
        """Return the sink of a parameter's gradient that the node is or accumulates for, or None."""
        readers = self.workload.graph.users[node.result] if node.kind == ADD_PART else [node]
        return readers[0] if readers[0].kind == "parameter_gradient" else None

    def edge(self, node: Node, position: int) -> _Edge:
        workload, bindings = self.workload, self.variables.bindings
        value = node.operands[position]
        edge = _Edge(bindings[value.node], value.index, bindings[node], position, value.nbytes)
        wire = self.settings.reduce_dtype
        if sink := self._gradient_sink(node):
            assert sink.leader is not None
            count, seconds = self.cover[sink.leader]
            # Backward takes twice as long as forward, and may have to gather the weight again.
            nbytes = value.numel * wire.itemsize if wire else value.nbytes
            agreeing, hidden = self.settings.for_gpu and sink is node, 1.5 * seconds * (node.time == LOOP)
            edge = edge._replace(nbytes=nbytes, widens=nbytes > value.nbytes)
            return edge._replace(bucketed_with=count, hidden_seconds=hidden, agreeing=agreeing)
        if value.node in workload.graph.weights:
            parameter = workload.graph.weights[value.node]
            count, seconds = self.cover[parameter]
            # The same compute cannot hide two moves, so only the one from the stored layout gets it.
            is_stored = parameter in (value.node, value.node.leader) or value.node.time == BEFORE
            is_stored |= value.node.prepares_weight and value.itemsize == 1
            return edge._replace(bucketed_with=count, hidden_seconds=seconds * (is_stored and node.time == LOOP))
        # Under autocast a gradient is widened last, and is reduced in that dtype unless the policy names another.
        if value in workload.gradients and value.itemsize < (wire.itemsize if wire else workload.gradients[value]):
            return edge._replace(may_reduce=False)
        return edge

    def edge_seconds(self, edge: _Edge) -> np.ndarray:
        """Return the seconds of the edge's move, indexed by the producer's candidate and then the consumer's.

        If both have the same variable, there is only one index.
        """
        sources = edge.producer.strategies.result_layouts[edge.result]
        targets = edge.consumer.strategies.operand_layouts[edge.operand]
        sources = tuple(sources[choice] for choice in edge.producer.choices)
        targets = tuple(targets[choice] for choice in edge.consumer.choices)
        if edge.producer.variable == edge.consumer.variable:
            terms = self.tables.pairwise(sources, targets, edge.agreeing)
        else:
            terms = self.tables.between(sources, targets, edge.agreeing)
        (latency, launches, wire, copy, reductions), cluster = terms, self.settings.cluster
        seconds = latency / edge.bucketed_with + wire * edge.nbytes
        if edge.hidden_seconds is not None:
            slowdown = max(_LEAST_HIDDEN_SHARE, cluster.slowdown)
            seconds = np.maximum(slowdown * seconds, seconds - (1 - slowdown) * edge.hidden_seconds)
        if edge.widens:
            casts = np.array([copy_seconds(share(source, self.mesh), cluster) for source in sources])
            copy = copy + (reductions > 0) * casts.reshape(-1, *[1] * (copy.ndim - 1))
        seconds = seconds + launches + copy * edge.nbytes
        return seconds if edge.may_reduce else np.where(reductions > 0, FORBIDDEN / _IDLE_WEIGHT, seconds)

    def times_run(self, node: Node) -> tuple[float, ...]:
        """Return how often the node runs in a step, at each recomputation tier."""
        if node in self.workload.idle:
            return (_IDLE_WEIGHT,) * len(self.runs)
        often = (self.cadence.passes if node.time == LOOP and node.kind != TAKE_PART else 1) / self.cadence.stages
        return tuple([often * (1.0 + (node in run)) for run in self.runs])

    def _offloaded_nbytes(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a variable for each offloaded parameter, with the bytes that a step waits for under each candidate.

        A frozen weight is charged for one copy, though compute may hide it. That keeps its shards small.
        """
        graph, variables, settings = self.workload.graph, self.variables, self.settings
        for node, (count, shards) in trained_shards(graph, variables).items() if STATE in settings.on_host else ():
            states = map(OPTIMIZERS[settings.optimizer].state_nbytes, shards)
            yield variables.bindings[node].variable, count * self._holders.get(node, 1) * np.array(list(states))
        for node, count in variables.counts.items() if WEIGHTS in settings.on_host else ():
            if node.kind == "parameter" and node not in graph.trained:
                binding = variables.bindings[node]
                layouts = (binding.strategies.result_layouts[0][choice] for choice in binding.choices)
                nbytes = np.array([local_nbytes(node.result, x, self.mesh) for x in layouts])
                yield binding.variable, count * self._holders.get(node, 1) * nbytes

    def _sending_seconds(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a variable for each value that a pipeline may send, with a step's seconds under each candidate."""
        bindings, cadence = self.variables.bindings, self.cadence
        sent = Counter((bindings[value.node], value.index, value.nbytes) for value in cadence.sent)
        for (binding, at, nbytes), count in sent.items():
            shares = np.array([share(binding.strategies.result_layouts[at][x], self.mesh) for x in binding.choices])
            yield binding.variable, count * nbytes * shares * cadence.per_sent_byte * cadence.passes / cadence.stages

    def problem(self, deadline: float) -> Problem:
        """Return the solver's problem. Raise TimeoutError once `time.monotonic()` has passed the deadline."""
        tiers, bindings, idle = len(self.runs), self.variables.bindings, self.workload.idle
        nodes: Counter[tuple[Binding, tuple[float, ...]]] = Counter()
        edges: Counter[tuple[_Edge, tuple[float, ...]]] = Counter()
        examples: dict[Binding, Node] = {}
        for node, count in self.variables.counts.items():
            times, left = self.times_run(node), self.workload.share(node, self.settings)
            examples.setdefault(bindings[node], node)
            nodes[bindings[node], tuple([left * each for each in times])] += count
            for position, value in enumerate(node.operands):
                edges[self.edge(node, position), self.times_run(value.node) if value.node in idle else times] += count
        unary = [np.zeros((tiers, size)) for size in self.variables.sizes]
        pairs: dict[tuple[int, int], np.ndarray] = {}
        for (binding, times), count in nodes.items():
            unary[binding.variable] += count * np.outer(times, self.by_choice(examples[binding])[binding.choices])
        optimizer = OPTIMIZERS[self.settings.optimizer]
        for node, (count, shards) in trained_shards(self.workload.graph, self.variables).items():
            updates = {shard: optimizer.seconds(shard, self.mesh, self.settings.cluster) for shard in set(shards)}
            held = count * self._holders.get(node, 1)
            unary[bindings[node].variable] += held * np.array([updates[shard] for shard in shards])
        for (edge, times), count in edges.items():
            if time.monotonic() > deadline:
                raise TimeoutError
            u, v = edge.producer.variable, edge.consumer.variable
            table = np.minimum(np.multiply.outer(np.multiply(times, count), self.edge_seconds(edge)), FORBIDDEN)
            if u == v:
                unary[u] += table
            else:
                key, table = ((u, v), table) if u < v else ((v, u), table.transpose(0, 2, 1))
                pairs[key] = pairs[key] + table if key in pairs else table
        for variable, nbytes in self._offloaded_nbytes():
            unary[variable] += nbytes / self.settings.cluster.host_bandwidth
        for variable, seconds in self._sending_seconds():
            unary[variable] += seconds
        stages, flying = self.cadence.stages, self.cadence.flying
        usage = usage_rows(self.workload, self.variables, self.kept, self.settings, stages, flying, self._holders)
        return Problem(unary, pairs, usage, self.recomputation.levels)
