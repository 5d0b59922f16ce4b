"""The graphs that one rank has captured of a region, each for some sizes and some state of the model's Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoparallel.ir.names import input_names
from autoparallel.passes.unpadding.selection import Selection
from autoparallel.passes.weightless import Sources
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.captured import Capture, Wiring, shapes_of
from autoparallel.runtime.inputs import Mode, check_updates, sample_of
from autoparallel.runtime.padding import Padded
from autoparallel.runtime.proofs import Prover, Shapes
from autoparallel.runtime.regions.buckets import Buckets, Given
from autoparallel.runtime.regions.fills import proposed_fills
from autoparallel.runtime.regions.lean import Form, Forms, sources_of
from autoparallel.runtime.tracing import Tracer
from autoparallel.search.workload import Workload
from compat import CaptureError
from compat.capture.unseen import check_arguments, needs_checks
from compat.kernels import kernel_flags
from compat.python.watch import Watch
from compat.trees import flatten

_MAX_GRAPHS = 48
# A capture takes as long as many steps. So a region goes back to Python once it has needed this many that no size
# bucket explains, and one more for every so many calls. Calls without gradients gain less from a plan.
_PATIENCE, _CALLS_PER_CAPTURE = {True: 6, False: 3}, 64


@dataclasses.dataclass(eq=False)
class Graph:
    """One graph that this rank has captured. It is lowered under the plan that the ranks share."""

    mode: Mode
    workload: Workload
    watch: Watch
    flags: Any
    forms: Forms
    plan: Plan | None = None
    form: Form | None = None
    capture: Capture | None = None
    wiring: Wiring | None = None
    signature: int = 0  # of its collectives
    moving_signature: int = 0  # of those and of the ops that move rows


class Found(NamedTuple):
    """A graph that serves a call. `live` is what it reads of the model."""

    graph: Graph
    padded: Padded
    leaves: list[Any]
    live: list[Any]
    tokens: Selection | None = None

    @property
    def sources(self) -> Sources:
        return sources_of(self.graph.workload.joint, self.leaves, self.live)

    def selected(self, form: Form | None, device: torch.device) -> Found:
        """Return the call with the tokens that a form of its graph needs, if that runs on lists of them."""
        unpadding = form and form.unpadding
        return self._replace(tokens=Selection(unpadding, self.sources, device) if unpadding else None)


class Graphs:
    """This rank's captures of one region. Its methods start no collective.

    If it `is_patient`, it captures as often as the calls need, and never gives up for that reason. `is_model` says
    that the region is the whole model.
    """

    def __init__(
        self, module: nn.Module, tracer: Tracer, device: torch.device, is_patient: bool, is_model: bool
    ) -> None:
        self._is_model = is_model
        self._module, self._tracer, self._device, self._is_patient = module, tracer, device, is_patient
        self.buckets = Buckets(Prover(module, proposed_fills, tracer.for_proof))
        self.recent: list[Graph] = []
        self.count = 0
        self._surprises = dict.fromkeys(_PATIENCE, 0)

    def find(self, given: Given, largest_numel: int = 0) -> Found | None:
        padded = self.buckets.to_captured(given, largest_numel)
        return padded and self._serving(given, padded)

    def _serving(self, given: Given, padded: Padded) -> Found | None:
        mode, flags = given.mode, kernel_flags()
        for graph in (graph for graph in self.recent if graph.mode == mode and graph.flags == flags):
            joint = graph.workload.joint
            try:
                leaves = joint.flatten_inputs(padded.args, padded.kwargs)
            except ValueError:
                continue
            if _describe(leaves, mode) != _describe(joint.input_leaves, mode, joint.input_dtypes):
                continue
            if (live := graph.watch()) is None or self._unseen(graph, given):
                continue
            if (
                graph.wiring
                and graph.wiring.trimmer
                and self.buckets.learns(graph.wiring.trimmer.uncut(padded), padded)
            ):
                return None
            self.recent.insert(0, self.recent.pop(self.recent.index(graph)))
            return Found(graph, padded, leaves, live)
        return None

    def capture(self, given: Given, largest: Shapes, calls: int, sharded: Container[int]) -> Found | str:
        """Return a graph for this call, in the `largest` rank's size bucket if it can be, or else why there is none.

        `calls` is how many the region has run, and `sharded` has the ids of all the model's parameters.
        """
        if failure := self._unfit_input(given):
            return failure
        padded = self.buckets.to_new(given, largest)
        if found := self._serving(given, padded):
            return found
        leaves, tree = flatten((tuple(padded.args), dict(padded.kwargs)))
        if failure := self._churn(given.mode, leaves, calls):
            return failure
        try:
            workload = self._tracer.capture(given.mode, tree, list(map(sample_of, leaves, shapes_of(leaves))))
        except CaptureError as error:
            return error.cause
        self.count += 1
        forms, joint = Forms(workload, self._tracer.settings, self._is_model), workload.joint
        graph = Graph(given.mode, workload, Watch(workload.guards, self._module), kernel_flags(), forms)
        if (live := joint.python.values()(self._module)) is None:
            return "Something that forward uses changes each time that it is read."
        own = set(map(id, self._module.parameters()))
        if any(id(each) in sharded and id(each) not in own for each in joint.constants.values()):
            return "It reads a parameter of another module."
        leaves = joint.flatten_inputs(padded.args, padded.kwargs)
        if failure := self._unseen(graph, given) or _unseen_update(workload, leaves, padded):
            return failure
        self.recent = [graph, *self.recent[: _MAX_GRAPHS - 1]]
        self.buckets.note_capture(given, padded)
        return Found(graph, padded, leaves, live)

    def forget(self, grad: bool) -> None:
        self.recent = [graph for graph in self.recent if graph.mode.grad != grad]

    def _unfit_input(self, given: Given) -> str:
        for tensor in (leaf for leaf in given.leaves.values() if torch.is_tensor(leaf)):
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
                return f"It is given a {type(tensor).__name__} with the layout {tensor.layout}."
            if tensor.device.type != self._device.type:
                return f"It is given a tensor on {tensor.device}, beside weights on {self._device}."
        return ""

    def _churn(self, mode: Mode, leaves: Sequence[Any], calls: int) -> str:
        """Return why one more capture is not worth its time, or "" if it is."""
        earlier = [each for each in self.recent if each.mode.grad == mode.grad]
        seen, cause = {_describe(x.workload.joint.input_leaves, x.mode) for x in earlier}, self.buckets.reason
        self._surprises[mode.grad] += bool(earlier) and bool(cause or _describe(leaves, mode) in seen)
        if self._is_patient or self._surprises[mode.grad] <= _PATIENCE[mode.grad] + calls // _CALLS_PER_CAPTURE:
            return ""
        return f"Its sizes keep changing, and cannot be rounded up: {cause}." if cause else self._tracer.churn.cause

    def _unseen(self, graph: Graph, given: Given) -> str:
        """Return what forward would see in the arguments that a graph does not, such as an attribute of a tensor."""
        try:
            if needs_checks(graph.workload.joint):
                check_arguments(graph.workload.joint, self._module, given.args, given.kwargs)
        except ValueError as error:
            return str(error)
        return ""


def _unseen_update(workload: Workload, leaves: Sequence[Any], padded: Padded) -> str:
    """Return why the caller would not see a change of an input as in eager mode, or "" if it would."""
    updated = [int(node.key or 0) for node in workload.graph.of_kind("input_update")]
    try:
        check_updates(updated, leaves, input_names(workload.joint))
    except (RuntimeError, ValueError) as error:
        return str(error)
    return "It changes an input in place, whose sizes keep changing." if updated and padded.sizes else ""


def _describe(leaves: Sequence[Any], mode: Mode, dtypes: Sequence[Any] = ()) -> tuple[Any, ...]:
    """Return the shape, dtype and `requires_grad` of each tensor, which select a graph.

    `dtypes` are those that the leaves had before a capture cast them.
    """
    tensors = ((at, leaf) for at, leaf in enumerate(leaves) if torch.is_tensor(leaf))
    return tuple(
        (tuple(x.shape), dtypes[at] if dtypes else x.dtype, mode.grad and x.requires_grad) for at, x in tensors
    )
