"""The public entry points."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autoparallel.cost.cluster import PRESETS, Cluster, resolve_cluster
from autoparallel.integrations.wrappers import refuse_wrappers
from autoparallel.lower.rank import MeshRank, device_of
from autoparallel.offline import plan_offline
from autoparallel.planner import request
from autoparallel.planner.fastest import View, fastest_over_time, views_of
from autoparallel.planner.fills import Fills
from autoparallel.planner.matching import mismatch, read_plan, require_met, settings_under, stored_layouts
from autoparallel.planner.meshes import default_axis_names
from autoparallel.planner.planner import Candidate, Planner
from autoparallel.planner.randomise import random_of
from autoparallel.planner.restrictions import match_pin
from autoparallel.planner.settings import Constraints, Settings
from autoparallel.planner.workload import Workload
from autoparallel.ranks.job import MEAN, SUM, Job
from autoparallel.ranks.peers import Peers
from autoparallel.ranks.sameness import register_in_first_order, same_on_every_rank
from autoparallel.ranks.seats import find_cluster
from autoparallel.record.writing import solve_again, write_plan
from autoparallel.report.plan import Plan
from autoparallel.rules.scope import mesh_scope
from autoparallel.runtime.captures import Captures
from autoparallel.runtime.inputs import Mode, meta_constant
from autoparallel.runtime.module import parallel_module
from autoparallel.runtime.room import check_room, most_allocated_nbytes
from autoparallel.runtime.runner import Runner
from autoparallel.sharding.placements import encode
from autoparallel.state.copying import distribute_model
from autoparallel.units import parse_nbytes
from compat.capture import module_of
from compat.eager.allocator import expand_segments
from compat.eager.autocast import autocast_dtype
from compat.eager.fakes import call_without_allocating
from compat.patching import without_collecting

ClusterLike = Cluster | str | os.PathLike[str]


class AutoParallel:
    """Captures `model` on entry, collects constraints, and makes plans and parallel modules. Every rank runs it alike.

    `input_fn` returns sample inputs with global shapes: a tensor, a tuple, or `ForwardInputs`.
    `pad` has a fill value for each input in which the ranks' sizes may differ. `microbatches` splits the step over
    time, `roles` holds the mesh's axes to the usual layouts, and `outputs` names the only outputs to compute.
    With `compile`, fused kernels are priced, and the module compiles itself. `local_loss` says whether the losses
    that the ranks take on local outputs are averaged ("mean") or added ("sum").
    """

    def __init__(
        self,
        model: Any,
        input_fn: Callable[[], Any],
        mesh: DeviceMesh,
        mp_policy: Any = None,
        reshard_after_forward: bool = True,
        dynamic: bool = False,
        cost_model: Any = None,
        repeated_subgraphs: bool = True,
        *,
        cluster: ClusterLike | None = None,
        optimizer: str | None = "adam",
        recompute: str = "auto",
        time_limit: float = 60,
        pad: Mapping[str | int, float] | None = None,
        microbatches: int | str = 1,
        microbatch_statistics: bool = False,
        roles: Sequence[str | None] | None = None,
        outputs: Sequence[str | int] | None = None,
        compile: bool = False,
        local_loss: str = "mean",
    ) -> None:
        if local_loss not in (MEAN, SUM):
            raise ValueError(f'local_loss must be "mean" or "sum", not {local_loss!r}.')
        self._local_loss = local_loss
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, not {mesh!r}. To plan without one, use autoparallel.plan.")
        self._model, self._input_fn, self._mesh, self._pad = model, input_fn, mesh, pad
        self._shape = request.check_mesh_shape(mesh.shape)
        cluster = cost_model if cluster is None and cost_model != "nccl" else cluster
        self._cluster = None if cluster is None else resolve_cluster(cluster)
        self._settings = Settings(
            self._cluster or PRESETS["cpu"],  # until the ranks have met
            optimizer,
            recompute,
            time_limit,
            reshard_after_forward,
            repeated_subgraphs,
            dynamic=dynamic,
            compile=bool(compile),
            device_type=mesh.device_type,
            **request.precision(mp_policy),
            **request.timing(microbatches, roles, outputs, microbatch_statistics, self._shape),
        )
        self._constraints = Constraints()
        self._captured: Workload | None = None
        self._last_plan: Plan | None = None

    def __enter__(self) -> AutoParallel:
        self._peers, device_type = Peers(self._mesh), self._mesh.device_type
        self._settings = replace(
            self._settings,
            cluster=find_cluster(self._cluster, self._peers, self._mesh),
            autocast=autocast_dtype(device_type),
            expandable_segments=device_type != "cuda" or expand_segments(),
            held_nbytes=most_allocated_nbytes(device_of(self._mesh), self._peers),
        )
        with self._peers.together():
            self._rank = MeshRank(self._mesh, self._peers.agree)
            self._settings = replace(self._settings, can_flatten=self._rank.can_flatten)
            model = module_of(self._model)
            args, kwargs = request.split_inputs(call_without_allocating(self._input_fn))
        workload = self._capture(model, args, kwargs)
        if register_in_first_order(model, self._peers):
            workload = self._capture(model, args, kwargs)
        with self._peers.together():
            self._captured = workload
            self._fills = None if self._pad is None else Fills(self._pad, model, workload.joint)
            leaves = workload.joint.flatten_inputs(args, kwargs)
            self._mode = Mode(True, self._settings.autocast, torch.get_default_dtype())
            self.add_input_constraints([leaf.placements if isinstance(leaf, DTensor) else None for leaf in leaves])
        given = {"pad": self._pad, "outputs": self._settings.outputs, "local_loss": self._local_loss}
        self._peers.require_same(given, "arguments")
        return self

    def _capture(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Workload:
        with self._peers.together(), mesh_scope(self._shape, self._mesh.mesh_dim_names):
            workload = Workload.capture(model, args, kwargs, self._settings)
        return same_on_every_rank(workload, self._peers, self._settings)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self._peers.agree()
        else:
            self._peers.fail(error)

    @property
    def _workload(self) -> Workload:
        if self._captured is None:
            raise RuntimeError("Use AutoParallel as a context manager: `with AutoParallel(...) as autop:`.")
        return self._captured

    @property
    def gm(self) -> fx.GraphModule:
        """The captured joint graph."""
        return self._workload.joint.graph_module

    def _constrain(self, **changes: Any) -> None:
        self._constraints = replace(self._constraints, **changes)

    def add_input_constraints(self, constraints: Sequence[Any]) -> None:
        """One tuple of placements per input leaf; None for a non-tensor, or for the default."""
        found = request.leaf_constraints(constraints, self._workload.joint, self._mesh.ndim, "input")
        self._constrain(inputs=self._constraints.inputs | found)

    def add_output_constraints(self, constraints: Sequence[Any]) -> None:
        """One tuple of placements per output leaf; None for a non-tensor, or to split it as the batch is."""
        found = request.leaf_constraints(constraints, self._workload.joint, self._mesh.ndim, "output")
        self._constrain(outputs=self._constraints.outputs | found)

    def add_parameter_memory_constraint(self, low: float | None = None, high: float | None = None) -> None:
        """Bound the share of all parameter bytes that one rank holds. With no bounds: as little as the shapes allow."""
        self._constrain(parameter_share=request.check_share(low, high))

    def add_memory_budget(self, budget: int | str) -> None:
        """Bound the whole step's peak on one rank, in bytes or as text such as "70GiB"."""
        self._constrain(budget_nbytes=parse_nbytes(budget))

    def pin(self, pattern: str, placements: Sequence[Any]) -> None:
        """Fix the placements of the parameters, or else the modules' outputs, whose names match a glob."""
        match_pin(self._workload, pattern)
        earlier = {name: codes for name, codes in self._constraints.pins.items() if name != pattern}
        self._constrain(pins=earlier | {pattern: encode(placements, self._mesh.ndim, f"The pin {pattern!r}")})

    def _plan(self, choose: Callable[[list[View], Settings, Constraints], tuple[Planner, Candidate]]) -> Plan:
        workload, settings = self._workload, self._settings

        @without_collecting()
        def solve() -> Plan:
            chosen = choose(views_of(workload, self._shape, settings), settings, self._constraints)
            return write_plan(
                *chosen, self._mesh.mesh_dim_names or default_axis_names(self._shape, chosen[0].stage_axis)
            )

        self._last_plan = self._peers.from_first(solve)
        return self._last_plan

    def optimize_placement(self, verbose: bool = False) -> Plan:
        """The fastest plan found within the constraints. With `verbose`, the first rank prints it."""
        best = self._plan(fastest_over_time)
        if verbose and self._peers.is_first:
            print(best)
        return best

    def random_placement(self, seed: int = 0) -> Plan:
        """A random plan within the constraints. It computes the same numbers as any other."""
        return self._plan(functools.partial(random_of, seed=seed))

    def apply_placement(self, sharding_placement: Plan | None = None) -> nn.Module:
        """A new parallel module under a plan: by default the last one made here, or else the best."""
        return self._module_under(sharding_placement or self._last_plan or self.optimize_placement(), None)

    def _adapted(self, chosen: Plan) -> Plan:
        workload, peers = self._workload, self._peers
        with peers.together():
            if not isinstance(chosen, Plan):
                raise TypeError(f"A plan must be a Plan, not {type(chosen).__name__}.")
            difference = mismatch(chosen, workload, self._shape, self._settings)
        facts = {"the plan's digest": chosen.digest(), "its outputs' rows": chosen.delivered, "its misfit": difference}
        peers.require_same(facts, "plans")
        if not difference:
            return chosen
        stored, own = stored_layouts(chosen, workload), self._constraints
        constraints = replace(
            stored,
            inputs=own.inputs | stored.inputs,
            outputs=own.outputs | stored.outputs,
            budget_nbytes=own.budget_nbytes or stored.budget_nbytes,
        )
        adapted = peers.from_first(lambda: solve_again(chosen, workload, self._settings, constraints))
        warnings.warn(
            f"The plan was made for another graph: {difference}. Its layouts are kept, and the rest was solved again.",
            stacklevel=4,
        )
        return adapted

    def _module_under(self, given: Plan, required: Constraints | None) -> nn.Module:
        workload, peers, chosen = self._workload, self._peers, self._adapted(given)
        settings = settings_under(chosen, self._settings)
        held = {name: workload.joint.constants[name] for name in workload.joint.python.constants}
        with peers.together():
            placed = read_plan(chosen, workload, settings)
            if required is not None:
                require_met(chosen, placed, workload, settings, required)
            check_room(chosen, self._rank.device, placed.stages)
            for name in (name for name, tensor in held.items() if tensor.is_meta and not peers.is_fake):
                raise meta_constant(name)
        job = Job(
            plan=chosen,
            settings=settings,
            mesh=self._mesh,
            rank=self._rank,
            peers=peers,
            identity=peers.new_identity(),
            fills=self._fills,
            local_loss=self._local_loss,
        )
        model = distribute_model(workload.model, held.values(), job)
        captures = functools.partial(Captures, mode=self._mode, workload=workload, placed=placed)
        refuse_wrappers()
        return parallel_module(Runner(model, job, captures))


def auto_parallel(
    model: Any,
    mesh: DeviceMesh,
    sample_inputs: Any,
    out_shardings: Any = None,
    mp_policy: Any = None,
    parameter_memory_budget: tuple[float | None, float | None] | None = None,
    dynamic: bool = False,
    *,
    cluster: ClusterLike | None = None,
    optimizer: str | None = "adam",
    recompute: str = "auto",
    time_limit: float = 60,
    plan: Plan | str | os.PathLike[str] | None = None,
    memory_budget: int | str | None = None,
    pins: Mapping[str, Sequence[Any]] | None = None,
    pad: Mapping[str | int, float] | None = None,
    microbatches: int | str = 1,
    microbatch_statistics: bool = False,
    roles: Sequence[str | None] | None = None,
    outputs: Sequence[str | int] | None = None,
    compile: bool = False,
    local_loss: str = "mean",
) -> nn.Module:
    """Capture, plan and apply in one call. A DTensor among `sample_inputs` carries its placements.

    `out_shardings` mirrors the model's output, with a tuple of placements for each tensor. A `plan`, or its path,
    is applied instead of solving, and must meet the constraints that are given with it.
    """
    input_fn = sample_inputs if callable(sample_inputs) else lambda: sample_inputs
    with AutoParallel(
        model,
        input_fn,
        mesh,
        mp_policy,
        dynamic=dynamic,
        cluster=cluster,
        optimizer=optimizer,
        recompute=recompute,
        time_limit=time_limit,
        pad=pad,
        microbatches=microbatches,
        microbatch_statistics=microbatch_statistics,
        roles=roles,
        outputs=outputs,
        compile=compile,
        local_loss=local_loss,
    ) as autop:
        if out_shardings is not None:
            autop.add_output_constraints(request.flatten_placements(out_shardings, autop._workload.joint.output_tree))
        if parameter_memory_budget is not None:
            autop.add_parameter_memory_constraint(*parameter_memory_budget)
        if memory_budget is not None:
            autop.add_memory_budget(memory_budget)
        for pattern, placements in (pins or {}).items():
            autop.pin(pattern, placements)
        if plan is None:
            return autop.apply_placement()
        return autop._module_under(Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan, autop._constraints)


def plan(
    model: Any,
    sample_inputs: Any,
    mesh_shape: Sequence[int] | int = (8, 8),
    cluster: ClusterLike = "h100",
    mp_policy: Any = None,
    memory_budget: int | str | None = None,
    optimizer: str | None = "adam",
    pins: Mapping[str, Sequence[Any]] | None = None,
    recompute: str = "auto",
    time_limit: float = 60,
    *,
    microbatches: int | str = 1,
    microbatch_statistics: bool = False,
    roles: Sequence[str | None] | None = None,
    outputs: Sequence[str | int] | None = None,
    compile: bool = False,
) -> Plan:
    """Plan for any cluster, with no process group and no GPU. A plain count of devices searches the mesh shapes too."""
    settings = Settings(resolve_cluster(cluster), optimizer, recompute, time_limit, **request.precision(mp_policy))
    shape = None if isinstance(mesh_shape, int) else request.check_mesh_shape(mesh_shape)
    settings = replace(settings, **request.timing(microbatches, roles, outputs, microbatch_statistics, shape))
    settings = replace(settings, autocast=autocast_dtype(*["cuda"] * settings.for_gpu, "cpu"), compile=bool(compile))
    budget = None if memory_budget is None else parse_nbytes(memory_budget)
    inputs = call_without_allocating(sample_inputs) if callable(sample_inputs) else sample_inputs
    return plan_offline(module_of(model), *request.split_inputs(inputs), mesh_shape, settings, pins or {}, budget)
