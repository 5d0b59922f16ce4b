"""A module's captures. When none is valid for a call, the model is captured again, with the stored layouts kept."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autoparallel.ir.names import argument_names, input_names
from autoparallel.ir.sharding.placements import Codes
from autoparallel.plans.record.writing import solve_again
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.captured import Capture, Match, Programs, shapes_of
from autoparallel.runtime.inputs import Mode, place_inputs, sample_of
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.sameness import different_ways, same_on_every_rank
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.state.entries import State
from autoparallel.runtime.tracing import Tracer, facts_of
from autoparallel.schedule.placed import Placed
from autoparallel.search.matching import boundary, delivered, read_plan, reuse, stored_layouts
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.workload import Workload
from compat import CaptureError
from compat.capture.program_module import ProgramModule
from compat.python.redirection import foreign_tensor
from compat.python.watch import Watch
from compat.trees import Tree, flatten

_MAX_CAPTURES = 32


class Captures:
    """The captures of one module. Every rank holds the same ones in the same order, the most recently used first."""

    def __init__(self, state: State, job: Job, mode: Mode, workload: Workload, placed: Placed) -> None:
        self._state, self._job, self._count = state, job, 0
        self.tracer = Tracer(state.model, job.settings, job.plan.mesh_shape, job.mesh.mesh_dim_names)
        self.programs, self._original = Programs(job), workload.model
        self._recent: list[Capture] = []
        self._watches: dict[Capture, Watch] = {}
        self.first = self._add(mode, workload, placed, job.plan, job.plan.delivered)
        self.tracer.churn.note(facts_of(workload))
        guards = workload.guards
        if self.watch(self.first)() is None and not _stores(workload) and (relaxed := guards.for_a_copy())(state.model):
            # Its code reaches the original through a global, which the copy's guards cannot match.
            self.first.guards, self.first.also = relaxed, Watch(guards, workload.model)
            self._watches.clear()

    def __len__(self) -> int:
        return len(self._recent)

    @property
    def latest(self) -> Capture:
        return self._recent[0]

    def for_a_copy(self, state: State, job: Job) -> Captures:
        other = copy.copy(self)
        other._state, other._job, other._recent = state, job, list(self._recent)
        other.tracer = Tracer(state.model, job.settings, job.plan.mesh_shape, job.mesh.mesh_dim_names)
        other._watches = {}
        return other

    def watch(self, capture: Capture) -> Watch:
        if capture not in self._watches:
            self._watches[capture] = Watch(capture.guards, self._state.model)
        return self._watches[capture]

    def find(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match | None:
        """Return a capture that is valid for a call, or None. One that has already served these sizes is preferred."""
        found = None
        for capture in self._recent:
            if match := capture.match(self.watch(capture), mode, args, kwargs):
                if not self._job.resizes or shapes_of(match.leaves) in capture.seen:
                    return match
                found = found or match
        return found

    def note_use(self, match: Match) -> None:
        if self._job.resizes:
            match.capture.seen.add(shapes_of(match.leaves))
        if self.latest is not match.capture:
            self._recent.remove(match.capture)
            self._recent.insert(0, match.capture)

    def settle(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match:
        """Return a capture that is valid on every rank, and capture again if there is none. Every rank calls this."""
        state, job, model = self._state, self._job, self._state.model
        state.refresh()
        self._watches.clear()  # they may hold what the model no longer does
        with job.peers.together():
            leaves, tree = flatten(self.first.joint.respell(args, kwargs))
        names = argument_names(tree)
        tensors = {name: leaf for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, torch.Tensor)}
        tensors = dict(sorted(tensors.items()))  # a dict among the arguments may have another order on each rank
        wants = [mode.grad and tensor.requires_grad for tensor in (*model.parameters(), *tensors.values())]
        kinds = {name: isinstance(tensor, DTensor) for name, tensor in tensors.items()}
        in_eval = [path for path, module in model.named_modules() if not module.training]
        if not job.peers.are_alike(mode, kinds, wants, in_eval):
            raise different_ways()
        inputs = place_inputs(tensors, {each.name: each for each in self.first.inputs.values()}, job)
        samples = [
            sample_of(leaf, inputs[name].shape if name in inputs else None)
            for name, leaf in zip(names, leaves, strict=True)
        ]
        storage = state.storage()
        holding = [
            capture.serial
            for capture in self._recent
            if capture.storage == storage
            and (match := capture.match(self.watch(capture), mode, *tree.unflatten(samples)))
            if capture.joint.sizes(match.leaves)
        ]
        everywhere = set(holding).intersection(*job.peers.gather(holding))
        capture = next((each for each in self._recent if each.serial in everywhere), None)
        capture = capture or self._capture(mode, tree, samples, inputs, storage)
        with job.peers.together():
            live = capture.joint.python.values()(model)
            if live is None:
                raise RuntimeError("Something that forward uses changes each time that it is read.")
        return Match(capture, capture.joint.flatten_inputs(args, kwargs), live)

    def _add(self, mode: Mode, workload: Workload, placed: Placed, plan: Plan, later: Mapping[str, Codes]) -> Capture:
        with self._job.peers.together():
            capture = Capture(self._count + 1, mode, workload, placed, plan, later, self._job)
            sizes = {at: each.sharding.shape for at, each in capture.inputs.items()}
            capture.bind(
                tuple(map(sizes.get, range(len(workload.joint.input_leaves)))), workload, placed, self.programs
            )
        self._count += 1
        self._recent = [capture, *self._recent[: _MAX_CAPTURES - 1]]
        return capture

    def _capture(
        self, mode: Mode, tree: Tree, samples: list[Any], inputs: Mapping[str, Sharding], storage: dict[str, Codes]
    ) -> Capture:
        job, mesh = self._job, tuple(self._job.mesh.shape)
        settings = replace(job.settings, autocast=mode.autocast)
        with job.peers.together():
            _refuse_baked_mode(self._state.model, self.first)
            workload = self._trace_plainly(mode, tree, samples, inputs)
            _refuse_foreign_state(self._original, workload)
            workload = self.tracer.with_varying(workload, mode, tree, samples)
        workload = same_on_every_rank(workload, job.peers, settings)
        self.tracer.churn.warn()
        leaves = {name: at for at, name in enumerate(input_names(workload.joint))}
        by_leaf = {leaves[name]: sharding.codes for name, sharding in inputs.items()}
        constraints = replace(stored_layouts(job.plan, workload), inputs=by_leaf, parameters=storage)
        if any(each.shape[:1] == (1,) and "S0" in each.codes for each in inputs.values()):
            # A single row cannot be followed to the outputs, so those that would be fetched later keep their rows too.
            later = {name: node for name, node in boundary(workload, "output").items() if name in job.plan.delivered}
            kept = {int(node.key or 0): job.plan.delivered[name] for name, node in later.items()}
            constraints = replace(constraints, outputs=constraints.outputs | kept)
        for old in (*self._recent, self.first):
            if placed := reuse(old.placed, workload, constraints):
                capture = self._add(mode, workload, placed, old.plan, delivered(workload, mesh, constraints))
                capture.headroom = old.headroom
                return capture
        plan, placed = plan_again(job.plan, workload, settings, constraints, job.peers)
        return self._add(mode, workload, placed, plan, plan.delivered)

    def _trace_plainly(self, mode: Mode, tree: Tree, samples: list[Any], inputs: Mapping[str, Sharding]) -> Workload:
        try:
            return self.tracer.trace(mode, tree, samples)
        except CaptureError as error:
            given = {name: sharding.shape for name, sharding in inputs.items()}
            planned = {name: tensor.shape for name, tensor in self._job.plan.inputs.items()}
            if given.items() <= planned.items():
                raise
            raise ValueError(f"The model, planned for {planned}, fails on the shapes {given}. {error}") from error


def plan_again(
    like: Plan, workload: Workload, settings: Settings, constraints: Constraints, peers: Peers
) -> tuple[Plan, Placed]:
    """Return a plan that is close to `like` for a graph, and that graph placed by it. The first rank solves for all."""
    plan = peers.from_first(lambda: solve_again(like, workload, settings, constraints))
    with peers.together():
        return plan, read_plan(plan, workload, settings)


def _stores(workload: Workload) -> bool:
    python = workload.joint.python
    return bool(python.forward.indices or python.backward.indices)


def _refuse_foreign_state(original: nn.Module, later: Workload) -> None:
    used = set(map(id, later.joint.constants.values()))
    for name, tensor in (*original.named_parameters(), *original.named_buffers()):
        if id(tensor) in used:
            raise foreign_tensor(name)


def _refuse_baked_mode(model: nn.Module, first: Capture) -> None:
    """Raise if an exported program is in eval mode, but dropout or BatchNorm shows that its mode is baked in."""
    is_in_eval = isinstance(model, ProgramModule) and not all(module.training for module in model.modules())
    if is_in_eval and (first.is_random or first.placed.graph.of_kind("buffer_update")):
        raise ValueError(
            "An ExportedProgram keeps the mode that it was exported in, and this one draws random numbers or "
            "updates buffers, so it has no eval mode. Parallelize the nn.Module, or export it in eval mode."
        )
