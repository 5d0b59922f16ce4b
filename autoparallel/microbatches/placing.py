"""Put microbatches and pipeline stages on a placed graph, store them in a plan, and read them back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autoparallel.ir.nodes import ACCUMULATORS, LOOP, TAKE_PART, Node
from autoparallel.microbatches.configs import MicrobatchConfig
from autoparallel.microbatches.execution import Microbatching
from autoparallel.microbatches.loop import Loop
from autoparallel.ops.choices import StrategySet
from autoparallel.plans.data import LoopPlan, PlanData
from autoparallel.schedule.placed import Order, Placed
from autoparallel.search.workload import Workload


def loop_plan(placed: Placed) -> LoopPlan | None:
    """Return what a plan stores of the loop over microbatches, or None if the step has none."""
    if not isinstance(chosen := placed.execution, Microbatching):
        return None
    loop, order = chosen.loop, chosen.order
    return LoopPlan(loop.row_ranks, loop.estimates, loop.stage_axis, chosen.cuts, order.lead, order.defers)


def config_of(plan: PlanData) -> MicrobatchConfig | None:
    if (loop := plan.loop) is None:
        return None
    stages = 1 if loop.stage_axis is None else plan.mesh_shape[loop.stage_axis]
    order = Order((len(loop.cuts) + 1) // stages, loop.lead, loop.defers)
    return MicrobatchConfig(
        plan.mesh_shape, Loop(plan.microbatches, loop.stage_axis, loop.row_ranks, loop.estimates), order
    )


def as_planned(plan: PlanData, workload: Workload) -> Workload:
    """Return the workload under the plan's microbatch and pipeline configuration."""
    return workload.looped(config.loop) if (config := config_of(plan)) else workload.whole


def as_placed(placed: Placed, workload: Workload) -> Workload:
    """Return the workload under the microbatch and pipeline configuration of another placed graph."""
    return workload.looped(placed.execution.loop) if isinstance(placed.execution, Microbatching) else workload.whole


def read_loop(plan: PlanData, placed: Placed, workload: Workload, nodes: Sequence[Node]) -> Placed:
    """Return `placed` with the plan's loop, if it has one. `nodes` are the graph's, in the order of the plan's ops."""
    if not (plan.loop and (config := config_of(plan))):
        return placed
    cuts = [placed.graph.position[nodes[at]] if at < len(nodes) else len(nodes) for at in plan.loop.cuts]
    return _with_loop(placed, workload, config.order, cuts)


def carry_loop(old: Placed, new: Placed, workload: Workload, twins: Mapping[Node, Node]) -> Placed:
    """Return `new` with the loop of `old`, if it has one. Each cut moves to the next node that has a twin."""
    if not isinstance(old.execution, Microbatching):
        return new
    graph = new.graph
    later = ((twins[node] for node in old.graph.nodes[cut:] if node in twins) for cut in old.execution.cuts)
    cuts = [next(map(graph.position.__getitem__, each), len(graph.nodes)) for each in later]
    return _with_loop(new, workload, old.execution.order, cuts)


def _with_loop(placed: Placed, workload: Workload, order: Order, cuts: Sequence[int]) -> Placed:
    assert workload.loop is not None
    chosen = Microbatching(workload.loop, workload.parts, workload.whole.one_loss.loss, order, tuple(sorted(cuts)))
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
    )
