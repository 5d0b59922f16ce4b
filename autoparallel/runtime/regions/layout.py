"""Choose the mesh of a model that is parallelized in place, and how it stores its parameters."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autoparallel import driver
from autoparallel.cost.moves import collective_cost
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import Codes, encode, for_ndim, spell
from autoparallel.ir.sharding.route import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from autoparallel.plans.report.plan import Plan
from autoparallel.plans.report.text import suggestion
from autoparallel.runtime.python.units import blocks_of
from autoparallel.runtime.regions.lean import Forms, positions_in, sources_of
from autoparallel.runtime.regions.memory import state_nbytes
from autoparallel.runtime.regions.planning import CLEARLY_FASTER, Task, solve
from autoparallel.search import request
from autoparallel.search.meshes import default_axis_names, mesh_shapes, wider_shapes
from autoparallel.search.roles import DATA, FSDP
from autoparallel.search.settings import InfeasibleError, Settings
from compat import CaptureError
from compat.eager.autocast import autocast_dtype, without_autocast
from compat.eager.fakes import call_without_allocating

_USUAL_TOKENS = 8192  # assumed per rank. They take as long at a GPU's peak rate as 4,096 do at a real rate.
# A model is replicated across nodes only if a rank's state then takes at most this fraction of the budget.
_REPLICATED_SHARE = 0.3


def axis_names(mesh: MeshShape) -> tuple[str, ...]:
    return ("dp_replicate", "dp_shard") if len(mesh) == 2 else default_axis_names(mesh)


@dataclass(frozen=True)
class Layout:
    """Chooses the mesh and the parameters' placements from the user's options. `mesh` is None if any shape will do."""

    model: nn.Module
    mesh: MeshShape | None
    devices: int
    settings: Settings
    budget_nbytes: int
    pins: Mapping[str, Sequence[Any]]

    def choose(self, plan: Plan | None) -> tuple[MeshShape, dict[str, Codes]]:
        """Return the mesh's shape and each parameter's placements: the plan's, or else those that suit any batch."""
        mesh = self.mesh or (plan.mesh_shape if plan else self._default_mesh())
        return mesh, self._planned(plan, mesh) if plan else self._default(mesh, self.settings.roles)

    def plan_for(self, sample: Any, is_fullgraph: bool) -> Plan | None:
        """Return the best plan for one rank's batch, or None if the model cannot be captured as a whole."""
        settings = replace(self.settings, autocast=autocast_dtype(self.settings.device_type))
        args, kwargs = request.split_inputs(call_without_allocating(sample) if callable(sample) else sample)
        try:
            with without_autocast(), torch.enable_grad():
                workload = driver.capture(self.model, args, kwargs, settings)
        except CaptureError:
            if is_fullgraph:
                raise
            return None
        mesh, storage = self.choose(None)
        joint, forms = workload.joint, Forms(workload, settings, is_model=True)
        leaves, left_out = joint.flatten_inputs(args, kwargs), tuple(forms.optional)
        sources = sources_of(joint, leaves, joint.python.values()(self.model) or ())
        with without_autocast():
            form = forms.unpadded(left_out, sources, torch.device("cpu"))
        # A first call that computes all outputs has a plan of its own, and shows whether this one may be widened.
        task = Task(forms, form, left_out, positions_in(x.shape for x in leaves if torch.is_tensor(x)), bool(left_out))
        usual = solve(task, mesh, axis_names(mesh), settings, storage, self.budget_nbytes)
        best = self.fastest(task, settings, usual)  # the usual layout leaves the most room for larger calls
        return best if best.total_time < CLEARLY_FASTER * usual.total_time else usual

    def fastest(self, task: Task, settings: Settings, usual: Plan) -> Plan:
        """Return the fastest plan among the layouts that replicate more, or less, than `usual` does."""
        cluster, plans, task = settings.cluster, [usual], task._replace(offloads_to_fit=bool(usual.offload))
        # Replicating more can only save waiting. Replicating less frees memory, and so may save recomputing too.
        seconds, is_leanest = usual.details["seconds"], not any("R" in x.placements for x in usual.parameters.values())
        waiting = seconds.get("waiting for collectives", 0)
        spare = usual.total_time - seconds.get("forward", 0) - seconds.get("backward", 0)
        if (waiting if is_leanest else spare) < (1 - CLEARLY_FASTER) * usual.total_time:
            return usual
        meshes = (
            [self.mesh]
            if self.mesh
            else [*mesh_shapes(self.devices, cluster)[:2], *wider_shapes(self.devices, cluster)]
        )
        for mesh in () if any(settings.roles) else meshes:
            for roles in dict.fromkeys(
                (DATA,) * count + (FSDP,) * (len(mesh) - count) for count in range(len(mesh) + 1)
            ):
                storage, is_flat = self._default(mesh, roles), len(set(roles)) < len(mesh) and not self.mesh
                if not is_flat and (mesh, storage) != (
                    usual.mesh_shape,
                    {n: x.placements for n, x in usual.parameters.items()},
                ):
                    try:
                        plans.append(solve(task, mesh, axis_names(mesh), settings, storage, self.budget_nbytes))
                    except InfeasibleError:
                        break
        return min(plans, key=lambda plan: plan.total_time)

    def _default_mesh(self) -> MeshShape:
        """Return one axis over all ranks, which leaves the most memory, unless a usual step cannot hide collectives.

        Then the weights are sharded over a few nodes and replicated over the rest, whichever communicates least.
        """
        devices, settings, cluster = self.devices, self.settings, self.settings.cluster
        node, nbytes = cluster.devices_per_node, state_nbytes(self.model.parameters(), settings)
        numel = sum(each.numel() for each in self.model.parameters())
        compute = 6 * numel * _USUAL_TOKENS / cluster.peak_flops(2)
        if self._collective_seconds((devices,)) <= compute:
            return (devices,)
        sizes = (size for size in range(max(node, 2), devices) if size % node == 0 and devices % size == 0)
        roomy = [(devices // size, size) for size in sizes if nbytes / size <= _REPLICATED_SHARE * self.budget_nbytes]
        return min([(devices,), *roomy], key=self._collective_seconds)

    def _collective_seconds(self, mesh: MeshShape) -> float:
        """Return the time of a step's gathers and reductions, if the last axis shards and any other replicates."""
        parameters, settings, count = list(self.model.parameters()), self.settings, len(blocks_of(self.model)) + 1

        def seconds(kind: str, axis: int, tensors: Sequence[Tensor], dtype: torch.dtype | None) -> float:
            latency, per_byte = collective_cost(kind, (axis,), mesh, settings.cluster)
            nbytes = sum(each.numel() * (dtype or each.dtype).itemsize for each in tensors)
            return count * latency + per_byte * nbytes / math.prod(mesh[axis + 1 :])

        trained, summed = [x for x in parameters if x.requires_grad], settings.reduce_dtype or settings.param_dtype
        total = 2 * seconds(ALL_GATHER, len(mesh) - 1, parameters, settings.param_dtype)
        total += seconds(REDUCE_SCATTER, len(mesh) - 1, trained, summed)
        return total + (seconds(ALL_REDUCE, 0, trained, summed) if len(mesh) > 1 else 0)

    def _default(self, mesh: MeshShape, roles: Sequence[str | None]) -> dict[str, Codes]:
        """Return the default placements, with the pins applied.

        They shard by rows on every axis but those for plain data parallelism: without `roles`, the first of two, as in
        FSDP2.
        """
        roles = roles or ((DATA, FSDP) if len(mesh) == 2 and mesh[1] > 1 else (FSDP,) * len(mesh))
        return {
            name: tuple("S0" if role != DATA and math.prod(each.shape[:1]) > 1 else "R" for role in roles)
            for name, each in self.model.named_parameters()
        } | self._pinned(mesh)

    def _pinned(self, mesh: MeshShape) -> dict[str, Codes]:
        """Return the placements of the pinned parameters. A pattern may leave out the leading parts of a name."""
        first_names = {parameter: name for name, parameter in self.model.named_parameters()}
        parameters, pinned = dict(self.model.named_parameters(remove_duplicate=False)), {}
        for pattern, placements in self.pins.items():
            codes = encode(placements, len(mesh), f"The pin {pattern!r}")
            found = ([x for x in parameters if fnmatch.fnmatchcase(x, glob)] for glob in (pattern, f"*.{pattern}"))
            if not (names := next(filter(None, found), None)):
                raise ValueError(f"The pin {pattern!r} matches no parameter.{suggestion(pattern, parameters)}")
            for name in names:
                what = f"{name} of shape {tuple(parameters[name].shape)}"
                if "P" in codes:
                    raise ValueError(f"{what} cannot be {spell(codes)}.")
                pinned[first_names[parameters[name]]] = for_ndim(codes, parameters[name].ndim, what)
        return pinned

    def _planned(self, plan: Plan, mesh: MeshShape) -> dict[str, Codes]:
        if plan.mesh_shape != mesh:
            raise ValueError(f"The plan is for a mesh of shape {plan.mesh_shape}, but this mesh has shape {mesh}.")
        shapes = {name: tuple(each.shape) for name, each in self.model.named_parameters()}
        planned = {name: each.shape for name, each in plan.parameters.items()}
        for name in (name for name in shapes | planned if shapes.get(name) != planned.get(name)):
            theirs, ours = planned.get(name, "absent"), shapes.get(name, "absent")
            raise ValueError(f"The plan is for another model: its {name} is {theirs}, but here it is {ours}.")
        for name, codes in self._pinned(mesh).items():
            if codes != plan.parameters[name].placements:
                raise ValueError(f"The plan does not have {name} as {spell(codes)}. Leave out the plan or the pin.")
        return {name: each.placements for name, each in plan.parameters.items()}
