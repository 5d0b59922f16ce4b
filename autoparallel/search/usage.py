"""The rows of the solver's problem, which count the bytes that each choice holds on one rank."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

import numpy as np

from autoparallel.cost.memory import local_nbytes
from autoparallel.cost.optimizer import OPTIMIZERS, Shard
from autoparallel.ir.nodes import ACCUMULATORS, ADD_PART, BEFORE, LOOP, SHARE, Graph, Node, Value, viewed
from autoparallel.search.on_host import STATE, WEIGHTS, share_on_device
from autoparallel.search.settings import Settings
from autoparallel.search.variables import Binding, Variables
from autoparallel.search.workload import Workload

# Memory when backward starts and when it ends; parameter bytes, and their negative for a lower bound.
EARLY, LATE, MOST_STORED, LEAST_STORED = range(4)
_LIVE_TEMPORARIES = 2


def usage_rows(
    workload: Workload,
    variables: Variables,
    kept: Sequence[Set[Node]],
    settings: Settings,
    stages: int,
    flying: float,
    holders: Mapping[Node, float],
) -> list[np.ndarray]:
    """Return each variable's bytes on one rank, as an array of shape (tiers, rows, candidates).

    Stored and kept bytes are exact. Temporaries are a guess, which the simulator's peak later corrects. A pipeline
    stage holds its share of what lasts through the loop, and `flying` times the activations of one forward through the
    whole graph. `holders` has the share of the ranks that hold a parameter, where that is not all of them.
    """
    graph, tiers, optimizer = workload.graph, len(kept), OPTIMIZERS[settings.optimizer]
    copies: dict[tuple[Binding, int], np.ndarray] = defaultdict(lambda: np.zeros((tiers, 4)))
    examples: dict[tuple[Binding, int], Value] = {}
    has_state, flying = STATE not in settings.on_host, flying * share_on_device(workload, settings)

    def held(value: Value) -> np.ndarray:
        key = (variables.bindings[value.node], value.index)
        examples[key] = value
        return copies[key]

    for node, count in variables.counts.items():
        if node.kind == "parameter":
            trained = node in graph.trained
            scratch = trained and has_state and optimizer.copies_all(settings.cluster)
            earlier = trained and settings.keeps_gradients
            own = trained or WEIGHTS not in settings.on_host
            early, late = own + earlier, own + int(trained) + max(scratch, earlier)
            held(node.result)[:] += count * holders.get(node, 1) * np.array([early, late, 1, -1])
        elif node.kind in ("buffer", "constant", "input"):
            held(node.result)[:, : LATE + 1] += count
        elif node.kind in ACCUMULATORS or _enters_loop(node, graph):
            for value in node.values:
                held(value)[:, EARLY] += count / stages
        elif not node.backward:
            keeps = [count * flying * (node in tier) for tier in kept]
            for value in node.values if any(keeps) else ():
                held(value)[:, EARLY] += keeps
    returned = _returned(workload) if settings.keeps_outputs else set()
    for value in returned:
        held(value)[:, EARLY] += [value.node not in tier for tier in kept]
        held(value)[:, LATE] += 1
    for value in temporaries(workload, kept[0]):
        held(value)[:, EARLY] += value not in returned
    for value in workload.remembered(in_flight, lambda: in_flight(workload)):
        passing = [value.node not in tier for tier in kept]
        held(value)[:, EARLY] += passing
        held(value)[:, LATE] += 1
    usage = [np.zeros((tiers, 4, size)) for size in variables.sizes]
    for (binding, result), counts in copies.items():
        layouts, value = binding.strategies.result_layouts[result], examples[binding, result]
        nbytes = [local_nbytes(value, layouts[choice], binding.strategies.mesh) for choice in binding.choices]
        usage[binding.variable] += np.multiply.outer(counts, nbytes)
    for node, (count, shards) in trained_shards(graph, variables).items() if has_state else ():
        states = np.array([optimizer.state_nbytes(shard) for shard in shards])
        usage[variables.bindings[node].variable][:, : LATE + 1] += count * holders.get(node, 1) * states
    return usage


def trained_shards(graph: Graph, variables: Variables) -> dict[Node, tuple[int, list[Shard]]]:
    """Return, for each trained parameter, how many it stands for, and its largest shard under each candidate."""
    found = {}
    for node, count in variables.counts.items():
        if node in graph.trained:
            binding = variables.bindings[node]
            layouts, mesh = binding.strategies.result_layouts[0], binding.strategies.mesh
            found[node] = count, [Shard.of(node.result, layouts[choice], mesh) for choice in binding.choices]
    return found


def _enters_loop(node: Node, graph: Graph) -> bool:
    return node.time == BEFORE and any(user.time == LOOP for value in node.values for user in graph.users[value])


def _returned(workload: Workload) -> set[Value]:
    """Return the values whose memory the outputs hold."""
    values = (viewed(sink.operands[0]) for sink in workload.graph.of_kind("output"))
    return {value for value in values if not value.node.is_boundary}


def temporaries(workload: Workload, kept: Set[Node]) -> list[Value]:
    """Return the largest values around the turn from forward to backward, such as the logits."""
    values = [
        value
        for node in workload.segments.members[-1]
        if node not in kept and node not in workload.graph.weights
        if not (node.is_view or node.is_boundary or node.kind == SHARE or node.runs_in_chunks or node in workload.idle)
        if node.time == LOOP and node.kind not in ACCUMULATORS
        for value in node.values
        if value not in workload.gradients
    ]
    return sorted(values, key=lambda value: -value.nbytes)[:_LIVE_TEMPORARIES]


def in_flight(workload: Workload) -> list[Value]:
    """Return the gathered weights and the unreduced gradients of the segment with the most parameter bytes."""
    graph, index = workload.graph, workload.segments.index
    nbytes: Counter[int] = Counter()
    for node in graph.of_kind("parameter"):
        nbytes[index[node]] += node.result.nbytes
    heaviest = max(nbytes, key=nbytes.__getitem__, default=None)
    shares = [(node, source) for node, source in graph.weights.items() if node.kind == SHARE and node.time == LOOP]
    gathered = [node.result for node, source in shares if index[source] == heaviest]
    sinks = [node for node in graph.of_kind("parameter_gradient") if node.leader and index[node.leader] == heaviest]
    values = [node.operands[0] for node in sinks]
    return gathered + [value.node.operands[0] if value.node.kind == ADD_PART else value for value in values]
