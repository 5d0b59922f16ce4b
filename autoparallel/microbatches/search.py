"""Search the microbatch and pipeline configurations, beside the plans that have neither."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Sequence

import numpy as np

from autoparallel.microbatches.configs import MicrobatchConfigs, Ranked
from autoparallel.microbatches.loop import NoMicrobatchesError
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.microbatches.workload import LoopWorkload, proof_of, require_loss
from autoparallel.options import AUTO
from autoparallel.search.clock import Clock
from autoparallel.search.fastest import Fastest, View
from autoparallel.search.infeasible import REMEDIES
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.randomise import random_of, random_plan
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload

# This many configurations are solved, or fewer once the graphs with a plan have this many nodes.
_MOST_CONFIGS, _SOLVED_NODES = 3, 15_000
_SURPRISING = 1.03  # a graph counts only half if no plan comes this close to its guess, so that another gets its turn
# Once this many meshes need this many times the budget without microbatches, the others are only a last resort.
_MOST_MISSES, _FAR_OVER = 2, 1.3
_CLEAR_GAIN = 0.9  # one that was passed over is solved after all, if it promises this share of the best plan's time
_RANKING_SHARE = 0.4  # the share of the time limit that ranking the configurations may take


def fastest_plan(
    views: Sequence[View], settings: Settings, constraints: Constraints, settles: bool = True
) -> tuple[Planner, PricedPlan]:
    """Return the planner and the fastest plan over the views and their microbatch and pipeline configurations.

    Each is solved only if its guess is faster than the best plan so far. `settles` is that of `Fastest`.
    """
    clock = Clock(settings.time_limit)
    fastest = Fastest(settings, constraints, clock, settles)
    allowed = MicrobatchConfigs(views, settings, constraints, clock.check)
    ranked, hopeful = allowed.ranking(clock.deadline - (1 - _RANKING_SHARE) * settings.time_limit)
    plain = list(views) if allowed.is_optional else []
    plain_seconds = allowed.without_microbatches() if plain and ranked else 0.0
    misses = 0
    while plain and misses < _MOST_MISSES and (not ranked or plain_seconds <= ranked[0].seconds):
        view = plain.pop(0)
        error = fastest.solve(view, len(plain) + min(len(ranked), _MOST_CONFIGS))
        excess = getattr(error, "smallest_nbytes", 0) / constraints.budget(settings, view.mesh, 1)
        misses += bool(ranked and not fastest.has_plan and _FAR_OVER < excess < math.inf)
    _solve_configs(ranked, fastest, settings, constraints)
    if plain_seconds <= fastest.step_time and (misses < _MOST_MISSES or not fastest.best):
        fastest.solve_each(plain)
    _solve_passed_over(ranked, fastest)
    # Those that fit only by offloading come last, since the guess at them is the least sure.
    offloading = allowed.needing_host(hopeful, fastest.failures, _to_beat(ranked, fastest)) if fastest.best else []
    for view in offloading[:_MOST_CONFIGS]:
        if not isinstance(fastest.solve(view, 0), InfeasibleError):
            break
    return fastest.result()


def _solve_configs(ranked: list[Ranked], fastest: Fastest, settings: Settings, constraints: Constraints) -> None:
    """Solve the first few configurations, and then ever leaner ones for as long as none fits.

    One that does not fit shows how much memory the guess misses. Those that would then be over the budget go last.
    """
    tried, nodes, leanest = 0, 0, 0.0
    while ranked and nodes <= _SOLVED_NODES:
        (seconds, least_nbytes, config), *ranked = ranked
        if (tried := tried + 1) > _MOST_CONFIGS and (fastest.best or least_nbytes >= leanest):
            break
        if fastest.best and seconds >= fastest.step_time:
            continue
        error = fastest.solve(config, min(len(ranked), max(_MOST_CONFIGS - tried, 0)))
        is_surprising = fastest.step_time > _SURPRISING * seconds
        nodes += 0 if error else len(config.workload.graph.nodes) // (1 + is_surprising)
        if (needed := getattr(error, "smallest_nbytes", math.inf)) < math.inf:
            leanest = min(leanest or math.inf, least_nbytes)
            ranked = _fitting_first(ranked, least_nbytes * config.budget(settings, constraints) / needed)
        elif is_surprising:
            ranked = _unlike_first(ranked, config)


def _solve_passed_over(ranked: Sequence[Ranked], fastest: Fastest) -> None:
    """Look between a lean plan and the configurations that did not fit, for one that is clearly faster.

    The guess may have missed less of their memory. So the fastest is tried, and then the fastest of the leaner half.
    """
    for most_of in (max, statistics.median_low) if fastest.best else ():
        too_large = min((each.least_nbytes for each in ranked if each.config in fastest.failures), default=0.0)
        most_seconds = min(_CLEAR_GAIN * fastest.step_time, _to_beat(ranked, fastest))
        between = [each for each in ranked if each.least_nbytes < too_large and each.seconds < most_seconds]
        if not between:
            return
        most_nbytes = most_of([each.least_nbytes for each in between])
        fastest.solve(next(each.config for each in between if each.least_nbytes <= most_nbytes), 0)


def _to_beat(ranked: Sequence[Ranked], fastest: Fastest) -> float:
    """Return the seconds that a guess must beat: those of the best plan, or the guess at one that fitted."""
    return min([fastest.step_time, *(each.seconds for each in ranked if each.config in fastest.fitted)])


def _unlike_first(ranked: list[Ranked], solved: MicrobatchConfig) -> list[Ranked]:
    """Put first the best that differs from `solved` in more than its batch axes. The others may share its error."""

    def outline(config: MicrobatchConfig) -> tuple[object, ...]:
        axes = config.loop.stage_axis, config.tensor_axis, config.context_axis
        return config.loop.count, config.order, *(axis is not None and config.mesh[axis] for axis in axes)

    at = next((at for at, each in enumerate(ranked) if outline(each.config) != outline(solved)), 0)
    return ranked[at : at + 1] + ranked[:at] + ranked[at + 1 :]


def _fitting_first(ranked: list[Ranked], most_nbytes: float) -> list[Ranked]:
    """Return those that are guessed to need at most `most_nbytes` in the same order, and then the leanest first."""
    return sorted(ranked, key=lambda each: max(each.least_nbytes, most_nbytes))


def any_plan(
    views: Sequence[View], settings: Settings, constraints: Constraints, seed: int
) -> tuple[Planner, PricedPlan]:
    """Return a planner and a random feasible plan, under a random one of the configurations that are allowed."""
    if config := MicrobatchConfigs(views, settings, constraints).drawn(np.random.default_rng([seed, 1])):
        with contextlib.suppress(*[InfeasibleError] * (settings.microbatches == AUTO)):
            planner = config.planner(settings, constraints)
            return planner, random_plan(planner, seed)
    if settings.microbatches == AUTO and (config or constraints.budget_nbytes):  # a random configuration may not fit
        planner, _ = fastest_plan(views, settings, constraints, settles=False)
        return planner, random_plan(planner, seed)
    return random_of(views, settings, constraints, seed)


def _advice(workload: Workload, settings: Settings) -> str:
    whole, count = workload.whole, workload.loop.count if isinstance(workload, LoopWorkload) else 1
    if settings.microbatches != AUTO and whole.rows > count:
        with contextlib.suppress(NoMicrobatchesError):
            require_loss(whole)
            proof_of(whole, whole.rows, settings.microbatch_statistics)
            return 'split the batch, with microbatches="auto"'
    return ""


REMEDIES.append(_advice)
