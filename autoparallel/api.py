"""The public entry points."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Unpack

import torch
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autoparallel import driver
from autoparallel.cost.cluster import PRESETS, Cluster, resolve_cluster
from autoparallel.integrations.quantized.layers import with_packed_layers
from autoparallel.integrations.wrappers import refuse_wrappers
from autoparallel.ir.sharding.placements import encode
from autoparallel.offline import plan_offline
from autoparallel.ops.scope import mesh_scope
from autoparallel.options import DEFAULTS, PlanOptions, takes_options
from autoparallel.plans.record.writing import solve_again
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.captures import Captures
from autoparallel.runtime.inputs import Mode, meta_constant
from autoparallel.runtime.module import parallel_module
from autoparallel.runtime.ranks.job import MEAN, SUM, Job, find_cluster
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.sameness import register_in_first_order, same_on_every_rank
from autoparallel.runtime.room import check_room, most_allocated_nbytes
from autoparallel.runtime.runner import Runner
from autoparallel.runtime.state.copying import distribute_model
from autoparallel.schedule.lower.rank import MeshRank, device_of
from autoparallel.search import request
from autoparallel.search.fastest import views_of
from autoparallel.search.fills import Fills
from autoparallel.search.matching import mismatch, read_plan, require_met, settings_under, stored_layouts
from autoparallel.search.restrictions import match_pin
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.workload import Workload
from autoparallel.units import parse_nbytes
from compat.capture import module_of
from compat.eager.allocator import expand_segments
from compat.eager.autocast import autocast_dtype
from compat.eager.fakes import call_without_allocating

ClusterLike = Cluster | str | os.PathLike[str]


@takes_options
class AutoParallel:
    """Capture a model, collect constraints, and make plans and parallel modules. Every rank makes the same calls.

    It is a context manager, and captures the model on entry. `auto_parallel` does all its steps in one call.

    Args:
        model: An `nn.Module` with real weights or on `meta`, or an `ExportedProgram`. It is left as it is.
        input_fn: Returns sample inputs with global shapes: a tensor, a tuple, or `ForwardInputs`.
        mesh: The devices.
        mp_policy: An FSDP `MixedPrecisionPolicy`, with the dtypes to compute and to reduce in.
        reshard_after_forward: Whether backward may gather a weight again, so that forward can free it.
        dynamic: Whether one capture serves all sizes of the inputs.
        cost_model: Another name for `cluster`, for programs that were written for meta-pytorch/autoparallel.
        repeated_subgraphs: Whether the copies of a block make the same choices, which keeps the search quick.
        cluster: The hardware to price for: a preset's name, a TOML file or a `Cluster`. By default it is detected.
        pad: A fill value for each input in which the ranks' sizes may differ, by name or position.
        local_loss: Whether the losses that the ranks take on local outputs are averaged ("mean") or added ("sum").
        **options: The keywords of `PlanOptions`.

    Raises:
        CaptureError: On entry, if the model cannot be captured as one graph. `parallelize` trains such a model.
        ValueError: If an argument is invalid, or the ranks differ in their models or arguments.

    Example:
        >>> with AutoParallel(model, lambda: sample, mesh) as autop:
        ...     autop.add_memory_budget("70GiB")
        ...     module = autop.apply_placement(autop.optimize_placement())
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
        pad: Mapping[str | int, float] | None = None,
        local_loss: str = "mean",
        **options: Unpack[PlanOptions],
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
        self._settings = request.settings_for(
            options,
            mp_policy,
            self._shape,
            cluster=self._cluster or PRESETS["cpu"],  # until the ranks have found their cluster
            reshard_after_forward=reshard_after_forward,
            tie_blocks=repeated_subgraphs,
            dynamic=dynamic,
            device_type=mesh.device_type,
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
            model = with_packed_layers(module_of(self._model), device_type)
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
        given: dict[str, Any] = {"pad": self._pad, "outputs": self._settings.outputs, "local_loss": self._local_loss}
        given |= {"rewrites": not self._settings.without, "float8": self._settings.float8}
        self._peers.require_same(given, "arguments")
        return self

    def _capture(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Workload:
        with self._peers.together(), mesh_scope(self._shape, self._mesh.mesh_dim_names):
            workload = driver.capture(model, args, kwargs, self._settings)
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
        """The captured joint graph of forward and backward, as an `fx.GraphModule`.

        Raises:
            RuntimeError: If the `with` block has not been entered.

        Example:
            >>> autop.gm.print_readable()
        """
        return self._workload.joint.graph_module

    def _constrain(self, **changes: Any) -> None:
        self._constraints = replace(self._constraints, **changes)

    def add_input_constraints(self, constraints: Sequence[Any]) -> None:
        """Fix the placements in which the module takes its inputs.

        Args:
            constraints: One tuple of placements for each leaf of the inputs. None stands for a non-tensor, or leaves a
                tensor as it is: by default it is split by batch over the first mesh axis.

        Raises:
            ValueError: If the entries do not match the inputs or the mesh.

        Example:
            >>> autop.add_input_constraints([(Shard(0), Replicate())])
        """
        found = request.leaf_constraints(constraints, self._workload.joint, self._mesh.ndim, "input")
        self._constrain(inputs=self._constraints.inputs | found)

    def add_output_constraints(self, constraints: Sequence[Any]) -> None:
        """Fix the placements in which the module returns its outputs.

        Args:
            constraints: One tuple of placements for each leaf of the output. None stands for a non-tensor, or leaves a
                tensor as it is: by default it is split as the batch is.

        Raises:
            ValueError: If the entries do not match the outputs or the mesh.

        Example:
            >>> autop.add_output_constraints([(Shard(0), Replicate())])
        """
        found = request.leaf_constraints(constraints, self._workload.joint, self._mesh.ndim, "output")
        self._constrain(outputs=self._constraints.outputs | found)

    def add_parameter_memory_constraint(self, low: float | None = None, high: float | None = None) -> None:
        """Bound the fraction of all parameter bytes that one rank holds.

        With no bounds, the parameters are sharded as much as their shapes allow.

        Args:
            low: The smallest fraction that a rank may hold.
            high: The largest fraction that a rank may hold.

        Raises:
            ValueError: If the bounds are invalid.

        Example:
            >>> autop.add_parameter_memory_constraint(high=0.25)
        """
        self._constrain(parameter_share=request.check_share(low, high))

    def add_memory_budget(self, budget: int | str) -> None:
        """Bound the peak memory of a whole training step on one rank.

        Without this call, the budget is what the device has room for.

        Args:
            budget: A number of bytes, or text. "70GiB" and "70g" count in powers of 1024, and "70 GB" in powers of
                1000.

        Raises:
            ValueError: If `budget` is not a positive amount of memory.

        Example:
            >>> autop.add_memory_budget("70GiB")
        """
        self._constrain(budget_nbytes=parse_nbytes(budget))

    def pin(self, pattern: str, placements: Sequence[Any]) -> None:
        """Fix the placements of the parameters, or else of the modules' outputs, whose names match a glob.

        A later pin overrides an earlier one.

        Args:
            pattern: A glob, which may leave out the leading parts of a name. If it matches no parameter, it applies to
                the first output of each module that it matches.
            placements: One placement for each mesh axis.

        Raises:
            ValueError: If nothing matches the pattern, or the placements do not suit the mesh.

        Example:
            >>> autop.pin("mlp.up_proj.weight", (Shard(1), Shard(0)))
        """
        match_pin(self._workload, pattern)
        earlier = {name: codes for name, codes in self._constraints.pins.items() if name != pattern}
        self._constrain(pins=earlier | {pattern: encode(placements, self._mesh.ndim, f"The pin {pattern!r}")})

    def _plan(self, seed: int | None = None) -> Plan:
        captured, asked = self._workload, self._settings

        def solve(settings: Settings) -> Plan:
            workload = (
                captured if settings.float8 == asked.float8 else Workload(captured.model, captured.joint, settings)
            )
            views = views_of(workload, self._shape, settings)
            return driver.solve(views, settings, self._constraints, self._mesh.mesh_dim_names, seed)

        self._last_plan = self._peers.from_first(
            lambda: driver.with_or_without_float8(solve, asked) if seed is None else solve(asked)
        )
        return self._last_plan

    def optimize_placement(self, verbose: bool = False) -> Plan:
        """Search for the fastest plan that meets the constraints. The first rank solves, and all get the plan.

        Args:
            verbose: Whether the first rank prints the plan.

        Returns:
            The fastest plan that was found within `time_limit`.

        Raises:
            InfeasibleError: If no plan meets the constraints.
            TimeoutError: If no plan that fits was found within `time_limit`, though one may exist.

        Example:
            >>> plan = autop.optimize_placement(verbose=True)
        """
        best = self._plan()
        if verbose and self._peers.is_first:
            print(best)
        return best

    def random_placement(self, seed: int = 0) -> Plan:
        """Draw a random plan that meets the constraints. It computes the same numbers as any other plan.

        Args:
            seed: The seed of the random choices.

        Returns:
            A plan with random sharding and recomputation, and with random microbatches and pipeline stages where the
            options allow them.

        Raises:
            InfeasibleError: If no plan meets the constraints.

        Example:
            >>> module = autop.apply_placement(autop.random_placement(seed=1))
        """
        return self._plan(seed)

    def apply_placement(self, sharding_placement: Plan | None = None) -> nn.Module:
        """Build a new parallel module that runs a plan.

        Args:
            sharding_placement: The plan. The default is the last one that this object made, or else the result of
                `optimize_placement`. A plan for another graph keeps its layouts, and the rest is solved again with a
                warning.

        Returns:
            An independent copy of the model, whose parameters and buffers are DTensors.

        Raises:
            TypeError: If `sharding_placement` is not a `Plan`.
            ValueError: If the ranks pass different plans.
            InfeasibleError: If a plan has to be solved for, and none meets the constraints.

        Example:
            >>> module = autop.apply_placement(autop.optimize_placement())
        """
        return self._module_under(sharding_placement or self._last_plan or self.optimize_placement(), None)

    def _adapted(self, chosen: Plan, workload: Workload, settings: Settings) -> Plan:
        peers = self._peers
        with peers.together():
            difference = mismatch(chosen, workload, self._shape, settings)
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
        adapted = peers.from_first(lambda: solve_again(chosen, workload, settings, constraints))
        warnings.warn(
            f"The plan was made for another graph: {difference}. Its layouts are kept, and the rest was solved again.",
            stacklevel=4,
        )
        return adapted

    def _module_under(self, given: Plan, required: Constraints | None) -> nn.Module:
        workload, peers = self._workload, self._peers
        with peers.together():
            if not isinstance(given, Plan):
                raise TypeError(f"A plan must be a Plan, not {type(given).__name__}.")
            settings = settings_under(given, self._settings)
            if settings.without != self._settings.without or settings.float8_shapes is not None:
                workload = Workload(workload.model, workload.joint, settings)
        chosen = self._adapted(given, workload, settings)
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


@takes_options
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
    plan: Plan | str | os.PathLike[str] | None = None,
    memory_budget: int | str | None = None,
    pins: Mapping[str, Sequence[Any]] | None = None,
    pad: Mapping[str | int, float] | None = None,
    local_loss: str = "mean",
    **options: Unpack[PlanOptions],
) -> nn.Module:
    """Return a copy of a model that trains on a mesh with the numbers of one process. Every rank calls this.

    The whole model is captured as one graph over the global batch, so a plan may split any of its ops.

    Args:
        model: An `nn.Module` with real weights or on `meta`, or an `ExportedProgram`. It is left as it is.
        mesh: The devices.
        sample_inputs: One global batch, as a tensor, a tuple or `ForwardInputs`, or a function that returns one. A
            DTensor among them carries its placements, and the others are split by rows.
        out_shardings: A structure like the model's output, with a tuple of placements for each tensor.
        mp_policy: An FSDP `MixedPrecisionPolicy`, with the dtypes to compute and to reduce in.
        parameter_memory_budget: The least and the greatest share of all parameter bytes that one rank may hold.
        dynamic: Whether one capture serves all sizes of the inputs.
        cluster: The hardware to price for: a preset's name, a TOML file or a `Cluster`. By default it is detected.
        plan: A `Plan` or its file, to apply instead of solving. It must meet the constraints that come with it.
        memory_budget: The most that all live tensors on one device may take, in bytes or as text such as "70GiB".
        pins: Placements for the parameters, or else the modules' outputs, whose names match a glob.
        pad: A fill value for each input in which the ranks' sizes may differ, by name or position.
        local_loss: Whether the losses that the ranks take on local outputs are averaged ("mean") or added ("sum").
        **options: The keywords of `PlanOptions`.

    Returns:
        A module of the model's class, whose parameters are DTensors.

    Raises:
        CaptureError: If the model cannot be captured as one graph. `parallelize` trains such a model.
        InfeasibleError: If no plan meets the constraints.
        ValueError: If an argument is invalid, or the ranks differ in their models or arguments.

    Example:
        >>> module = autoparallel.auto_parallel(model, mesh, global_batch)
        >>> module(own_rows).square().mean().backward()
    """
    input_fn = sample_inputs if callable(sample_inputs) else lambda: sample_inputs
    with AutoParallel(
        model, input_fn, mesh, mp_policy, dynamic=dynamic, cluster=cluster, pad=pad, local_loss=local_loss, **options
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


@takes_options
def plan(
    model: Any,
    sample_inputs: Any,
    mesh_shape: Sequence[int] | int = (8, 8),
    cluster: ClusterLike = "h100",
    mp_policy: Any = None,
    memory_budget: int | str | None = None,
    optimizer: str | None = DEFAULTS["optimizer"],
    pins: Mapping[str, Sequence[Any]] | None = None,
    recompute: str = DEFAULTS["recompute"],
    time_limit: float = DEFAULTS["time_limit"],
    **options: Any,
) -> Plan:
    """Find the fastest plan for any cluster, with no process group and no GPU.

    Args:
        model: An `nn.Module` with real weights or on `meta`, or an `ExportedProgram`.
        sample_inputs: One global batch, as a tensor, a tuple or `ForwardInputs`, or a function that returns one.
        mesh_shape: The mesh's shape. Given a plain count of devices, it searches the shapes too.
        cluster: The hardware to price for: a preset's name, a TOML file or a `Cluster`.
        mp_policy: An FSDP `MixedPrecisionPolicy`, with the dtypes to compute and to reduce in.
        memory_budget: The most that all live tensors on one device may take, in bytes or as text such as "70GiB".
        pins: Placements for the parameters, or else the modules' outputs, whose names match a glob.
        **options: The keywords of `PlanOptions`.

    Returns:
        The plan, with its predicted time and memory. `auto_parallel(..., plan=plan)` applies it.

    Raises:
        CaptureError: If the model cannot be captured as one graph.
        InfeasibleError: If no plan meets the constraints.

    Example:
        >>> print(autoparallel.plan(model, global_batch, 64, "h100", memory_budget="70GiB"))
    """
    options |= {"optimizer": optimizer, "recompute": recompute, "time_limit": time_limit}
    shape = None if isinstance(mesh_shape, int) else request.check_mesh_shape(mesh_shape)
    settings = request.settings_for(options, mp_policy, shape, cluster=resolve_cluster(cluster))
    settings = replace(settings, autocast=autocast_dtype(*["cuda"] * settings.for_gpu, "cpu"))
    budget = None if memory_budget is None else parse_nbytes(memory_budget)
    inputs = call_without_allocating(sample_inputs) if callable(sample_inputs) else sample_inputs
    packed = with_packed_layers(module_of(model), "cuda" if settings.for_gpu else "cpu")
    args, kwargs = request.split_inputs(inputs)
    return driver.with_or_without_float8(
        lambda own: plan_offline(packed, args, kwargs, mesh_shape, own, pins or {}, budget), settings
    )
