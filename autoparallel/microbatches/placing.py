"""Put microbatches and pipeline stages on a placed graph, as a stored plan or another placed graph has them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autoparallel.ir.nodes import ACCUMULATORS, LOOP, TAKE_PART, Node
from autoparallel.ir.sharding.placements import stage_of
from autoparallel.microbatches.execution import Microbatching
from autoparallel.microbatches.loop import Loop, Order, stages_of
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.microbatches.workload import LoopWorkload, looped, one_loss
from autoparallel.ops.choices import StrategySet
from autoparallel.plans.data import LoopPlan, PlanData
from autoparallel.schedule.placed import Placed
from autoparallel.search.workload import Workload


def _loop_of(plan: PlanData, stored: LoopPlan) -> Loop:
    return Loop(plan.microbatches, stored.stage_axis, stored.row_ranks, stored.estimates, stored.recasts)


def _order_of(plan: PlanData, stored: LoopPlan) -> Order:
    rounds = (len(stored.cuts) + 1) // stages_of(plan.mesh_shape, stored.stage_axis)
    return Order(rounds, stored.lead, stored.defers, stored.folds)


def config_of(plan: PlanData, workload: Workload) -> MicrobatchConfig | None:
    if (stored := plan.loop) is None:
        return None
    return MicrobatchConfig(workload, plan.mesh_shape, loop=_loop_of(plan, stored), order=_order_of(plan, stored))


def as_planned(plan: PlanData, workload: Workload) -> Workload:
    """Return the workload under the plan's microbatch and pipeline configuration."""
    return looped(workload, _loop_of(plan, plan.loop)) if plan.loop else workload.whole


def as_placed(placed: Placed, workload: Workload) -> Workload:
    """Return the workload under the microbatch and pipeline configuration of another placed graph."""
    return looped(workload, placed.execution.loop) if isinstance(placed.execution, Microbatching) else workload.whole


def read_loop(plan: PlanData, placed: Placed, workload: Workload, nodes: Sequence[Node]) -> Placed:
    """Return `placed` with the plan's loop, if it has one. `nodes` are the graph's, in the order of the plan's ops."""
    if not plan.loop:
        return placed
    cuts = [placed.graph.position[nodes[at]] if at < len(nodes) else len(nodes) for at in plan.loop.cuts]
    codes = ((name, code) for name, each in plan.parameters.items() for code in each.placements)
    homes = {name: stage for name, code in codes if (stage := stage_of(code)) is not None}
    return _with_loop(placed, workload, _order_of(plan, plan.loop), cuts, homes)


def carry_loop(old: Placed, new: Placed, workload: Workload, twins: Mapping[Node, Node]) -> Placed:
    """Return `new` with the loop of `old`, if it has one. Each cut moves to the next node that has a twin."""
    if not isinstance(old.execution, Microbatching):
        return new
    graph = new.graph
    later = ((twins[node] for node in old.graph.nodes[cut:] if node in twins) for cut in old.execution.cuts)
    cuts = [next(map(graph.position.__getitem__, each), len(graph.nodes)) for each in later]
    return _with_loop(new, workload, old.execution.order, cuts, old.execution.homes)


def _with_loop(
    placed: Placed, workload: Workload, order: Order, cuts: Sequence[int], homes: Mapping[str, int]
) -> Placed:
    assert isinstance(workload, LoopWorkload)
    chosen = Microbatching(
        workload.loop, workload.parts, one_loss(workload.whole).loss, order, tuple(sorted(cuts)), homes
    )
    placed = replace(placed, execution=chosen)
    smaller = {size: _for_smaller(placed, other) for size, other in workload.smaller().items()}
    return replace(placed, execution=replace(chosen, smaller=smaller))


def _for_smaller(placed: Placed, other: Workload) -> Placed:
    """Return the decisions for a smaller microbatch: the same where they can be, and exactly so around the loop."""
    strategy_sets, choices = dict(other.analysis.strategy_sets(placed.mesh, placed.joined_axes)), dict[Node, int]()
    twins = dict(zip(placed.graph.nodes, other.graph.nodes, strict=True))
    for old, node in twins.items():
        strategies, at = placed.strategy_sets[old], placed.choices[old]
        if node.time != LOOP or node.kind in (TAKE_PART, *ACCUMULATORS):
            strategy_sets[node] = StrategySet(strategy_sets[node].rule, strategies.choices, strategies.mesh)
            choices[node] = at
        else:
            choices[node] = choices[node.leader] if node.leader else strategy_sets[node].nearest(strategies.texts[at])
    redone = {twins[node] for node in placed.recomputed}
    return replace(
        placed,
        graph=other.graph,
        segments=other.segments,
        strategy_sets=strategy_sets,
        choices=choices,
        recomputed=redone,
        offloaded={twins[node] for node in placed.offloaded},
    )
