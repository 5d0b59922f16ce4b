"""A module's programs: one per mode and set of sizes, each built on first use with the stored layouts pinned."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autoparallel.ir.layout import Shape
from autoparallel.ir.names import input_names, output_names
from autoparallel.ir.plan import Plan
from autoparallel.lower.placed import Placed
from autoparallel.lower.rank import MeshRank
from autoparallel.lower.seeding import is_random
from autoparallel.planner.planner import Planner
from autoparallel.planner.plans import read_plan, resize, write_plan
from autoparallel.planner.settings import Constraints, Settings
from autoparallel.planner.workload import Workload
from autoparallel.rules.scope import mesh_scope
from autoparallel.runtime.peers import Peers
from autoparallel.runtime.program import Program
from autoparallel.runtime.replica import copy_model
from autoparallel.runtime.shards import from_first_rank
from autoparallel.runtime.state import State
from compat import CaptureError, JointGraph
from compat.kernels import kernel_flags
from compat.program import ProgramModule

_MAX_PROGRAMS = 64
_AUTOCAST_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Mode(NamedTuple):
    """All that selects a graph. It holds only numbers, so that it has the same hash on every rank."""

    flags: tuple[bool, ...]  # which modules train, and which parameters and inputs get gradients
    autocast_number: int

    @property
    def autocast(self) -> torch.dtype | None:
        return _AUTOCAST_DTYPES[self.autocast_number]


@dataclass(frozen=True)
class Capture:
    """One mode's graph and plan. A dynamic capture serves all the sizes that its guards allow."""

    joint: JointGraph
    placed: Placed
    plan: Plan
    constants: list[torch.Tensor]


@dataclass(frozen=True)
class Binding:
    """A program, and where it finds its sources among the state, the call's leaves and the constants, in that order."""

    capture: Capture
    program: Program
    positions: list[int]
    input_dtypes: list[tuple[int, torch.dtype | None]]
    updated_inputs: frozenset[int]  # the leaves that forward changes


def mode_of(modules: Sequence[nn.Module], tensors: Sequence[Any], grad: bool, autocast: torch.dtype | None) -> Mode:
    wanted = [getattr(tensor, "requires_grad", False) for tensor in tensors] if grad else []
    return Mode((*[module.training for module in modules], *wanted), _AUTOCAST_DTYPES.index(autocast))


def shapes_of(leaves: Sequence[Any]) -> tuple[Shape | None, ...]:
    return tuple(tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else None for leaf in leaves)


class Programs:
    def __init__(self, model: nn.Module, plan: Plan, settings: Settings, mesh: DeviceMesh, peers: Peers) -> None:
        self.model, self.plan, self.settings, self.mesh, self.peers = model, plan, settings, mesh, peers
        self.rank = MeshRank(mesh)
        self.state = State(model, self.rank.device)
        self.random_modes: set[Mode] = set()
        self.updated_inputs: frozenset[int] = frozenset()  # by any program
        self._captures: dict[Mode, list[Capture]] = {}
        self._programs: OrderedDict[Hashable, Binding] = OrderedDict()

    def with_own_state(self) -> Programs:
        """For a copy of the parameters and buffers. Programs hold none of those, so they are shared."""
        other = copy.copy(self)
        other.model = copy_model(self.model, {id(e.tensor): e.holding(e.shard.clone()) for e in self.state.entries})
        other.state = State(other.model, self.rank.device)
        other.state.unfilled = set(self.state.unfilled)
        return other

    def add(self, mode: Mode, shapes: Hashable, joint: JointGraph, placed: Placed, plan: Plan) -> None:
        with self.peers.together():
            for name, tensor in joint.constants.items():
                if tensor.is_meta and not self.peers.is_fake:
                    raise ValueError(
                        f"The model's tensor {name} is on the meta device and is no parameter or buffer, so nothing "
                        "can give it values. Register it as a buffer, or create it on the CPU."
                    )
        constants = [from_first_rank(tensor, self.rank) for tensor in joint.constants.values()]
        capture = Capture(joint, placed, plan, constants)
        self._bind(mode, shapes, capture, lambda: placed)
        self._captures.setdefault(mode, []).append(capture)

    def _bind(self, mode: Mode, shapes: Hashable, capture: Capture, place: Callable[[], Placed]) -> None:
        with self.peers.together():
            program = Program(place(), self.mesh, self.rank, self.settings.output_dtype, capture.plan)
        keys = [
            *(("parameter" if entry.is_parameter else "buffer", entry.name) for entry in self.state.entries),
            *(("input", at) for at in range(len(capture.joint.input_leaves))),
            *(("constant", name) for name in capture.joint.constants),
        ]
        numbers: dict[Any, int] = {key: at for at, key in enumerate(keys)}
        positions = [numbers[node.kind, node.key] for node in program.sources]
        dtypes = [(at, node.result.dtype) for at, node in enumerate(program.sources) if node.kind == "input"]
        updated = frozenset(int(node.key or 0) for node in program.sinks if node.kind == "input_update")
        self._programs[mode, shapes, kernel_flags()] = Binding(capture, program, positions, dtypes, updated)
        self.updated_inputs |= updated
        if program.is_random:
            self.random_modes.add(mode)

    def get(self, mode: Mode, shapes: tuple[Shape | None, ...], leaves: Sequence[Any]) -> Binding:
        key = (mode, shapes, kernel_flags())
        if key not in self._programs:
            samples = [
                leaf
                if shape is None
                else torch.empty(shape, dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad)
                for leaf, shape in zip(leaves, shapes, strict=True)
            ]
            if not self._resize(mode, shapes, samples):
                self._capture(mode, shapes, samples)
            if len(self._programs) > _MAX_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def _resize(self, mode: Mode, shapes: Hashable, samples: Sequence[Any]) -> bool:
        capture = next((each for each in self._captures.get(mode, ()) if each.joint.sizes(samples)), None)
        if capture:
            joint, placed = capture.joint, capture.placed
            self._bind(mode, shapes, capture, lambda: resize(placed, Workload(self.model, joint, joint.sizes(samples))))
        return capture is not None

    def _capture(self, mode: Mode, shapes: Hashable, samples: Sequence[Any]) -> None:
        first, plan, mesh = next(iter(self._captures.values()))[0], self.plan, tuple(self.mesh.shape)
        settings = replace(self.settings, autocast=mode.autocast)
        with self.peers.together(), mesh_scope(mesh, self.mesh.mesh_dim_names):
            _refuse_baked_mode(self.model, first)
            args, kwargs = first.joint.input_tree.unflatten(samples)
            try:
                workload = Workload.capture(self.model, args, kwargs, settings, torch.is_grad_enabled())
            except CaptureError as error:
                given = {name: tuple(samples[input_names(first.joint).index(name)].shape) for name in plan.inputs}
                planned = {name: tensor.shape for name, tensor in plan.inputs.items()}
                if given == planned:
                    raise
                raise ValueError(f"The model, planned for {planned}, fails on the shapes {given}. {error}") from error
            _refuse_foreign_parameters(first.joint, workload.joint)

        def solve() -> Plan:
            inputs, outputs = input_names(workload.joint), output_names(workload.joint)
            constraints = Constraints(
                inputs={inputs.index(name): tensor.placements for name, tensor in plan.inputs.items()},
                outputs={at: plan.outputs[name].placements for at, name in enumerate(outputs) if name in plan.outputs},
                parameters={name: tensor.placements for name, tensor in plan.parameters.items()},
                budget_nbytes=plan.memory_budget,
            )
            planner = Planner(workload, mesh, settings, constraints)
            return write_plan(planner, planner.best(), plan.axis_names)

        solved = self.peers.from_first(solve)
        with self.peers.together():
            placed = read_plan(solved, workload, mesh, settings)
        self.add(mode, shapes, workload.joint, placed, solved)


def _refuse_foreign_parameters(first: JointGraph, later: JointGraph) -> None:
    counts = [sum(isinstance(tensor, nn.Parameter) for tensor in joint.constants.values()) for joint in (first, later)]
    if counts[1] > counts[0]:
        raise ValueError(
            "The model reaches its parameters through a closure or a global, so its parallel copy cannot change mode: "
            "it would use the original's weights. Reach them through `self` in forward."
        )


def _refuse_baked_mode(model: nn.Module, first: Capture) -> None:
    """Dropout and BatchNorm show that an exported graph is of one mode, which it can no longer leave."""
    if isinstance(model, ProgramModule) and not all(module.training for module in model.modules()):
        menus = first.placed.menus
        if any(node.kind == "buffer_update" or is_random(node, menu.rule) for node, menu in menus.items()):
            raise ValueError(
                "An ExportedProgram keeps the mode that it was exported in, and this one draws random numbers or "
                "updates buffers, so it has no eval mode. Parallelize the nn.Module, or export it in eval mode."
            )
