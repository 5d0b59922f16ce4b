"""Write down all that reports show, so that a plan's file can be read without its model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autoparallel.ir.nodes import is_inexact
from autoparallel.ops.registry import SPECS
from autoparallel.options import REWRITES
from autoparallel.plans.details import Baseline, Details, Fallback
from autoparallel.plans.record.outline import Outline
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from autoparallel.units import format_dtype


def write_details(planner: Planner, priced: PricedPlan, axis_names: Sequence[str]) -> Details:
    workload, simulation = planner.workload, priced.simulation
    profile = planner.profile(simulation)
    batch_size, batch_unit = _batch(workload.whole)
    batches = math.prod(planner.mesh) if workload.per_rank else 1  # how many batches the graph stands for
    device_seconds = simulation.step_time * math.prod(planner.mesh) / batches
    details = Details(
        settings=_settings(planner.settings),
        batch_size=batch_size * batches,
        batch_unit=batch_unit,
        utilisation=round(float(_seconds_at_peak(planner) / device_seconds), 4) if device_seconds else 0.0,
        seconds=profile.seconds(),
        peak_nbytes=simulation.peak_by_kind,
        memory=profile.memory(),
        timeline=profile.timeline(axis_names),
        collectives=profile.collectives(axis_names),
        baselines=[
            Baseline(
                name=name,
                step_time=float(found.simulation.step_time) if found else None,
                peak_memory=found.simulation.peak_memory if found else None,
            )
            for name, found in planner.styled.items()
        ],
        fallbacks=[
            Fallback(op=kind, module=nodes[0].module, source=nodes[0].source, count=len(nodes))
            for kind, nodes in workload.analysis.fallbacks().items()
            if not workload.per_rank
        ],
        model=Outline(planner, priced, axis_names, profile.by_module()).module(),
    )
    if stages := profile.stages():
        details["stages"] = stages
    placed, cluster, spare = priced.placed, planner.settings.cluster, max(planner.budget - simulation.peak_memory, 0)
    for own in filter(None, (spec.details for kind, spec in SPECS.items() if placed.graph.of_kind(kind))):
        details |= own(placed.graph, placed.op, placed.recomputed, cluster, planner.cadence.flying, spare)
    return details


def _settings(settings: Settings) -> dict[str, str]:
    dtypes = {"compute": settings.param_dtype, "reduction": settings.reduce_dtype}
    named = {name: format_dtype(dtype) for name, dtype in dtypes.items() if dtype}
    named |= {"optimizer": settings.optimizer or "none", "recompute": settings.recompute}
    named |= {"ops": "as written"} if settings.without == REWRITES else {}
    named |= {"float8": "where faster"} if settings.float8 else {}
    return named | {"kernels": "compiled"} if settings.compile else named


def _batch(workload: Workload) -> tuple[int, str]:
    """Return the batch's size and its unit.

    It counts tokens if an input is an integer matrix and the model has an embedding, or else the first input's rows.
    """
    inputs = (node.result for node in workload.graph.of_kind("input"))
    ids = [v for v in inputs if v.ndim == 2 and not is_inexact(v.dtype)]
    if ids and workload.graph.of_kind("aten::embedding"):
        return ids[0].numel, "tokens"
    return workload.rows, "samples"


def _seconds_at_peak(planner: Planner) -> float:
    """Return the time of the model's FLOPs, without recomputation, at one device's peak rate for each dtype."""
    workload, cluster = planner.workload.whole, planner.settings.cluster
    return sum(
        rule.flops / cluster.peak_flops(node.working_itemsize)
        for node, rule in workload.analysis.rules.items()
        if rule.flops and node not in workload.idle
    )
