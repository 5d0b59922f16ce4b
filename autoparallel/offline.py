"""Plan with no process group, on one mesh shape or on the best for a number of devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from autoparallel.graph.kinds import ROUTE
from autoparallel.planner.fastest import View, fastest_over_time, views_of
from autoparallel.planner.meshes import deeper_shapes, default_axis_names, mesh_shapes, wider_shapes
from autoparallel.planner.request import check_mesh_shape
from autoparallel.planner.settings import Constraints, Settings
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
    views: list[View] = []
    workload, depends_on_mesh = None, False
    for mesh in meshes:
        if workload is None or depends_on_mesh:
            with mesh_scope(mesh, default_axis_names(mesh)) as scope:
                workload = Workload.capture(model, args, kwargs, settings)
            depends_on_mesh = scope.used
        views += [View(workload, mesh)] if isinstance(mesh_shape, int) else views_of(workload, mesh, settings)
    deeper = None
    if isinstance(mesh_shape, int):
        if views[0].workload.graph.of_kind(ROUTE) and not depends_on_mesh and len(meshes[-1]) == 2:
            views[1:1] = [View(views[0].workload, mesh) for mesh in wider_shapes(mesh_shape, settings.cluster)]
        shapes = [] if depends_on_mesh else deeper_shapes(mesh_shape, settings.cluster)
        deeper = [mesh for mesh in shapes if not pins or len(mesh) == len(meshes[0])]
    planner, found = fastest_over_time(views, settings, constraints, deeper)
    return write_plan(planner, found, default_axis_names(planner.sub_axes.mesh, planner.stage_axis))
