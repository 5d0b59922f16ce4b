"""Put the plans of a model's regions, and what runs as Python, into one `Plan`."""

from __future__ import annotations

import weakref
from dataclasses import replace

from torch import nn

from autoparallel.cost.optimizer import OPTIMIZERS, update_of
from autoparallel.plans.data import TensorPlan
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.regions.memory import trained_shards
from autoparallel.runtime.regions.model import InPlace
from autoparallel.units import format_dtype

LAST_PLANS: weakref.WeakKeyDictionary[nn.Module, Plan] = weakref.WeakKeyDictionary()  # for models made whole again


def _has_trained(runtime: InPlace) -> bool:
    return any(True in each.plans or True in each.reasons or each.passing_reason for each in runtime.regions.values())


def keep_plan(runtime: InPlace) -> None:
    """Record the plan of a model that is about to be made whole. An evaluation plan never replaces an earlier one."""
    if _has_trained(runtime) or runtime.model not in LAST_PLANS:
        LAST_PLANS[runtime.model] = plan_in_use(runtime, advises=False)


def plan_in_use(runtime: InPlace, advises: bool = True) -> Plan:
    """Return the plan of the calls with gradients if there have been any, or else of those without.

    With `advises`, the plan includes advice on the parameters' layout, which takes another search.
    """
    regions, trains = list(runtime.regions.values()), _has_trained(runtime)
    plans = {region.path: region.plans[trains] for region in regions if trains in region.plans}
    python = {region.path: region.reasons[trains] for region in regions if trains in region.reasons}
    python |= {each.path: each.passing_reason for each in regions if each.passing_reason and each.path not in plans}
    if "" in plans:
        return replace(plans[""], advice=runtime.regions[runtime.model].planning[True].advice() if advises else "")
    state, mesh, room = runtime.state, runtime.team.mesh, runtime.room
    parameters = {
        name: TensorPlan(tuple(each.shape), format_dtype(each.dtype), state.sharding_of(each).codes)
        for name, each in runtime.model.named_parameters()
    }
    settings, shards = runtime.team.settings, trained_shards(runtime.model.parameters())
    update = update_of(OPTIMIZERS[settings.optimizer], shards, tuple(mesh.shape), settings.cluster)
    return Plan(
        model=type(runtime.model).__name__,
        mesh_shape=tuple(mesh.shape),
        axis_names=runtime.axis_names,
        cluster=runtime.team.settings.cluster.name,
        step_time=sum(plan.step_time for plan in plans.values()),
        optimizer_time=update.seconds,
        peak_memory=max([room.own_nbytes + room.transient_nbytes, *(plan.peak_memory for plan in plans.values())]),
        memory_budget=room.budget,
        gap=max((plan.gap for plan in plans.values()), default=0.0),
        parameters=parameters,
        inputs={},
        outputs={},
        graph_digest="",
        choices=(),
        recomputed=(),
        prefetch=True,
        bucket_nbytes=0,
        rewrites=not runtime.team.settings.without,
        float8=tuple(sorted({shape for plan in plans.values() for shape in plan.float8})),
        per_rank=True,
        regions=dict(plans),
        python=python,
    )
