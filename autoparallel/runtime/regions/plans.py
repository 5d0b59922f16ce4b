"""The plans of one region, and when to make another: for a larger call, other room, or an output that is now read."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.captured import shapes_of
from autoparallel.runtime.regions.buckets import numel_of
from autoparallel.runtime.regions.graphs import Found, Graph
from autoparallel.runtime.regions.layout import Layout
from autoparallel.runtime.regions.planning import CLEARLY_FASTER, Task, growth_of, recomputes, solve, state_nbytes_of
from autoparallel.runtime.regions.unread import Reads
from autoparallel.search.matching import has_planned_ops
from autoparallel.search.settings import InfeasibleError, Settings

if TYPE_CHECKING:
    from autoparallel.runtime.regions.region import Region

_OUTGROWN = 2  # a call this many times as large as the planned one is planned for again
# Early plans leave room for models and Python that have not run yet. They are made again if that was too much.
_ROOMIER, _SETTLED_CALLS = 1.15, 16
_COPIES_OF_OUTPUTS = 5  # a loss on whole logits holds them this many times: in two dtypes, as logarithms, and gradients


class Status(NamedTuple):
    """What a rank tells the others when one of them lacks a program."""

    failure: str = ""
    numel: int = 0
    positions: int = 1  # of its batch, as the caller padded it
    wants_plan: bool = False
    optional: frozenset[str] = frozenset()  # the outputs that its graph could leave out


class Plans:
    """The plans for a region's calls with gradients, or for those without. All ranks hold the same ones.

    `trial` is for one call that computes all outputs, to see which are read.
    """

    def __init__(self, region: Region) -> None:
        self._region, self._owner = region, region.owner
        self.in_use: Plan | None = None
        self.trial: Plan | None = None
        self.reads = Reads()
        self.scales_alike = False  # whether the ranks' first backward has started from one loss, scaled alike
        self._may_widen: bool | None = None  # what was assumed of that for the plan in use, unless the user gave it
        self._budget: int | None = None  # that the plan was made for
        self._is_provisional = False
        self._advice: tuple[Plan | None, str] = None, ""

    def take(self, plan: Plan, is_sampled: bool) -> None:
        """Start from a plan. One that was made for a sample is made again if the first call runs other ops."""
        self.in_use, self._is_provisional = plan, is_sampled
        self._may_widen = bool(plan.left_out) if is_sampled else None
        if not is_sampled:
            self.reads.seen.update(plan.left_out, plan.outputs)
            self.reads.read.update(plan.outputs)

    @property
    def next(self) -> Plan | None:
        return self.trial or self.in_use

    @property
    def lacks_read_output(self) -> bool:
        return self.in_use is not None and not self.reads.read.isdisjoint(self.in_use.left_out)

    @property
    def is_padding_free(self) -> bool:
        return bool(self.next and self.next.padding and self.next.padding.is_free and not self.lacks_read_output)

    def serves(self, found: Found) -> bool:
        """Return whether a call's graph is lowered under the next plan, and that plan suits the call."""
        is_known = found.graph.forms.optional.keys() <= self.reads.seen and not self.lacks_read_output
        is_lowered = self.next is not None and found.graph.plan is self.next
        return is_known and is_lowered and (self.trial is not None or not self._outgrows(found))

    def _peak(self, found: Found, counts: Sequence[int]) -> tuple[float, float]:
        """Return how many times as large a call is as the planned one, and its peak under the plan in use."""
        assert self.in_use is not None
        growth = growth_of(self.in_use, filter(None, shapes_of(found.leaves)), counts)
        fixed = state_nbytes_of(self.in_use)
        return growth, fixed + (self.in_use.peak_memory - fixed) * max(growth, 1)

    def _outgrows(self, found: Found) -> bool:
        """Return whether the plan was made for a far smaller call, or for more or less memory than there now is."""
        plan, before, budget = self.in_use, self._budget, self._owner.budget_of(self._region)
        assert plan is not None
        (growth, peak), fixed = self._peak(found, found.tokens.counts if found.tokens else ()), state_nbytes_of(plan)
        is_tighter = growth > 1 or budget < 0.98 * (before or plan.memory_budget)
        is_roomier = bool(before and plan.recomputed) and budget - fixed > _ROOMIER * ((before or 0) - fixed)
        is_early = self._region.calls < _SETTLED_CALLS
        is_mistaken = self._region.calls > 0 and self._may_widen == (not self._allows_widening(found))
        if is_mistaken and (plan.loop if self._may_widen else recomputes(plan)):
            return True
        return growth > _OUTGROWN or (peak > budget and is_tighter) or (is_roomier and is_early)

    def _allows_widening(self, found: Found) -> bool:
        """Return whether the step could be split into several, whose backward runs before the caller's."""
        return self.scales_alike and self.reads.read.isdisjoint(found.graph.forms.optional) and not self._region.path

    def status(self, found: Found, positions: int) -> Status:
        plan, optional, device = self.in_use, frozenset(found.graph.forms.optional), self._owner.state.device
        numel = numel_of({str(at): shape for at, shape in enumerate(shapes_of(found.leaves)) if shape is not None})
        if plan is None or self.lacks_read_output or optional - self.reads.read - {*plan.left_out}:
            return Status("", numel, positions, True, optional)
        form = found.graph.forms.under(plan, found.sources, device)
        has_other_ops = self._is_provisional and not has_planned_ops(plan, form.workload)
        return Status("", numel, positions, has_other_ops or self._outgrows(found.selected(form, device)), optional)

    def update(self, found: Found, statuses: Sequence[Status]) -> None:
        """Make the plans that the ranks' statuses call for. Every rank calls this, and the largest call's rank solves.

        Raises:
            InfeasibleError: If no plan fits.
        """
        reads, self._is_provisional = self.reads, False
        optional = frozenset().union(*(each.optional for each in statuses))
        solver = max(range(len(statuses)), key=lambda at: (statuses[at].numel, -at))
        if any(each.wants_plan for each in statuses):
            left_out = tuple(sorted((optional | reads.seen) - reads.read))
            self._plan(found, solver, left_out, max(each.positions for each in statuses))
        if optional - reads.seen - reads.read:
            self.trial = self._owner.team.peers.from_rank(solver, partial(self._for_trial, found))
        reads.seen |= optional

    def _plan(self, found: Found, solver: int, left_out: tuple[str, ...], positions: int) -> None:
        """Plan for the longest lists of tokens that any rank has."""
        owner, peers, forms = self._owner, self._owner.team.peers, found.graph.forms
        self._budget = -peers.agree([-owner.budget_of(self._region)])[0]
        owner.say(f"Planning {self._region.name} for {len(peers.ranks)} rank{'s' * (len(peers.ranks) > 1)}")
        build = partial(forms.unpadded, left_out, found.sources, owner.state.device)
        with peers.together():
            form = build()
        self._may_widen = not peers.agree([not self._allows_widening(found)])[0]
        own = form.unpadding.counts if form.unpadding else ()
        counts = tuple(map(max, zip(*(each for each in peers.gather(own) if len(each) == len(own)), strict=True)))

        def plan() -> Plan:
            nonlocal form
            form = form if counts == own else build(counts)
            return self._solve(found.graph, Task(forms, form, left_out, positions, bool(self._may_widen)))

        self.in_use, self.trial = peers.from_rank(solver, plan), None
        forms.keep(self.in_use, form)

    def _for_trial(self, found: Found) -> Plan | None:
        """Return a plan that computes all outputs, or None if none fits. The one in use serves if it has room."""
        graph, plan = found.graph, self.in_use
        assert plan is not None
        outputs = sum(node.operands[0].nbytes for node in graph.workload.graph.of_kind("output"))
        peak = self._peak(found, ())[1] + _COPIES_OF_OUTPUTS * outputs
        if not plan.loop and peak <= self._owner.budget_of(self._region):
            return dataclasses.replace(plan, left_out=(), padding=None)
        try:
            return self._solve(graph, Task(graph.forms, graph.forms.padded(()), offloads_to_fit=bool(plan.offload)))
        except InfeasibleError:
            return None

    def _settings(self, graph: Graph) -> Settings:
        return dataclasses.replace(self._region.settings, autocast=graph.mode.autocast)

    def _solve(self, graph: Graph, task: Task) -> Plan:
        owner, region = self._owner, self._region
        storage = {name: owner.state.sharding_of(each).codes for name, each in region.module.named_parameters()}
        budget = owner.budget_of(region) if self._budget is None else self._budget
        return solve(task, tuple(owner.team.mesh.shape), owner.axis_names, self._settings(graph), storage, budget)

    def advice(self) -> str:
        """Return a sentence on what `sample_inputs` would gain by storing the parameters otherwise, or "" if little.

        It starts no collective.
        """
        plan, region, ranks = self.in_use, self._region, self._owner.team.mesh.size()
        graph = next((each for each in region.graphs.recent if each.mode.grad and each.plan), None)
        form = plan and graph and graph.forms.built_for(plan)
        if plan is None or graph is None or not form or self._owner.options.plan or ranks == 1:
            return ""
        if self._advice[0] is not plan:
            layout = Layout(region.module, plan.mesh_shape, ranks, self._settings(graph), plan.memory_budget, {})
            fastest = layout.fastest(Task(graph.forms, form, plan.left_out), self._settings(graph), plan)
            share = fastest.step_time / plan.step_time
            text = f"With sample_inputs, the weights would be laid out for a predicted step {1 - share:.0%} shorter."
            self._advice = plan, text * (share < CLEARLY_FASTER)
        return self._advice[1]
