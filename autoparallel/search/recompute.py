"""The recomputation levels, from keeping everything to keeping only what passes between segments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np

from autoparallel.ir.nodes import ACCUMULATORS, LOOP, SHARE, Graph, Node, viewed
from autoparallel.ops.registry import is_heavy, spec_of
from autoparallel.options import MIN_CUT_RECOMPUTATION
from autoparallel.passes.chunked_loss.region import is_like_logits
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from autoparallel.search.worth import tiers_by_worth

# What the fixed modes recompute. Each depth also recomputes all that the ones before it do.
NOTHING, LIGHT_OPS, SELECTIVE, MATMULS, FULL = range(5)
_DEPTHS = {"none": NOTHING, "selective": SELECTIVE, "full": FULL}


def may_run_again(node: Node) -> bool:
    return node.time == LOOP and not node.differentiates and spec_of(node).may_recompute


def recomputable(workload: Workload) -> dict[Node, int]:
    """Return the forward nodes that backward may recompute, each with the depth from which it does.

    Weights are not among them.
    """
    graph, segments = workload.graph, workload.segments
    last = len(segments.names) - 1
    matmuls: Counter[int] = Counter()
    depths: dict[Node, int] = {}
    largest = max(
        (node.result.numel for node in graph.nodes if node.runs_in_chunks and not node.differentiates), default=0
    )
    for node in graph.nodes:
        segment = segments.index[node]
        if not may_run_again(node) or node in graph.weights or not _is_repeatable(node, workload):
            continue
        if viewed(node.result).node.runs_in_chunks:  # backward can make a large value again, chunk by chunk
            if is_like_logits(node.result.numel, largest):
                depths[node] = NOTHING if node.checkpointed else SELECTIVE
            continue
        depth = LIGHT_OPS
        if spec_of(node).positions:  # attention takes the most time for the bytes that it keeps
            depth = FULL
        elif is_heavy(node):
            matmuls[segment] += 1
            depth = MATMULS if matmuls[segment] % 2 else SELECTIVE
        elif node.kind == SHARE and is_heavy(node.operands[0].node):
            depth = depths.get(node.operands[0].node, FULL + 1)
        readers = [u for value in node.values for u in graph.users[value] if not (u.backward or u.kind in ACCUMULATORS)]
        if any(segments.index[user] != segment and not user.is_boundary for user in readers):
            continue
        if node.checkpointed and all(user.checkpointed for user in readers):
            depths[node] = NOTHING
        elif segment < last or segments.names[last]:  # backward starts here, so recomputing it frees nothing
            depths[node] = depth
    return depths


def _is_repeatable(node: Node, workload: Workload) -> bool:
    steady = all(value.is_static for value in node.values)
    return steady and not (workload.analysis.rules[node].fallback and not node.kind.startswith("aten::"))


def needed_again(graph: Graph, redone: Set[Node]) -> tuple[set[Node], set[Node]]:
    """Return the nodes of `redone` that backward does recompute, and the forward nodes whose results it keeps."""
    run: set[Node] = set()
    kept: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.backward or node in run:
            for value in node.inputs:
                if not value.node.backward and node.time == value.node.time == LOOP:
                    (run if value.node in redone else kept).add(value.node)
    return run, kept


@dataclass(frozen=True)
class RecomputeLevels:
    """The amounts of recomputation that the solver chooses among.

    A tier is a set of recomputed nodes for all segments. The levels between two tiers move the segments to the next
    tier one by one, the earliest first, since their values wait longest.
    """

    tiers: list[set[Node]]
    needs: list[tuple[set[Node], set[Node]]]  # at each tier, what `needed_again` gives
    levels: list[float]
    steps: list[tuple[int, int]]  # per level: the tier, and how many segments are already on the next

    def recomputed(self, level: int, workload: Workload) -> set[Node]:
        tier, climbed = self.steps[level]
        ahead = self.tiers[tier + 1] if climbed else ()
        return self.tiers[tier] | {node for node in ahead if workload.segments.index[node] < climbed}


def recomputation_levels(workload: Workload, settings: Settings) -> RecomputeLevels:
    """Return the levels of a workload. No mesh changes them, so a search over meshes finds them once."""
    return workload.remembered(replace(settings, time_limit=1), lambda: _find_levels(workload, settings))


def _find_levels(workload: Workload, settings: Settings) -> RecomputeLevels:
    depths = recomputable(workload)
    weights = {node for node in workload.graph.weights if may_run_again(node)}
    weights = weights if settings.reshard_after_forward else set()
    wanted = range(FULL + 1) if settings.recompute == "auto" else [_DEPTHS[settings.recompute]]
    by_depth = [{node for node, needs in depths.items() if needs <= depth} for depth in wanted]
    if settings.recompute == "auto" and MIN_CUT_RECOMPUTATION not in settings.without:
        by_depth = tiers_by_worth(workload, by_depth[-1], by_depth[0], lambda node: workload.seconds(node, settings))
    tiers, needs = [by_depth[0]], [needed_again(workload.graph, by_depth[0])]
    kept = [kept_nbytes(workload, needs[0][1])]
    levels, steps = [0.0], [(0, 0)]
    for redone in by_depth:
        needed = needed_again(workload.graph, redone | weights)
        kept_now = kept_nbytes(workload, needed[1])
        freed = np.maximum(kept[-1] - kept_now, 0)
        if not freed.any():
            continue
        fractions = freed.cumsum() / freed.sum()
        for segment in np.flatnonzero(freed)[:-1]:
            levels.append(len(tiers) - 1 + float(fractions[segment]))
            steps.append((len(tiers) - 1, int(segment) + 1))
        levels.append(float(len(tiers)))
        steps.append((len(tiers), 0))
        tiers.append(redone | weights)
        kept.append(kept_now)
        needs.append(needed)
    return RecomputeLevels(tiers, needs, levels, steps)


def kept_nbytes(workload: Workload, kept: Set[Node]) -> np.ndarray:
    """Return the bytes of the kept nodes' results, by segment."""
    by_segment = np.zeros(len(workload.segments.names))
    for node in kept:
        if not node.is_boundary:
            by_segment[workload.segments.index[node]] += sum(value.nbytes for value in node.values)
    return by_segment
