"""Solve, simulate, and tighten the budget until the simulated peak fits."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from autoparallel.cost.moves import pays_to_flatten
from autoparallel.cost.optimizer import OPTIMIZERS
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import MeshShape, within_stage
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.options import ASYNC_TP
from autoparallel.passes.async_tp import AsyncProduct
from autoparallel.passes.chunked_loss.loop import ChunkedLoss
from autoparallel.schedule.liveness import Training
from autoparallel.schedule.placed import Execution, Placed
from autoparallel.schedule.simulator import Simulator
from autoparallel.search.clock import Clock
from autoparallel.search.infeasible import no_fit, out_of_time, share_out_of_reach
from autoparallel.search.meshes import join_axes, seen_by
from autoparallel.search.on_host import all_on_host, levels_to_search
from autoparallel.search.pricing import Cadence, Pricing
from autoparallel.search.profile import Profile
from autoparallel.search.restrictions import on_one_stage, restrict
from autoparallel.search.roles import PIPELINE, hold_to_roles
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.simulation import Prediction, Simulation, simulate_step, total_time
from autoparallel.search.solver.problem import Solution
from autoparallel.search.solver.search import Search
from autoparallel.search.styles import Style, candidates_in_style, standard_styles
from autoparallel.search.usage import EARLY, LATE
from autoparallel.search.variables import Variables
from autoparallel.search.workload import Workload
from compat.patching import without_collecting

_MEMORY = slice(EARLY, LATE + 1)
_MAX_FITS = 5
_CLOSE_FIT = 0.99
_PROMISING = 0.97  # a plan that is over the budget is tightened again if it takes this share of its rival's time
_AGREEING = 0.02  # the simulator agrees with the solver if their times are within this share
_BUCKET_NBYTES = 16 << 20
_MOST_FREE_AXES = 3
# A chunked loss may take this share of the memory that is to spare, and its chunks may grow this many times.
_SPARE_FOR_LOSS, _MOST_LOSS_SCALE = 0.5, 8
_WORTH_SIMULATING = 0.002  # of a step's time
# Shares of the time limit. The rest is for the last simulation, and for writing the plan down.
_POSING_SHARE, _SOLVING_SHARE = 0.4, 0.8


@dataclass(frozen=True)
class PricedPlan:
    """A placed graph with its simulation, and the solver's solution that it came from."""

    placed: Placed
    simulation: Prediction
    solution: Solution  # with candidates of the whole problem, and the bound over all of it

    @property
    def seconds(self) -> float:
        return total_time(self.simulation)


class Planner:
    """The search for one workload's plan on one mesh, under one set of constraints. Its time starts when it is made.

    It plans a step that runs forward once and then backward once. A subclass plans another `Execution`.
    """

    _simulates_slowly = False  # if so, a fit ends at the first plan that is no faster than the one before

    @without_collecting()
    def __init__(
        self,
        workload: Workload,
        mesh: MeshShape,
        settings: Settings,
        constraints: Constraints,
        sub_axes: Sequence[Sequence[int]] = (),
        clock: Clock | None = None,
        cadence: Cadence = Cadence(),  # noqa: B008
    ) -> None:
        self._check_time = clock.check if clock else lambda: None
        self._check_time()
        self.cadence, self.stage_axis = cadence, workload.stage_axis
        self.sub_axes = SubAxes.of(mesh, sub_axes)
        mesh, settings = self.sub_axes.shape, replace(settings, cluster=seen_by(self.sub_axes, settings.cluster))
        self.workload, self.mesh, self.settings, self.constraints = workload, mesh, settings, constraints
        began = time.monotonic()
        self.deadline, self.ran_ilp = began + _SOLVING_SHARE * settings.time_limit, False
        self.budget = constraints.budget(settings, mesh, cadence.stages)
        # Joined buckets hold more at once, which only a roomy budget can ignore.
        self.bucket_nbytes = min(_BUCKET_NBYTES, self.budget // 256)
        self.staying = on_one_stage(workload, constraints)
        self.recomputation = levels_to_search(workload, settings)
        inner = within_stage(mesh, self.stage_axis)
        weights = [node.result.nbytes for node in workload.graph.of_kind("parameter")]
        usual_nbytes = statistics.median(weights or [0])
        self.flattens = settings.can_flatten and pays_to_flatten(usual_nbytes, inner, settings.cluster)
        asked = list(map(self.sub_axes.spread, constraints.placements))
        usual, hurried = (join_axes(inner, settings.cluster, asked, n) for n in (_MOST_FREE_AXES, 1))
        try:
            self._pose(usual, np.inf if usual == hurried else began + _POSING_SHARE * settings.time_limit)
        except TimeoutError:
            self._pose(hurried, np.inf)
        keeps = settings.keeps_outputs, settings.keeps_gradients
        self.simulator = Simulator(settings.cluster, Training(OPTIMIZERS[settings.optimizer], *keeps))
        self.everything = [np.arange(size) for size in self.variables.sizes]
        self.unmodelled = np.zeros(2)  # simulated peaks less the rows' usage, at the last simulation
        is_free = not (constraints.kept or workload.per_rank or {*settings.roles} - {None, PIPELINE})
        self.styles = self._standard_styles() if is_free else {}
        self.styled: dict[str, PricedPlan | None] = {}  # the best plan in each standard style
        self._simulated: dict[tuple[tuple[int, ...], int, bool], tuple[Placed, Prediction]] = {}

    def _standard_styles(self) -> dict[str, Style]:
        return dict(standard_styles(self.workload, self.mesh))

    def _pose(self, joined_axes: tuple[int, ...], deadline: float) -> None:
        self._check_time()
        workload, mesh, settings = self.workload, self.mesh, self.settings
        self.joined_axes, self.strategy_sets = joined_axes, workload.analysis.strategy_sets(mesh, joined_axes)
        masks = restrict(workload, self.strategy_sets, self.sub_axes, self.constraints, self.staying, joined_axes)
        roles = settings.roles or (None,) * len(mesh)
        roles = tuple(PIPELINE if axis == self.stage_axis else role for axis, role in enumerate(roles))
        hold_to_roles(workload, self.strategy_sets, roles, masks)
        self.variables = Variables(workload, self.strategy_sets, masks, settings.tie_blocks)
        self.pricing = Pricing(
            workload,
            mesh,
            settings,
            self.variables,
            self.recomputation,
            self.bucket_nbytes,
            self.flattens,
            self.cadence,
            self.staying,
        )
        self.problem = self.pricing.problem(deadline)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def limits(self, memory: np.ndarray | float) -> np.ndarray:
        low, high = self.constraints.parameter_share or (None, None)
        total = self.workload.graph.parameter_nbytes
        stored = [np.inf if high is None else high * total, -low * total if low else np.inf]
        return np.array([*np.broadcast_to(memory, 2), *stored])

    def place(self, candidates: Sequence[int], recomputed: Set[Node], prefetch: bool = True) -> Placed:
        bindings, settings = self.variables.bindings, self.settings
        chosen = {binding: int(binding.choices[candidates[binding.variable]]) for binding in set(bindings.values())}
        choices = {node: chosen[binding] for node, binding in bindings.items()}
        return Placed(
            graph=self.workload.graph,
            segments=self.workload.segments,
            sub_axes=self.sub_axes,
            strategy_sets=self.strategy_sets,
            choices=choices,
            recomputed=recomputed,
            offloaded=all_on_host(self.workload, settings, recomputed),
            execution=self._execution(choices, recomputed),
            reduce_dtype=settings.reduce_dtype,
            for_gpu=settings.for_gpu,
            prefetch=prefetch,
            bucket_nbytes=self.bucket_nbytes if prefetch else 0,
            joined_axes=self.joined_axes,
            flattens=self.flattens,
            overlaps_products=prefetch and settings.cluster.overlaps and ASYNC_TP not in settings.without,
            loss_chunk_scale=1,
            compiles=settings.compile,
            neighbours=self.workload.op_options(self.mesh, settings).neighbours,
            per_rank=self.workload.per_rank,
        )

    def _execution(self, choices: Mapping[Node, int], recomputed: Set[Node]) -> Execution:
        return Execution()

    def recomputing(self, placed: Placed, recomputed: Set[Node]) -> Placed:
        """Return `placed` with other nodes recomputed, and with the execution that suits those."""
        return replace(placed, recomputed=recomputed, execution=self._execution(placed.choices, recomputed))

    def simulate(self, placed: Placed) -> Prediction:
        return simulate_step(placed, self.workload.bodies, self.simulator)

    def profile(self, simulation: Prediction) -> Profile:
        assert isinstance(simulation, Simulation)
        return Profile(simulation)

    def varied(self, priced: PricedPlan, placed: Placed, rng: np.random.Generator) -> PricedPlan:
        """Return a random plan with `placed` in place of its own. A subclass draws its own decisions here too."""
        return replace(priced, placed=placed, simulation=self.simulate(placed))

    def priced(self, solution: Solution, kept: Sequence[np.ndarray], prefetch: bool = True) -> PricedPlan:
        candidates = tuple(int(among[candidate]) for among, candidate in zip(kept, solution.candidates, strict=True))
        key = (candidates, solution.level, prefetch)
        if key not in self._simulated:
            if not any(simulation.peak_memory <= self.budget for _, simulation in self._simulated.values()):
                self._check_time()
            placed = self.place(candidates, self.recomputation.recomputed(solution.level, self.workload), prefetch)
            self._simulated[key] = placed, self.simulate(placed)
        return PricedPlan(*self._simulated[key], replace(solution, candidates=candidates))

    def fits(self, priced: PricedPlan) -> bool:
        return priced.simulation.peak_memory <= self.budget

    def fit(self, search: Search, kept: Sequence[np.ndarray], rival: PricedPlan | None = None) -> PricedPlan | None:
        """Return the fastest priced plan that fits the budget, or None, correcting the limits after each simulation.

        As soon as a plan is no faster than `rival`, or time is up, return `rival` with this search's bound.
        """
        best, unmodelled, margin = None, self.unmodelled, 0.0
        for attempt in range(_MAX_FITS):
            solution = search.solve(self.limits(self.budget - unmodelled - margin))
            if solution is None:
                break
            # Simulating every stage again would overrun the limit, or could gain only less than the tolerance.
            if rival and (self.is_late or solution.cost > rival.solution.cost * (1 - self.settings.tolerance)):
                return replace(rival, solution=replace(rival.solution, bound=solution.bound))
            found = self.priced(solution, kept)
            if rival and found.seconds >= rival.seconds:
                return replace(rival, solution=replace(rival.solution, bound=solution.bound))
            previous, unmodelled = unmodelled, found.simulation.peaks - solution.usage[_MEMORY]
            if not self.fits(found):
                margin += attempt * (found.simulation.peak_memory - self.budget)
                is_between = best is not None and attempt < _MAX_FITS - 2  # one more try may land between the two
                is_promising = not rival or found.seconds < _PROMISING * rival.seconds
                if attempt and (self.is_late or not (is_between or is_promising)):
                    break
                continue
            if best is None or found.seconds < best.seconds:
                best, self.unmodelled = found, unmodelled
                rival = best if self._simulates_slowly else None
            unbound = solution.cost <= search.unconstrained_cost * (1 + self.settings.tolerance)
            settled = (previous + margin - unmodelled).max() <= (1 - _CLOSE_FIT) * self.budget
            if unbound or settled or self.is_late:
                break
        return best

    def in_style(self, name: str) -> PricedPlan | None:
        """Return the best plan in one of the standard styles, or None if none fits."""
        kept = candidates_in_style(self.variables, self.styles[name])
        return self.fit(Search(self.problem.restricted(kept), self.settings.tolerance, self.deadline), kept)

    @cached_property
    def _search(self) -> Search:
        return Search(self.problem, self.settings.tolerance, self.deadline)

    @without_collecting()
    def is_no_better_than(self, other: Planner, rival: PricedPlan) -> bool:
        """Return whether the solver alone shows that another mesh's plan is as fast as any on this one.

        It can only where the simulator has agreed with it about that plan.
        """
        if abs(rival.seconds - rival.solution.cost) > _AGREEING * rival.seconds:
            return False
        solution = self._search.solve(self.limits(self.budget - other.unmodelled))
        return bool(solution and solution.cost > rival.solution.cost * (1 - self.settings.tolerance))

    @without_collecting()
    def best(self) -> PricedPlan:
        search = self._search
        best = self._fastest_found(search)
        self.ran_ilp = search.ran_ilp
        if any(isinstance(instr, AsyncProduct) for instr in best.simulation.instructions):
            best = self._or_else(best, overlaps_products=False)
        return self._with_larger_loss_chunks(best)

    def _fastest_found(self, search: Search) -> PricedPlan:
        """Return the fastest of the solver's own plan and those in the standard styles."""
        best = self.fit(search, self.everything) or self._fit_from_leanest(search)
        if self.flattens:  # one long ring may still lose to several short ones
            best = self._or_else(best, flattens=False)
        bound = best.solution.bound
        for name in self.styles:
            if self.is_late:
                break
            found = self.in_style(name)
            if found or not self.is_late:  # running out of time does not show that nothing fits
                self.styled[name] = found
            if found and found.seconds < best.seconds:
                best = found
        return replace(best, solution=replace(best.solution, bound=bound))

    def _with_larger_loss_chunks(self, best: PricedPlan) -> PricedPlan:
        """Return the plan with fewer chunks of its loss, if it has memory to spare and that is faster.

        Each chunk adds to the whole of the head's gradient. On a CPU that costs less than leaving the cache.
        """
        if not self.settings.for_gpu:
            return best
        losses = [instr for instr in best.simulation.instructions if isinstance(instr, ChunkedLoss)]
        seconds = self.cadence.passes * sum(instr.own_seconds(self.settings.cluster) for instr in losses)
        if seconds <= _WORTH_SIMULATING * best.seconds:
            return best
        held = max(instr.workspace_nbytes(best.placed, self.settings.cluster) for instr in losses)
        spare = self.budget - self._peak_with_loss(best.simulation)
        scale = min(int(1 + _SPARE_FOR_LOSS * spare / held), _MOST_LOSS_SCALE)
        return self._or_else(best, loss_chunk_scale=scale) if scale > 1 else best

    def _peak_with_loss(self, simulation: Prediction) -> int:
        """Return the peak bytes of the ranks that compute the loss."""
        return simulation.peak_memory

    def _or_else(self, best: PricedPlan, **changes: Any) -> PricedPlan:
        """Return the plan with `changes` to how it is lowered if that fits and is faster, and otherwise `best`."""
        if self.is_late:
            return best
        placed = replace(best.placed, **changes)
        other = replace(best, placed=placed, simulation=self.simulate(placed))
        return min(filter(self.fits, [best, other]), key=_seconds)

    def _fit_from_leanest(self, search: Search) -> PricedPlan:
        """Return the best plan that fits, starting from the solutions with the least memory, or raise if none does.

        This is for when the solver's estimate of temporaries rules out every plan, so that the simulator must judge.
        """
        if search.solve(self.limits(np.inf)) is None:
            raise out_of_time() if self.is_late else share_out_of_reach(self.workload, self.problem, self.constraints)
        solutions = search.lean(np.array([1.0, 0.5, 0.0, 0.0]), self.limits(np.inf))
        options = [self.priced(solution, self.everything, prefetch=False) for solution in solutions]
        fitting = [option for option in options if self.fits(option)]
        if not fitting:
            if self.is_late and (search.least_usage[:, _MEMORY] <= self.budget).all(1).any():
                raise out_of_time()
            leanest = min(options, key=lambda option: option.simulation.peak_memory)
            raise no_fit(
                self.workload, self.settings, self.constraints, self.budget, leanest.placed, leanest.simulation
            )
        best = min(fitting, key=_seconds)
        overlapped = self.priced(best.solution, self.everything)
        if not self.fits(overlapped):
            return best
        self.unmodelled = overlapped.simulation.peaks - best.solution.usage[_MEMORY]
        return min(filter(None, [overlapped, self.fit(search, self.everything)]), key=_seconds)


def _seconds(priced: PricedPlan) -> float:
    return priced.seconds
