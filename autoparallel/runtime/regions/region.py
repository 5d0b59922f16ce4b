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
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.averaging import Averaging
from autoparallel.runtime.captured import Capture, Match, Programs, shapes_of
from autoparallel.runtime.inputs import check_updates, current_mode
from autoparallel.runtime.python.server import Point
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.peers import stable_hash
from autoparallel.runtime.regions.backward import RegionEffects
from autoparallel.runtime.regions.buckets import Given, numel_of
from autoparallel.runtime.regions.graphs import Found, Graphs
from autoparallel.runtime.regions.lean import positions_in
from autoparallel.runtime.regions.planning import (
    all_collectives,
    placed_under,
)
from autoparallel.runtime.regions.plans import Plans, Status
from autoparallel.runtime.regions.unread import LeftOut
from autoparallel.runtime.running import run_wired, usable_constants
from autoparallel.runtime.tracing import Tracer
from autoparallel.schedule.lower.seeding import draw_seed
from autoparallel.search.settings import InfeasibleError
from compat import CaptureError
from compat.compile.pieces import Compiler
from compat.eager.autocast import without_autocast
from compat.patching import without_collecting

if TYPE_CHECKING:
    from autoparallel.runtime.regions.model import InPlace

NOT_RUN = object()
# A region goes back to Python once the ranks' programs have differed in more than this fraction of its calls.
_APART_SHARE = 0.25


class _Standing(NamedTuple):
    """What a rank tells the others at each call. Every rank gets the largest value of each field."""

    lacks_graph: int
    lacks_program: int
    numel: int
    signature: int
    negated_signature: int
    keeps_rows: int


class Region:
    """A submodule that runs as a planned graph where it can.

    `planning`, and the `reasons` why it runs as Python, are keyed by whether the calls compute gradients.
    """

    def __init__(self, owner: InPlace, path: str, module: nn.Module, number: int) -> None:
        self.owner, self.path, self.module = owner, path, module
        self.name = path or type(module).__name__
        self.point = Point(f"a call of {self.name}", number)
        self.reasons: dict[bool, str] = {}
        self.passing_reason = ""  # why the latest call with gradients ran as Python on this rank, though others may not
        mesh, settings = owner.team.mesh, owner.team.settings
        if path:  # these describe the whole model's call
            settings = dataclasses.replace(settings, output_dtype=None, offload="none", **OF_WHOLE_MODEL)
        self.settings = settings = dataclasses.replace(settings, keeps_outputs=settings.keeps_outputs and not path)
        tracer = Tracer(module, settings, tuple(mesh.shape), mesh.mesh_dim_names)
        self.graphs = Graphs(module, tracer, owner.state.device, owner.is_fullgraph, is_model=not path)
        self._programs: dict[bool, Programs] = {}
        self._serials, self.calls, self._calls_apart = itertools.count(1), 0, 0
        self.planning = {grad: Plans(self) for grad in (True, False)}

    @property
    def plans(self) -> dict[bool, Plan]:
        return {grad: each.in_use for grad, each in self.planning.items() if each.in_use}

    def call(self, compiler: Compiler | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the module's result, or `NOT_RUN` if this call has to run as Python."""
        owner, peers = self.owner, self.owner.team.peers
        mode = current_mode(owner.state.device)
        if mode.grad in self.reasons or (mode.grad and self._has_hook()):
            return NOT_RUN
        with owner.suspended(), without_autocast():  # its casts are in the graph
            given = Given.of(mode, args, kwargs)
            found = self._find(given)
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

    def _has_hook(self) -> bool:
        """Return whether a parameter has a hook, which needs the rank's own gradient. A graph only has the average."""
        first = next(iter(self.owner.hooks.among(self.module.parameters()).values()), None)
        reason = f"{first.name} has a hook, which needs each rank's own gradient." if first else ""
        if reason and reason != self.passing_reason:
            self._announce(reason)
        self.passing_reason = reason
        return bool(reason)

    def _find(self, given: Given, largest_numel: int = 0) -> Found | None:
        plans = self.planning[given.mode.grad]
        self.graphs.buckets.is_free[given.mode.grad] = plans.is_padding_free
        found = self.graphs.find(given, largest_numel)
        return (
            found.selected(found.graph.form, self.owner.state.device)
            if found and found.graph.plan is plans.next
            else found
        )

    def _standing(self, given: Given, found: Found | None) -> _Standing:
        if found is None:
            return _Standing(True, True, numel_of(given.shapes), 0, 0, True)
        graph, is_ready = found.graph, self.planning[given.mode.grad].serves(found)
        may_move = graph.form and graph.form.unpadding and graph.form.unpadding.mobility
        return _Standing(False, not is_ready, numel_of(given.shapes), graph.signature, -graph.signature, not may_move)

    def _prepare(self, given: Given, found: Found | None) -> Found | None:
        """Give every rank a program, or return None if the region has to run as Python."""
        owner, peers, grad = self.owner, self.owner.team.peers, given.mode.grad
        plans, positions = self.planning[grad], positions_in(given.shapes.values())
        shapes, read = zip(*peers.gather((given.shapes, plans.reads.read)), strict=True)
        largest = max(shapes, key=numel_of)
        plans.reads.read.update(*read)
        if plans.lacks_read_output:  # its padding may no longer be free
            with peers.together():
                found = self._find(given)
        if not (self.graphs.count or self.path):
            owner.say(f"Capturing {self.name}")
        while True:
            with peers.together():
                result = found or self.graphs.capture(given, largest, self.calls, owner.gatherer.places)
                status = Status(result) if isinstance(result, str) else plans.status(result, positions)
            statuses = peers.gather(status)
            if failure := next((each.failure for each in statuses if each.failure), ""):
                self._give_up(grad, failure)
                return None
            assert isinstance(result, Found)
            try:
                plans.update(result, statuses)
            except InfeasibleError as error:
                if not self.path:
                    raise
                self._give_up(grad, str(error))
                return None
            with peers.together():
                if (graph := result.graph).plan is not plans.next:
                    self._lower(result)
                result = result.selected(graph.form, owner.state.device)
            uncut = graph.wiring.trimmer.uncut(result.padded) if graph.wiring and graph.wiring.trimmer else []
            if not peers.agree([self.graphs.buckets.learns(uncut, result.padded)])[0]:
                return result
            found = None

    def _note_apart(self, grad: bool) -> None:
        """Give up if the ranks' programs often differ, since each of those calls may have paid for a capture."""
        self._calls_apart += 1
        if self.owner.is_fullgraph or self._calls_apart > _APART_SHARE * self.calls:
            self._give_up(grad, "The ranks use different weights, or use them in a different order.")

    def _announce(self, reason: str) -> None:
        if self.owner.is_fullgraph:
            raise CaptureError(f"{self.name} would run as Python, which fullgraph=True forbids. {reason}")
        if not any(reason in (each.passing_reason, *each.reasons.values()) for each in self.owner.regions.values()):
            self.owner.say(f"{self.name} runs as Python. {reason}")

    def _give_up(self, grad: bool, reason: str) -> None:
        self._announce(reason)
        self.reasons[grad] = reason
        self.owner.given_up.append((self, grad))
        self.planning[grad].in_use = self.planning[grad].trial = None
        self.graphs.forget(grad)

    @without_collecting()
    def _lower(self, found: Found) -> None:
        graph, plan = found.graph, self.planning[found.graph.mode.grad].next
        assert plan is not None
        form = graph.forms.under(plan, found.sources, self.owner.state.device)
        job = Job(**vars(dataclasses.replace(self.owner.team, settings=self.settings)), plan=plan)
        placed, workload = placed_under(plan, form.workload, job.settings), graph.workload
        graph.plan, graph.form = plan, form
        graph.capture = Capture(next(self._serials), graph.mode, workload, placed, plan, {}, job)
        if (programs := self._programs.get(graph.mode.grad)) is None or programs.job.plan is not plan:
            programs = self._programs[graph.mode.grad] = Programs(job)
        fed = form.unpadding.feeds if form.unpadding else ()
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
                f"{self.name} repeats the random numbers of a call without gradients. For that, both would have to "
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
        plans = self.planning[given.mode.grad]
        if plans.trial:
            plans.trial, effects.handed = None, partial(plans.reads.watching, graph.forms.optional)
        elif graph.form.left_out:
            shapes = wiring.trimmer.shapes(found.padded, graph.form.left_out.values())
            effects.handed = partial(LeftOut(owner, plans.reads, given, found).stand_ins, shapes)
        if self.calls == 1 and given.mode.grad:
            effects.tell_scales = partial(setattr, plans, "scales_alike")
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
