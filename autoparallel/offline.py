"""Plan with no process group, for one mesh shape or for the best shape of a number of devices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from autoparallel import driver
from autoparallel.ir.sharding.placements import encode
from autoparallel.ops.scope import mesh_scope
from autoparallel.plans.report.plan import Plan
from autoparallel.search.fastest import View, views_of
from autoparallel.search.meshes import default_axis_names, mesh_shapes, wider_shapes
from autoparallel.search.request import check_mesh_shape
from autoparallel.search.settings import Constraints, Settings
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
    views: list[View] = []
    workload, depends_on_mesh = None, False
    for mesh in meshes:
        if workload is None or depends_on_mesh:
            with mesh_scope(mesh, default_axis_names(mesh)) as scope:
                workload = driver.capture_to_plan(model, args, kwargs, settings)
            depends_on_mesh = scope.used
        is_searched = isinstance(mesh_shape, int)
        views += [View(workload, mesh, (), not depends_on_mesh)] if is_searched else views_of(workload, mesh, settings)
    first = views[0]
    if first.may_reshape and len(meshes[-1]) == 2 and any(x.homes for x in first.workload.analysis.rules.values()):
        views[1:1] = [replace(first, mesh=mesh) for mesh in wider_shapes(math.prod(first.mesh), settings.cluster)]
    return driver.solve(views, settings, constraints)
