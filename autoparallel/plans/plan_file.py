"""Plans as versioned JSON files."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from autoparallel.files import write_atomically
from autoparallel.plans.data import PlanData
from autoparallel.plans.schema import read_as

FORMAT, VERSION = "autoparallel-plan", 1


def plan_json(plan: PlanData) -> str:
    """One line per field."""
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
        version = read_as(int, fields.get("version"), "its version")
        if version <= VERSION:
            return _checked(read_as(PlanData, fields, "plan"), version)
    except ValueError as error:
        raise ValueError(f"{path} is a damaged plan: {error}.") from None
    raise ValueError(
        f"{path} has plan format version {version}, and this release reads version {VERSION}. "
        "A newer release wrote it: upgrade AutoParallel."
    )


def _checked(plan: PlanData, version: int) -> PlanData:
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    if min(plan.mesh_shape, default=0) < 1 or len(plan.axis_names) != len(plan.mesh_shape):
        raise ValueError(f"the mesh {plan.mesh_shape} with axes {plan.axis_names} cannot exist")
    if min(plan.step_time, plan.peak_memory, plan.gap, plan.bucket_nbytes, plan.memory_budget - 1) < 0:
        raise ValueError("a time or an amount of memory is negative, or the budget is zero")
    if not plan.delivered.keys() <= plan.outputs.keys():
        raise ValueError("it delivers an output that it does not have")
    moved = [(name, dataclasses.replace(plan.outputs[name], placements=to)) for name, to in plan.delivered.items()]
    for name, tensor in (*plan.parameters.items(), *plan.inputs.items(), *plan.outputs.items(), *moved):
        known = {"R", "P", *(f"S{dim}" for dim in range(len(tensor.shape)))}
        if len(tensor.placements) != len(plan.mesh_shape) or not known.issuperset(tensor.placements):
            raise ValueError(f"{name!r} of shape {tensor.shape} cannot have the placements {tensor.placements}")
    return plan
