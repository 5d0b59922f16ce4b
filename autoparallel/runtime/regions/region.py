"""One submodule that runs as a planned graph on each rank's own batch, in the calls where all ranks can do so.

Each rank captures what it sees, at its own sizes. The ranks share only a plan, and check that their programs run the
same collectives. Where they do not, or a rank is elsewhere, the call runs as Python.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from autoparallel.ir.names import input_names
from autoparallel.options import OF_WHOLE_MODEL
from autoparallel.passes.unpadding.selection import Selection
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
from autoparallel.runtime.regions.layout import Layout
from autoparallel.runtime.regions.lean import Form, positions_in
from autoparallel.runtime.regions.planning import (
    CLEARLY_FASTER,
    Task,
    all_collectives,
    growth_of,
    placed_under,
    solve,
    state_nbytes_of,
)
from autoparallel.runtime.regions.unread import LeftOut, Reads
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
_COPIES_OF_OUTPUTS = 5  # a loss on whole logits holds them this many times: in two dtypes, as logarithms, and gradients


class _Standing(NamedTuple):
    """What a rank tells the others at each call. Every rank gets the largest value of each field."""

    lacks_graph: int
    lacks_program: int
    numel: int
    signature: int
    negated_signature: int
    keeps_rows: int


class _Status(NamedTuple):
    """What a rank tells the others when one of them lacks a program."""

    failure: str = ""
    numel: int = 0
    wants_plan: bool = False
    optional: frozenset[str] = frozenset()  # the outputs that its graph could leave out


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
        self.graphs = Graphs(module, tracer, owner.state.device, owner.is_fullgraph, is_model=not path)
        self._programs: dict[bool, Programs] = {}
        self._budgets: dict[bool, int] = {}  # the budgets that the plans were made for
        self._serials, self.calls, self._calls_apart, self._is_provisional = itertools.count(1), 0, 0, False
        self._reads = {True: Reads(), False: Reads()}
        self._trials: dict[bool, Plan] = {}  # for the next call, which computes all outputs to see which are read
        self._scales_alike = False  # whether the ranks' first backward has scaled their losses alike
        self._given = 1  # the positions in the latest call's batch
        self._advice: tuple[Plan | None, str] = None, ""

    def take(self, plan: Plan, is_sampled: bool) -> None:
        """Start from a plan. One that was made for a sample is made again if the first call runs other ops."""
        self.plans[True], self._is_provisional = plan, is_sampled
        if not is_sampled:
            self._reads[True].seen.update(plan.left_out, plan.outputs)
            self._reads[True].read.update(plan.outputs)

    def call(self, compiler: Compiler | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the module's result, or `NOT_RUN` if this call has to run as Python."""
        owner, peers = self.owner, self.owner.team.peers
        mode = current_mode(owner.state.device)
        if mode.grad in self.reasons:
            return NOT_RUN
        with owner.suspended(), without_autocast():  # its casts are in the graph
            given = Given.of(mode, args, kwargs)
            found, self._given = self._find(given), positions_in(given.shapes.values())
            answer = owner.gatherer.server.wait(self.point, self._standing(given, found))
            if answer is None:
                return NOT_RUN
            standing = _Standing(*answer)
            if standing.lacks_graph:
                with peers.propagate_errors():
                    found = found or self._find(given, standing.numel)
                standing = _Standing(*peers.agree(self._standing(given, found)))
            if standing.lacks_program:
                if (found := self._prepare(given, None if standing.lacks_graph else found)) is None:
                    return NOT_RUN
                standing = _Standing(*peers.agree(self._standing(given, found)))
            if standing.signature != -standing.negated_signature:
                self._note_apart(mode.grad)
                return NOT_RUN
            assert found is not None
            return self._run(given, found, compiler, not standing.keeps_rows)

    def _next_plan(self, grad: bool) -> Plan | None:
        return self._trials.get(grad) or self.plans.get(grad)

    def _lacks_read_output(self, grad: bool) -> bool:
        return grad in self.plans and not self._reads[grad].read.isdisjoint(self.plans[grad].left_out)

    def _find(self, given: Given, largest_numel: int = 0) -> Found | None:
        grad, plan = given.mode.grad, self._next_plan(given.mode.grad)
        is_free = bool(plan and plan.padding and plan.padding.is_free)
        self.graphs.buckets.is_free[grad] = is_free and not self._lacks_read_output(grad)
        found = self.graphs.find(given, largest_numel)
        return self._with_tokens(found, found.graph.form) if found and found.graph.plan is plan else found

    def _with_tokens(self, found: Found, form: Form | None) -> Found:
        unpadding = form and form.unpadding
        return found._replace(
            tokens=Selection(unpadding, found.sources, self.owner.state.device) if unpadding else None
        )

    def _standing(self, given: Given, found: Found | None) -> _Standing:
        if found is None:
            return _Standing(True, True, numel_of(given.shapes), 0, 0, True)
        graph, grad = found.graph, given.mode.grad
        is_known = graph.forms.optional.keys() <= self._reads[grad].seen and not self._lacks_read_output(grad)
        is_ready = graph.plan and graph.plan is self._next_plan(grad) and is_known
        is_ready = is_ready and (grad in self._trials or not self._outgrows(found))
        may_move = graph.form and graph.form.unpadding and graph.form.unpadding.mobility
        return _Standing(False, not is_ready, numel_of(given.shapes), graph.signature, -graph.signature, not may_move)

    def _outgrows(self, found: Found) -> bool:
        """Return whether the plan was made for a far smaller call, or for more or less memory than there now is."""
        grad = found.graph.mode.grad
        plan, counts = self.plans[grad], found.tokens.counts if found.tokens else ()
        growth, fixed = growth_of(plan, filter(None, shapes_of(found.leaves)), counts), state_nbytes_of(plan)
        peak, budget = fixed + (plan.peak_memory - fixed) * max(growth, 1), self.owner.budget_of(self)
        before = self._budgets.get(grad)
        is_tighter = growth > 1 or budget < 0.98 * (before or plan.memory_budget)
        is_roomier = bool(before and plan.recomputed) and budget - fixed > _ROOMIER * ((before or 0) - fixed)
        return growth > _OUTGROWN or (peak > budget and is_tighter) or (is_roomier and self.calls < _SETTLED_CALLS)

    def _status(self, found: Found) -> _Status:
        graph, grad = found.graph, found.graph.mode.grad
        plan, optional = self.plans.get(grad), frozenset(graph.forms.optional)
        if plan is None or self._lacks_read_output(grad) or optional - self._reads[grad].read - {*plan.left_out}:
            return _Status("", _numel(found), True, optional)
        form = graph.forms.under(plan, found.sources, self.owner.state.device)
        has_other_ops = self._is_provisional and grad and not has_planned_ops(plan, form.workload)
        return _Status("", _numel(found), has_other_ops or self._outgrows(self._with_tokens(found, form)), optional)

    def _prepare(self, given: Given, found: Found | None) -> Found | None:
        """Give every rank a program, or return None if the region has to run as Python."""
        owner, peers, grad = self.owner, self.owner.team.peers, given.mode.grad
        reads = self._reads[grad]
        shapes, read = zip(*peers.gather((given.shapes, reads.read)), strict=True)
        largest = max(shapes, key=numel_of)
        reads.read.update(*read)
        if self._lacks_read_output(grad):  # its padding may no longer be free
            with peers.together():
                found = self._find(given)
        if not (self.graphs.count or self.path):
            owner.say(f"Capturing {self._name}")
        while True:
            with peers.together():
                result = found or self.graphs.capture(given, largest, self.calls, owner.gatherer.places)
                status = _Status(result) if isinstance(result, str) else self._status(result)
            statuses = peers.gather(status)
            if failure := next((each.failure for each in statuses if each.failure), ""):
                self._give_up(grad, failure)
                return None
            assert isinstance(result, Found)
            graph, self._is_provisional = result.graph, self._is_provisional and not grad
            optional = frozenset().union(*(each.optional for each in statuses))
            solver = max(range(len(statuses)), key=lambda at: (statuses[at].numel, -at))
            left_out = tuple(sorted((optional | reads.seen) - reads.read))
            if any(each.wants_plan for each in statuses) and not self._plan(result, solver, left_out):
                return None
            if optional - reads.seen - reads.read and (trial := peers.from_rank(solver, partial(self._trial, result))):
                self._trials[grad] = trial
            reads.seen |= optional
            with peers.together():
                if graph.plan is not self._next_plan(grad):
                    self._lower(result)
                result = self._with_tokens(result, graph.form)
            uncut = graph.wiring.trimmer.uncut(result.padded) if graph.wiring and graph.wiring.trimmer else []
            if not peers.agree([self.graphs.buckets.learns(uncut, result.padded)])[0]:
                return result
            found = None

    def _plan(self, found: Found, solver: int, left_out: tuple[str, ...]) -> bool:
        """Have the rank at `solver` solve, for the longest lists of tokens that any rank has.

        Return False, and give the region up, if no plan fits.
        """
        owner, peers, graph, grad = self.owner, self.owner.team.peers, found.graph, found.graph.mode.grad
        self._budgets[grad] = -peers.agree([-owner.budget_of(self)])[0]
        owner.say(f"Planning {self._name} for {len(peers.ranks)} rank{'s' * (len(peers.ranks) > 1)}")
        build = partial(graph.forms.unpadded, left_out, found.sources, owner.state.device)
        with peers.together():
            form = build()
        own = form.unpadding.counts if form.unpadding else ()
        lists, positions = zip(*peers.gather((own, self._given)), strict=True)
        counts = tuple(map(max, zip(*(each for each in lists if len(each) == len(own)), strict=True)))

        def plan() -> Plan:
            nonlocal form
            form = form if counts == own else build(counts)
            may_widen = self._scales_alike and graph.forms.optional.keys() <= {*left_out} and not self.path
            return self._solve(graph, Task(graph.forms, form, left_out, max(positions), may_widen))

        try:
            self.plans[grad] = peers.from_rank(solver, plan)
        except InfeasibleError as error:
            if not self.path:
                raise
            self._give_up(grad, str(error))
            return False
        graph.forms.keep(self.plans[grad], form)
        self._programs.pop(grad, None)
        self._trials.pop(grad, None)
        return True

    def _solve(self, graph: Graph, task: Task) -> Plan:
        owner = self.owner
        storage = {name: owner.state.sharding_of(each).codes for name, each in self.module.named_parameters()}
        budget = self._budgets.get(graph.mode.grad) or owner.budget_of(self)
        return solve(task, tuple(owner.team.mesh.shape), owner.axis_names, self._under(graph), storage, budget)

    def _trial(self, found: Found) -> Plan | None:
        """Return a plan for one call that computes all outputs, or None if none fits.

        The plan in use serves if it surely has room, since that saves a search.
        """
        graph, plan = found.graph, self.plans[found.graph.mode.grad]
        outputs = sum(node.operands[0].nbytes for node in graph.workload.graph.of_kind("output"))
        growth, fixed = growth_of(plan, filter(None, shapes_of(found.leaves)), ()), state_nbytes_of(plan)
        peak = fixed + (plan.peak_memory - fixed) * max(growth, 1) + _COPIES_OF_OUTPUTS * outputs
        if not plan.loop and peak <= self.owner.budget_of(self):
            return dataclasses.replace(plan, left_out=(), padding=None)
        try:
            return self._solve(graph, Task(graph.forms, graph.forms.padded(())))
        except InfeasibleError:
            return None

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
        self._trials.pop(grad, None)
        self.graphs.forget(grad)

    @without_collecting()
    def _lower(self, found: Found) -> None:
        graph, plan = found.graph, self._next_plan(found.graph.mode.grad)
        assert plan is not None
        form = graph.forms.under(plan, found.sources, self.owner.state.device)
        job = Job(**vars(dataclasses.replace(self.owner.team, settings=self._settings)), plan=plan)
        placed, workload = placed_under(plan, form.workload, job.settings), graph.workload
        graph.plan, graph.form = plan, form
        graph.capture = Capture(next(self._serials), graph.mode, workload, placed, plan, {}, job)
        programs, fed = (
            self._programs.setdefault(graph.mode.grad, Programs(job)),
            form.unpadding.feeds if form.unpadding else (),
        )
        graph.wiring = graph.capture.bind(shapes_of(workload.joint.input_leaves), workload, placed, programs, fed)
        graph.signature, graph.moving_signature = (
            stable_hash(all_collectives(graph.wiring.program, moves), graph.capture.is_random)
            for moves in (False, True)
        )

    def _run(self, given: Given, found: Found, compiler: Compiler | None, may_move_rows: bool) -> Any:
        owner, graph, capture, wiring = self.owner, found.graph, found.graph.capture, found.graph.wiring
        assert capture is not None and wiring is not None and wiring.trimmer is not None and graph.form is not None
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
        if found.tokens:
            constants |= self._deal(found, effects, may_move_rows, bool(compiler))
        reads = self._reads[given.mode.grad]
        if self._trials.pop(given.mode.grad, None):
            effects.handed = partial(reads.watching, graph.forms.optional)
        elif graph.form.left_out:
            shapes = wiring.trimmer.shapes(found.padded, graph.form.left_out.values())
            effects.handed = partial(LeftOut(owner, reads, given, found).stand_ins, shapes)
        if self.calls == 1 and given.mode.grad:
            effects.tell_scales = partial(setattr, self, "_scales_alike")
        if not owner.depth:  # inside Python, hooks count what is saved
            owner.activations.count_while_alive(effects, wiring.program.saved_nbytes)
            owner.room.note_graph(capture.mode.grad, capture.plan.peak_memory)
        seed = draw_seed() if capture.is_random else 0
        return run_wired(match, wiring, constants, seed, compiler, found.padded, averaging, effects, owner.team.peers)

    def _deal(self, found: Found, effects: RegionEffects, may_move: bool, is_compiled: bool) -> dict[str, Tensor]:
        """Lay out a call's lists of tokens, with rows moved along the mesh's last axis, and return its flat inputs."""
        team, offers, group = self.owner.team, [], None
        assert found.tokens is not None
        if may_move and (size := team.mesh.shape[-1]) > 1:
            everyone = team.peers.gather(found.tokens.offer(found.graph.moving_signature))
            if all(everyone) and len({offer.likeness for offer in everyone if offer}) == 1:
                first, group = team.peers.index // size * size, team.rank.rank_group((team.mesh.ndim - 1,))
                offers = [offer.rows for offer in everyone[first : first + size] if offer]
        inputs, effects.cache = found.tokens.step(offers, group, is_compiled)
        effects.moves_rows = bool(offers)
        return inputs

    def advice(self) -> str:
        """Return a sentence on what `sample_inputs` would gain by storing the parameters otherwise, or "" if little.

        It starts no collective.
        """
        plan, ranks = self.plans.get(True), self.owner.team.mesh.size()
        graph = next((each for each in self.graphs.recent if each.plan is plan), None)
        if plan is None or graph is None or graph.form is None or self.owner.options.plan or ranks == 1:
            return ""
        if self._advice[0] is not plan:
            layout = Layout(self.module, plan.mesh_shape, ranks, self._under(graph), plan.memory_budget, {})
            task = Task(graph.forms, graph.form, plan.left_out, self._given)
            share = layout.fastest(task, self._under(graph), plan).step_time / plan.step_time
            text = f"With sample_inputs, the weights would be laid out for a predicted step {1 - share:.0%} shorter."
            self._advice = plan, text * (share < CLEARLY_FASTER)
        return self._advice[1]


def _numel(found: Found) -> int:
    return numel_of({str(at): shape for at, shape in enumerate(shapes_of(found.leaves)) if shape is not None})
