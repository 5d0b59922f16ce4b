"""Plan with no process group, on one mesh shape or on the best for a number of devices."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from autoparallel.planner.meshes import default_axis_names, mesh_shapes
from autoparallel.planner.planner import Candidate, Planner
from autoparallel.planner.request import check_mesh_shape
from autoparallel.planner.settings import Constraints, InfeasibleError, Settings
from autoparallel.planner.workload import Workload
from autoparallel.record.writing import write_plan
from autoparallel.report.plan import Plan
from autoparallel.rules.scope import mesh_scope
from autoparallel.sharding.placements import encode
from compat.patching import without_collecting


@without_collecting()
def plan_offline(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mesh_shape: Sequence[int] | int,
    settings: Settings,
    pins: Mapping[str, Sequence[Any]],
    budget_nbytes: int | None,
) -> Plan:
    if isinstance(mesh_shape, int):
        meshes = mesh_shapes(check_mesh_shape([mesh_shape])[0], settings.cluster)
        pinned_axes = {len(placements) for placements in pins.values() if isinstance(placements, list | tuple)}
        meshes = [mesh for mesh in meshes if len(mesh) in pinned_axes] or meshes
    else:
        meshes = [check_mesh_shape(mesh_shape)]
    codes = {name: encode(placements, len(meshes[0]), f"The pin {name!r}") for name, placements in pins.items()}
    constraints = Constraints(pins=codes, budget_nbytes=budget_nbytes)
    workload, depends_on_mesh = None, False
    best: tuple[Planner, Candidate] | None = None
    failures: list[InfeasibleError | TimeoutError] = []
    remaining = settings.time_limit
    for at, mesh in enumerate(meshes):
        if best and remaining <= 0:
            break
        if workload is None or depends_on_mesh:
            with mesh_scope(mesh, default_axis_names(mesh)) as scope:
                workload = Workload.capture(model, args, kwargs, settings)
            depends_on_mesh = scope.used
        began = time.monotonic()
        try:
            time_limit = max(remaining / (len(meshes) - at), 1e-3)
            planner = Planner(workload, mesh, replace(settings, time_limit=time_limit), constraints)
            found = planner.best()
            if best is None or found.simulation.step_time < best[1].simulation.step_time:
                best = planner, found
        except (InfeasibleError, TimeoutError) as error:
            failures.append(error)
        remaining -= time.monotonic() - began
    if best is None:
        raise min(failures, key=lambda error: getattr(error, "smallest_nbytes", 0))  # a timeout first: it may fit
    return write_plan(*best, default_axis_names(best[0].mesh))
