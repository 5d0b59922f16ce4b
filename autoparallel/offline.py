"""Plan with no process group, for one mesh shape or for the best shape of a number of devices."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from autoparallel import driver
from autoparallel.ir.sharding.placements import encode
from autoparallel.ops.moe.kinds import ROUTE
from autoparallel.ops.scope import mesh_scope
from autoparallel.plans.report.plan import Plan
from autoparallel.search.fastest import View, fastest_plan, views_of
from autoparallel.search.meshes import deeper_shapes, default_axis_names, mesh_shapes, wider_shapes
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
        views += [View(workload, mesh)] if isinstance(mesh_shape, int) else views_of(workload, mesh, settings)
    deeper = None
    if isinstance(mesh_shape, int):
        if views[0].workload.graph.of_kind(ROUTE) and not depends_on_mesh and len(meshes[-1]) == 2:
            views[1:1] = [View(views[0].workload, mesh) for mesh in wider_shapes(mesh_shape, settings.cluster)]
        shapes = [] if depends_on_mesh else deeper_shapes(mesh_shape, settings.cluster)
        deeper = [mesh for mesh in shapes if not pins or len(mesh) == len(meshes[0])]
    return driver.solve(views, settings, constraints, search=functools.partial(fastest_plan, deeper=deeper))
