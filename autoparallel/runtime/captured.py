"""One captured graph of the model, the conditions under which it is valid, and its programs."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from autoparallel.ir.convert import embeds_function
from autoparallel.ir.names import input_names, output_names
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ir.sharding.placements import Codes
from autoparallel.ops.registry import is_random
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.accumulation import gradient_nbytes
from autoparallel.runtime.base_program import BaseProgram
from autoparallel.runtime.inputs import Expected, Mode, sample_of
from autoparallel.runtime.outputs import Delivery
from autoparallel.runtime.program import Program
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.trimming import Trimmer
from autoparallel.schedule.placed import Placed
from autoparallel.search.matching import resize
from autoparallel.search.reach import marks_of_outputs
from autoparallel.search.workload import Workload
from compat.kernels import kernel_flags
from compat.python.watch import Watch

_MAX_WIRINGS = 64
Shapes = tuple[Shape | None, ...]


class Wiring(NamedTuple):
    """A program, and the position of each of its sources in the list of state, input leaves and constants."""

    program: BaseProgram
    delivery: Delivery
    positions: list[int]
    input_dtypes: list[tuple[int, torch.dtype | None]]
    trimmer: Trimmer | None


class Headroom(NamedTuple):
    """Whether a capture's plan is final for calls that start while `.grad` is held, and the error if none fits them."""

    is_settled: bool
    refusal: str = ""


class Match(NamedTuple):
    capture: Capture
    leaves: list[Any]
    live: list[Any]  # the model's parameters and buffers, and then the other objects that the capture needs


def shapes_of(leaves: Sequence[Any]) -> Shapes:
    return tuple(tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else None for leaf in leaves)


class Capture:
    """One captured graph with its guards and its plan.

    A dynamic capture serves all the sizes that its graph is valid for. It holds no state of the model, so copies of a
    module share it.
    """

    def __init__(
        self,
        serial: int,
        mode: Mode,
        workload: Workload,
        placed: Placed,
        plan: Plan,
        delivered: Mapping[str, Codes],
        job: Job,
    ) -> None:
        self.serial, self.mode, self.placed, self.plan, self._delivered = serial, mode, placed, plan, delivered
        self.joint, graph = workload.joint, placed.graph
        joint, names = self.joint, input_names(self.joint)
        self.guards, self._settings = workload.guards, job.settings
        nbytes = gradient_nbytes(placed)
        self.headroom = Headroom(not nbytes or plan.peak_memory + nbytes <= plan.memory_budget)
        self.also: Callable[[], Any] | None = None  # an extra guard, which returns None if it fails
        self.state = [(slot.role, slot.name) for slot in joint.inputs if slot.role in ("parameter", "buffer")]
        self.storage = {str(node.key): placed.codes(node) for node in graph.of_kind("parameter")}
        self.stored = self.state, self.storage
        self.inputs: dict[int, Expected] = {}
        for node in graph.of_kind("input"):
            at, sharding = int(node.key or 0), Sharding(node.result.shape, placed.codes(node), job.mesh)
            self.inputs[at] = Expected(names[at], sharding, (joint.input_dtypes[at], node.result.dtype))
        self._wants = [joint.input_leaves[at].requires_grad for at in self.inputs]
        self.updated_inputs = sorted(int(node.key or 0) for node in graph.of_kind("input_update"))
        self.is_random = any(is_random(node, strategies.rule) for node, strategies in placed.strategy_sets.items())
        held = joint.python.constants.keys() | joint.number_inputs.keys()
        self._made = {
            name: value.to(job.rank.device)
            for name, value in joint.constants.items()
            if name not in held and not value.is_meta
        }
        self._numbers = {name for name in held if joint.constants[name].is_meta and not joint.constants[name].ndim}
        self._output_names, self._input_names = output_names(joint), names
        self.wirings: OrderedDict[Hashable, Wiring] = OrderedDict()
        self.seen: set[Shapes] = set()  # the input shapes that this rank has passed

    def adopt(self, plan: Plan, placed: Placed) -> None:
        """Switch to a plan that has room for held gradients. Programs that are bound from now on use it."""
        if plan.digest() != self.plan.digest():
            self.wirings.clear()
        self.plan, self.placed, self.headroom = plan, placed, Headroom(True)
        self._delivered = {**self._delivered, **plan.delivered}

    def samples(self) -> list[Any]:
        """Return the capture's input leaves, with each tensor at its global shape and on `meta`."""
        shapes = {at: each.sharding.shape for at, each in self.inputs.items()}
        return [sample_of(leaf, shapes.get(at)) for at, leaf in enumerate(self.joint.input_leaves)]

    def match(self, watch: Watch, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match | None:
        if mode != self.mode:
            return None
        try:
            leaves = self.joint.flatten_inputs(args, kwargs)
        except ValueError:
            return None
        if mode.grad and [leaves[at].requires_grad for at in self.inputs] != self._wants:
            return None
        live = watch()
        return None if live is None or (self.also and self.also() is None) else Match(self, leaves, live)

    def changeable(self, match: Match) -> dict[str, torch.Tensor]:
        """Return the current values of the constants that the model holds or the call passes.

        Numbers stay on the CPU.
        """
        joint = self.joint
        values = {name: match.live[at] for name, at in joint.python.constants.items()}
        values |= {name: match.leaves[at] for name, at in joint.number_inputs.items()}
        return {
            name: value
            if torch.is_tensor(value)
            else torch.tensor(value, dtype=joint.constants[name].dtype, device="cpu")
            for name, value in values.items()
        }

    def is_number(self, name: str) -> bool:
        return name in self._numbers

    def describe(self, name: str) -> str:
        """Describe a constant from `changeable` by the name that the user knows."""
        joint, python = self.joint, self.joint.python
        if name in joint.number_inputs:
            return f"The argument {self._input_names[joint.number_inputs[name]]}"
        return f"The value of {python.wanted[python.constants[name]].name}"

    def output_name(self, node: Node) -> str:
        """Return the name that messages use for an output, given its node or that of its tangent."""
        if not node.stored:
            return self._output_names[int(node.key or 0)]
        return f"a tensor kept from {(node.leader or node).operands[0].node.module or 'the model'}"

    def constants(self, changeable: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.joint.constants | self._made | dict(changeable)

    def wiring(self, shapes: Shapes, flags: Hashable) -> Wiring | None:
        key = (shapes, flags)
        if key in self.wirings:
            self.wirings.move_to_end(key)
        return self.wirings.get(key)

    def bind(
        self, shapes: Shapes, workload: Workload, placed: Placed, programs: Programs, fed: Collection[str] = ()
    ) -> Wiring:
        """Return the wiring of a placed graph. `fed` names the constants that each call adds after the capture's."""
        joint, job, program = self.joint, programs.job, programs.get(placed, self.plan)
        keys = [*self.state, *(("input", at) for at in range(len(shapes)))]
        keys += [("constant", name) for name in (*joint.constants, *fed)]
        numbers: dict[Any, int] = {key: at for at, key in enumerate(keys)}
        positions = [numbers[node.kind, node.key] for node in program.sources]
        dtypes = [(at, node.result.dtype) for at, node in enumerate(program.sources) if node.kind == "input"]
        delivery, trimmer = Delivery(joint, program, self._delivered, self.output_name), None
        if job.fills or placed.per_rank:
            place = ((), ()) if placed.per_rank else (job.plan.mesh_shape, job.rank.coords)
            shardings = {
                int(node.key or 0): Sharding(node.operands[0].shape, ("R",) * job.mesh.ndim, job.mesh)
                for node in workload.whole.graph.of_kind("output")  # also those that are left out
            }
            trimmer = Trimmer(marks_of_outputs(workload.whole), self.inputs, shardings | delivery.shardings, *place)
        wiring = Wiring(program, delivery, positions, dtypes, trimmer)
        self.wirings[shapes, kernel_flags()] = wiring
        if len(self.wirings) > _MAX_WIRINGS:
            self.wirings.popitem(last=False)
        return wiring

    def resized(
        self, model: nn.Module, evaluate: Callable[[Any], Any], constants: dict[str, torch.Tensor]
    ) -> tuple[Workload, Placed]:
        workload = Workload(model, replace(self.joint, constants=constants), self._settings, evaluate)
        return workload, resize(self.placed, workload)


class Programs:
    """A cache in which captures that compute the same under the same plan share a program and its compiled code."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._known: weakref.WeakValueDictionary[Hashable, BaseProgram] = weakref.WeakValueDictionary()

    def get(self, placed: Placed, plan: Plan) -> BaseProgram:
        job, graph = self.job, placed.graph
        is_opaque = any(map(embeds_function, graph.nodes))
        codes = tuple(placed.codes(node) for node in graph.nodes if node.is_boundary)
        key = object() if is_opaque else (graph.fingerprint, plan.digest(), codes, kernel_flags(), placed.execution)
        if (program := self._known.get(key)) is None:
            kind = placed.execution.program_class() or Program
            program = self._known[key] = kind(placed, job.mesh, job.rank, job.settings.output_dtype, plan)
        return program
