"""Choose among several views of the devices, within one time limit."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from autoparallel.planner.meshes import sub_axes_to_try
from autoparallel.planner.planner import Candidate, Planner
from autoparallel.planner.settings import Constraints, InfeasibleError, Settings
from autoparallel.planner.workload import Workload
from autoparallel.sharding.layout import MeshShape

_CLEARLY_FASTER = 0.995  # sub-axes take groups of their own, so they must gain more than the solver's tolerance


class View(NamedTuple):
    workload: Workload
    mesh: MeshShape
    sub_axes: tuple[tuple[int, ...], ...] = ()


def views_of(workload: Workload, mesh: MeshShape, settings: Settings) -> list[View]:
    """The mesh as it is, and divided. Other sizes may shard unevenly, and the model's own collectives name axes."""
    sub_axes = sub_axes_to_try(mesh, settings.cluster)
    is_fixed = settings.dynamic or any(rule.fixed for rule in workload.analysis.rules.values())
    whole = View(workload, mesh)
    return [whole, whole._replace(sub_axes=sub_axes)] if sub_axes and not is_fixed else [whole]


def fastest(views: Sequence[View], settings: Settings, constraints: Constraints) -> tuple[Planner, Candidate]:
    deadline = time.monotonic() + settings.time_limit
    best: tuple[Planner, Candidate] | None = None
    failures: list[InfeasibleError | TimeoutError] = []
    for at, (workload, mesh, sub_axes) in enumerate(views):
        seconds = (deadline - time.monotonic()) / (len(views) - at)
        if best and seconds <= 0:
            break
        try:
            planner = Planner(workload, mesh, replace(settings, time_limit=max(seconds, 1e-6)), constraints, sub_axes)
            found = planner.best()
        except (InfeasibleError, TimeoutError) as error:
            failures.append(error)
            continue
        margin = _CLEARLY_FASTER if sub_axes else 1
        if best is None or found.simulation.step_time < margin * best[1].simulation.step_time:
            best = planner, found
    if best is None:
        raise min(failures, key=lambda error: getattr(error, "smallest_nbytes", 0))  # a timeout first: it may fit
    return best
