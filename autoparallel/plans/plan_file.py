"""Plans as versioned JSON files. A field that is added to the format needs a default, so that older files open."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

import msgspec

from autoparallel.files import write_atomically
from autoparallel.ir.sharding.placements import on_stage
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.plans.data import PlanData, Positive, TensorPlan, check_loop

FORMAT, VERSION = "autoparallel-plan", 3


class _Header(msgspec.Struct):
    version: Positive


def plan_json(plan: PlanData) -> str:
    """Return the plan as JSON text, with one line per field."""
    fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(plan)}
    lines = (f" {json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def save_plan(plan: PlanData, path: str | os.PathLike[str]) -> None:
    write_atomically(path, plan_json(plan))


def load_plan(path: str | os.PathLike[str]) -> PlanData:
    try:
        fields = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a plan, or is truncated: it is not valid JSON ({error}).") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f'{path} is not a plan: it lacks "format": "{FORMAT}".')
    try:
        version = msgspec.convert(fields, _Header).version
        if version <= VERSION:
            return _checked(msgspec.convert(fields, PlanData))
    except ValueError as error:
        raise ValueError(f"{path} is a damaged plan: {error}.") from None
    raise ValueError(
        f"{path} has plan format version {version}, and this release reads up to {VERSION}. "
        "A newer release wrote it: upgrade AutoParallel."
    )


def _checked(plan: PlanData) -> PlanData:
    if not plan.mesh_shape or len(plan.axis_names) != len(plan.mesh_shape):
        raise ValueError(f"the mesh {plan.mesh_shape} with axes {plan.axis_names} cannot exist")
    sub_axes = SubAxes.of(plan.mesh_shape, plan.sub_axes)
    if sub_axes.mesh != plan.mesh_shape or not all(sub_axes.sizes):
        raise ValueError(f"the sub-axes {plan.sub_axes} do not make up the mesh {plan.mesh_shape}")
    if not set(plan.joined_axes) <= set(range(1, len(sub_axes.shape))):
        raise ValueError(f"the axes {plan.joined_axes} cannot be joined to the ones before them")
    if plan.ops and not len(plan.ops) == len(set(plan.ops)) == len(plan.choices):
        raise ValueError("it does not have one op for each choice")
    if max(plan.recomputed, default=-1) >= len(plan.choices):
        raise ValueError("it recomputes an op that it does not have")
    if plan.offload and max(plan.offload.nodes, default=-1) >= len(plan.choices):
        raise ValueError("it offloads an op that it does not have")
    if len(plan.roles) not in (0, len(plan.mesh_shape)):
        raise ValueError("it does not have one role for each axis")
    check_loop(plan)
    for region in plan.regions.values():
        _checked(region)
    if not plan.delivered.keys() <= plan.outputs.keys():
        raise ValueError("it delivers an output that it does not have")
    moved = [(name, dataclasses.replace(plan.outputs[name], placements=to)) for name, to in plan.delivered.items()]
    parameters = [(name, _on_its_stage(tensor, plan)) for name, tensor in plan.parameters.items()]
    for name, tensor in (*parameters, *plan.inputs.items(), *plan.outputs.items(), *moved):
        known = {"R", "P", *(f"S{dim}" for dim in range(len(tensor.shape)))}
        if len(tensor.placements) != len(plan.mesh_shape) or not known.issuperset(tensor.placements):
            raise ValueError(f"{name!r} of shape {tensor.shape} cannot have the placements {tensor.placements}")
    return plan


def _on_its_stage(parameter: TensorPlan, plan: PlanData) -> TensorPlan:
    """Return a parameter as its stage sees it, if it is placed on one that the plan's pipeline has."""
    axis, codes = plan.loop.stage_axis if plan.loop else None, parameter.placements
    if axis is None or not parameter.shape or len(codes) != len(plan.mesh_shape):
        return parameter
    stage = codes[axis].rpartition("@")[2]
    if not (stage.isdecimal() and int(stage) < plan.mesh_shape[axis] and codes[axis] == on_stage(int(stage))):
        return parameter
    return dataclasses.replace(parameter, placements=(*codes[:axis], "R", *codes[axis + 1 :]))
