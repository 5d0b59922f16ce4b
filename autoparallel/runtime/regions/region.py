"""One submodule that runs as a planned graph on each rank's own batch, in the calls where all ranks can do so.

Each rank captures what it sees, at its own sizes. The ranks share only a plan, and check that their programs run the
same collectives. Where they do not, or a rank is elsewhere, the call runs as Python.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from autoparallel.ir.names import input_names
from autoparallel.options import OF_WHOLE_MODEL
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.averaging import Averaging
from autoparallel.runtime.captured import Capture, Match, Programs, shapes_of
from autoparallel.runtime.inputs import check_updates, current_mode
from autoparallel.runtime.python.server import Point
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.peers import stable_hash
from autoparallel.runtime.regions.backward import RegionEffects
from autoparallel.runtime.regions.buckets import Given, numel_of
from autoparallel.runtime.regions.graphs import Found, Graph, Graphs
from autoparallel.runtime.regions.layout import CLEARLY_FASTER, Layout
from autoparallel.runtime.regions.planning import all_collectives, placed_under, solve
from autoparallel.runtime.running import run_wired, usable_constants
from autoparallel.runtime.tracing import Tracer
from autoparallel.schedule.lower.seeding import draw_seed
from autoparallel.search.matching import has_planned_ops
from autoparallel.search.settings import InfeasibleError, Settings
from compat import CaptureError
from compat.compile.pieces import Compiler
from compat.eager.autocast import without_autocast
from compat.patching import without_collecting

if TYPE_CHECKING:
    from autoparallel.runtime.regions.model import InPlace

NOT_RUN = object()
_OUTGROWN = 2  # a call this many times as large as the planned one is planned for again
# Early plans leave room for models and Python that have not run yet. They are made again if that was too much.
_ROOMIER, _SETTLED_CALLS = 1.15, 16
# A region goes back to Python once the ranks' programs have differed in more than this fraction of its calls.
_APART_SHARE = 0.25


class _Standing(NamedTuple):
    """What a rank tells the others at each call. Every rank gets the largest value of each field."""

    lacks_graph: int
    lacks_program: int
    numel: int
    signature: int
    negated_signature: int


class _Status(NamedTuple):
    """What a rank tells the others when one of them lacks a program."""

    failure: str = ""
    numel: int = 0
    wants_plan: bool = False


class Region:
    """A submodule that runs as a planned graph where it can.

    `plans`, and the `reasons` why it runs as Python, are keyed by whether the calls compute gradients.
    """

    def __init__(self, owner: InPlace, path: str, module: nn.Module, number: int) -> None:
        self.owner, self.path, self.module = owner, path, module
        self._name = path or type(module).__name__
        self.point = Point(f"a call of {self._name}", number)
        self.plans: dict[bool, Plan] = {}
        self.reasons: dict[bool, str] = {}
        mesh, settings = owner.team.mesh, owner.team.settings
        if path:  # these describe the whole model's call
            settings = dataclasses.replace(settings, output_dtype=None, **OF_WHOLE_MODEL)
        self._settings = settings = dataclasses.replace(settings, keeps_outputs=settings.keeps_outputs and not path)
        tracer = Tracer(module, settings, tuple(mesh.shape), mesh.mesh_dim_names)
        self.graphs = Graphs(module, tracer, owner.state.device, is_patient=owner.is_fullgraph)
        self._programs: dict[bool, Programs] = {}
        self._budgets: dict[bool, int] = {}  # the budgets that the plans were made for
        self._serials, self.calls, self._calls_apart, self._is_provisional = itertools.count(1), 0, 0, False
        self._advice: tuple[Plan | None, str] = None, ""

    def take(self, plan: Plan, is_sampled: bool) -> None:
        """Start from a plan. One that was made for a sample is made again if the first call runs other ops."""
        self.plans[True], self._is_provisional = plan, is_sampled

    def call(self, compiler: Compiler | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the module's result, or `NOT_RUN` if this call has to run as Python."""
        owner, peers = self.owner, self.owner.team.peers
        mode = current_mode(owner.state.device)
        if mode.grad in self.reasons:
            return NOT_RUN
        with owner.suspended(), without_autocast():  # its casts are in the graph
            given = Given.of(mode, args, kwargs)
            found = self.graphs.find(given)
            answer = owner.gatherer.server.wait(self.point, self._standing(given, found))
            if answer is None:
                return NOT_RUN
            standing = _Standing(*answer)
            if standing.lacks_graph:
                with peers.propagate_errors():
                    found = found or self.graphs.find(given, standing.numel)
                standing = _Standing(*peers.agree(self._standing(given, found)))
            if standing.lacks_program:
                if (found := self._prepare(given, None if standing.lacks_graph else found)) is None:
                    return NOT_RUN
                standing = _Standing(*peers.agree(self._standing(given, found)))
            if standing.signature != -standing.negated_signature:
                self._note_apart(mode.grad)
                return NOT_RUN
            assert found is not None
            return self._run(found, compiler)

    def _standing(self, given: Given, found: Found | None) -> _Standing:
        is_ready = found and found.graph.plan is self.plans.get(given.mode.grad) and not self._outgrows(found)
        signature = found.graph.signature if found else 0
        return _Standing(found is None, not is_ready, numel_of(given.shapes), signature, -signature)

    def _outgrows(self, found: Found) -> bool:
        """Return whether the plan was made for a far smaller call, or for more or less memory than there now is."""
        grad, plan = found.graph.mode.grad, self.plans.get(found.graph.mode.grad)
        if plan is None:
            return True
        if self._is_provisional and grad and not has_planned_ops(plan, found.graph.workload):
            return True
        growth = _numel(found) / numel_of({name: each.shape for name, each in plan.inputs.items()})
        fixed = sum(plan.details.get("peak_nbytes", {}).get(kind, 0) for kind in ("parameters", "optimizer"))
        peak, budget = fixed + (plan.peak_memory - fixed) * max(growth, 1), self.owner.budget_of(self)
        before = self._budgets.get(grad)
        is_tighter = growth > 1 or budget < 0.98 * (before or plan.memory_budget)
        is_roomier = bool(before and plan.recomputed) and budget - fixed > _ROOMIER * ((before or 0) - fixed)
        return growth > _OUTGROWN or (peak > budget and is_tighter) or (is_roomier and self.calls < _SETTLED_CALLS)

    def _prepare(self, given: Given, found: Found | None) -> Found | None:
        """Give every rank a program, or return None if the region has to run as Python.

        Either all ranks have `found` a graph, or none has.
        """
        owner, peers, grad = self.owner, self.owner.team.peers, given.mode.grad
        largest = max(peers.gather(given.shapes), key=numel_of)
        if not (self.graphs.count or self.path):
            owner.say(f"Capturing {self._name}")
        while True:
            with peers.together():
                result = found or self.graphs.capture(given, largest, self.calls, owner.gatherer.places)
                status = (
                    _Status(result) if isinstance(result, str) else _Status("", _numel(result), self._outgrows(result))
                )
            statuses = peers.gather(status)
            if failure := next((each.failure for each in statuses if each.failure), ""):
                self._give_up(grad, failure)
                return None
            assert isinstance(result, Found)
            graph, self._is_provisional = result.graph, self._is_provisional and not grad
            if any(each.wants_plan for each in statuses) and not self._plan(graph, statuses):
                return None
            with peers.together():
                if graph.plan is not self.plans[grad]:
                    self._lower(graph)
            uncut = graph.wiring.trimmer.uncut(result.padded) if graph.wiring and graph.wiring.trimmer else []
            if not peers.agree([self.graphs.buckets.learns(uncut, result.padded)])[0]:
                return result
            found = None

    def _plan(self, graph: Graph, statuses: Sequence[_Status]) -> bool:
        """Have the rank with the largest call solve. Return False, and give the region up, if no plan fits."""
        owner, mesh, grad = self.owner, self.owner.team.mesh, graph.mode.grad
        storage = {name: owner.state.sharding_of(each).codes for name, each in self.module.named_parameters()}
        self._budgets[grad] = budget = -owner.team.peers.agree([-owner.budget_of(self)])[0]
        owner.say(f"Planning {self._name} for {mesh.size()} rank{'s' * (mesh.size() > 1)}")
        try:
            self.plans[grad] = owner.team.peers.from_rank(
                max(range(len(statuses)), key=lambda at: (statuses[at].numel, -at)),
                lambda: solve(graph.workload, tuple(mesh.shape), owner.axis_names, self._under(graph), storage, budget),
            )
        except InfeasibleError as error:
            if not self.path:
                raise
            self._give_up(grad, str(error))
            return False
        self._programs.pop(grad, None)
        return True

    def _under(self, graph: Graph) -> Settings:
        return dataclasses.replace(self._settings, autocast=graph.mode.autocast)

    def _note_apart(self, grad: bool) -> None:
        """Give up if the ranks' programs often differ, since each of those calls may have paid for a capture."""
        self._calls_apart += 1
        if self.owner.is_fullgraph or self._calls_apart > _APART_SHARE * self.calls:
            self._give_up(grad, "The ranks use different weights, or use them in a different order.")

    def _give_up(self, grad: bool, reason: str) -> None:
        if self.owner.is_fullgraph:
            raise CaptureError(f"{self._name} would run as Python, which fullgraph=True forbids. {reason}")
        if not any(reason in each.reasons.values() for each in self.owner.regions.values()):
            self.owner.say(f"{self._name} runs as Python. {reason}")
        self.reasons[grad] = reason
        self.owner.given_up.append((self, grad))
        self.plans.pop(grad, None)
        self.graphs.forget(grad)

    @without_collecting()
    def _lower(self, graph: Graph) -> None:
        plan, workload = self.plans[graph.mode.grad], graph.workload
        job = Job(**vars(dataclasses.replace(self.owner.team, settings=self._settings)), plan=plan)
        placed = placed_under(plan, workload, job.settings)
        graph.plan, graph.capture = plan, Capture(next(self._serials), graph.mode, workload, placed, plan, {}, job)
        programs = self._programs.setdefault(graph.mode.grad, Programs(job))
        graph.wiring = graph.capture.bind(shapes_of(workload.joint.input_leaves), workload, placed, programs)
        graph.signature = stable_hash(all_collectives(graph.wiring.program), graph.capture.is_random)

    def _run(self, found: Found, compiler: Compiler | None) -> Any:
        owner, capture, wiring = self.owner, found.graph.capture, found.graph.wiring
        assert capture is not None and wiring is not None
        # A gradient penalty or a gradient cache may follow, and neither Python nor another graph can repeat the draws.
        if capture.is_random and not owner.is_fullgraph:
            if owner.has_leaf_input or owner.repeats_draws or not capture.mode.grad:
                return NOT_RUN
        elif capture.is_random and owner.repeats_draws:
            raise CaptureError(
                f"{self._name} repeats the random numbers of a call without gradients. For that, both would have to "
                "run as Python, which fullgraph=True forbids."
            )
        self.calls += 1
        match = Match(capture, found.leaves, found.live)
        if capture.updated_inputs:
            check_updates(capture.updated_inputs, match.leaves, input_names(capture.joint))
        constants = usable_constants(capture, capture.changeable(match), owner.state.device)
        averaging = Averaging(is_on=True, parameters=1 / owner.team.mesh.size())
        effects = RegionEffects(match, found.graph.watch, owner, self.module, self.point)
        if not owner.depth:  # inside Python, hooks count what is saved
            owner.activations.count_while_alive(effects, wiring.program.saved_nbytes)
            owner.room.note_graph(capture.mode.grad, capture.plan.peak_memory)
        seed = draw_seed() if capture.is_random else 0
        return run_wired(match, wiring, constants, seed, compiler, found.padded, averaging, effects, owner.team.peers)

    def advice(self) -> str:
        """Return a sentence on what `sample_inputs` would gain by storing the parameters otherwise, or "" if little.

        It starts no collective.
        """
        plan, ranks = self.plans.get(True), self.owner.team.mesh.size()
        graph = next((each for each in self.graphs.recent if each.plan is plan), None)
        if plan is None or graph is None or self.owner.options.plan or ranks == 1:
            return ""
        if self._advice[0] is not plan:
            layout = Layout(self.module, plan.mesh_shape, ranks, self._under(graph), plan.memory_budget, {})
            share = layout.fastest(graph.workload, self._under(graph), plan).step_time / plan.step_time
            text = f"With sample_inputs, the weights would be laid out for a predicted step {1 - share:.0%} shorter."
            self._advice = plan, text * (share < CLEARLY_FASTER)
        return self._advice[1]


def _numel(found: Found) -> int:
    return numel_of({str(at): shape for at, shape in enumerate(shapes_of(found.leaves)) if shape is not None})
