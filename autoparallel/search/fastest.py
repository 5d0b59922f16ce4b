"""Choose the fastest plan among several meshes and microbatch configurations, within one time limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.limits import MAX_NBYTES, require_within
from autoparallel.microbatches.configs import MicrobatchConfig, MicrobatchConfigs
from autoparallel.search.clock import Clock
from autoparallel.search.meshes import sub_axes_to_try
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload

_CLEARLY_FASTER = 0.995  # sub-axes take groups of their own, so they must gain more than the solver's tolerance
# This many microbatch configurations are tried, or fewer once the graphs with a plan have this many nodes.
_MOST_CONFIGS, _SOLVED_NODES = 3, 15_000
_UNGUESSED = 1.05  # a simulated step is at least this much longer than its guess
_LEANER = (4, 32)  # the reserve configurations have this many times the microbatches
_HOPELESS = 1.5  # a step without microbatches that is guessed this much slower is solved only if nothing else fits
_RANKING_SHARE = 0.4  # the share of the time limit that ranking the configurations may take
_MOST_SHARES = 4  # the remaining time is divided into at most this many shares, of which a view gets one


class View(NamedTuple):
    """One problem to solve: a workload on a mesh, with optional sub-axes and a microbatch configuration."""

    workload: Workload
    mesh: MeshShape
    sub_axes: tuple[tuple[int, ...], ...] = ()
    config: MicrobatchConfig | None = None
    is_reserve: bool = False  # tried only if nothing fits yet, or the guess has proved far too hopeful

    def planner(self, settings: Settings, constraints: Constraints, clock: Clock | None = None) -> Planner:
        return Planner(self.workload, self.mesh, settings, constraints, self.sub_axes, self.config, clock)


def views_of(workload: Workload, mesh: MeshShape, settings: Settings) -> list[View]:
    """Return a view of the mesh as it is and, where that is allowed, one with its axis divided into sub-axes.

    It is not allowed with dynamic sizes, which may shard unevenly, nor where roles or the model's own collectives name
    the axes.
    """
    sub_axes = sub_axes_to_try(mesh, settings.cluster)
    is_fixed = settings.dynamic or workload.has_regions or any(settings.roles)
    whole = View(workload, mesh)
    return [whole, whole._replace(sub_axes=sub_axes)] if sub_axes and not is_fixed else [whole]


def fastest_plan(
    views: Sequence[View], settings: Settings, constraints: Constraints, deeper: Sequence[MeshShape] | None = None
) -> tuple[Planner, PricedPlan]:
    """Return the planner and the fastest plan over the views and their microbatch and pipeline configurations.

    `deeper` has further mesh shapes to try for pipelines.
    """
    clock = Clock(settings.time_limit)
    nbytes = sum(value.nbytes for value in views[0].workload.graph.users if not value.node.is_view)
    require_within(nbytes, MAX_NBYTES, "The step", "bytes in its tensors")
    return fastest(_with_microbatches(views, settings, constraints, deeper, clock), settings, constraints, clock)


def _with_microbatches(
    views: Sequence[View],
    settings: Settings,
    constraints: Constraints,
    deeper: Sequence[MeshShape] | None,
    clock: Clock,
) -> list[View]:
    """Return the views to try, in order: those without microbatches, if allowed, and the best configurations.

    The views without microbatches go last if they are guessed to be far slower.
    """
    workload = views[0].workload
    allowed = MicrobatchConfigs(workload, settings, constraints, clock.check)
    meshes = [*dict.fromkeys(view.mesh for view in views if view.workload is workload), *(deeper or ())]
    ranked = allowed.ranked(meshes, deeper is not None, clock.deadline - (1 - _RANKING_SHARE) * settings.time_limit)
    configs = ranked[:_MOST_CONFIGS]
    reserves = [View(workload, config.mesh, (), config, True) for config in _reserves(configs, ranked[_MOST_CONFIGS:])]
    looped = [View(workload, config.mesh, (), config) for config in configs]
    if not allowed.is_optional:
        return [*looped, *reserves]
    shallow = (allowed.without_microbatches(view.mesh) for view in views)
    is_hopeless = bool(configs) and _HOPELESS * configs[0].guessed_seconds < min(shallow)
    return [*looped, *reserves, *views] if is_hopeless else [*views, *looped, *reserves]


def _reserves(tried: Sequence[MicrobatchConfig], others: Sequence[MicrobatchConfig]) -> list[MicrobatchConfig]:
    """Return the fallback configurations: the best with no pipeline, and the best with many more microbatches."""
    most, limit = (max((config.loop.count for config in configs), default=1) for configs in (tried, others))
    counts = [min(factor * most, limit) for factor in _LEANER if limit > most]
    flat = [config for config in (*tried, *others) if config.loop.stage_axis is None][:1]
    return list(
        dict.fromkeys([*flat, *(next(config for config in others if config.loop.count >= count) for count in counts)])
    )


def _is_worth_solving(view: View, best: PricedPlan, solved: int) -> bool:
    seconds = best.simulation.step_time
    if view.config and view.is_reserve:
        return bool(best.placed.execution.iterations) and _HOPELESS * view.config.guessed_seconds < seconds
    return not view.config or (solved <= _SOLVED_NODES and _UNGUESSED * view.config.guessed_seconds <= seconds)


def fastest(
    views: Sequence[View], settings: Settings, constraints: Constraints, clock: Clock
) -> tuple[Planner, PricedPlan]:
    best: tuple[Planner, PricedPlan] | None = None
    failures: list[InfeasibleError | TimeoutError] = []
    solved, tried = 0, list[MicrobatchConfig | None]()
    for at, view in enumerate(views):
        left = 1 + sum(not other.is_reserve for other in views[at + 1 :])
        seconds = clock.seconds_left / min(left, _MOST_SHARES)
        if best and (seconds <= 0 or (views[0].config and not view.config)):
            break
        if (view.config and view.config in tried) or (best and not _is_worth_solving(view, best[1], solved)):
            continue
        tried.append(view.config)
        try:
            planner = view.planner(replace(settings, time_limit=max(seconds, 1e-6)), constraints, clock)
            found = planner.best()
        except (InfeasibleError, TimeoutError) as error:
            failures.append(error)
            continue
        solved += len(planner.workload.graph.nodes) if view.config else 0
        margin = _CLEARLY_FASTER if view.sub_axes or view.config else 1
        if best is None or found.simulation.step_time < margin * best[1].simulation.step_time:
            best = planner, found
    if best is None:
        raise min(failures, key=lambda error: getattr(error, "smallest_nbytes", 0))  # a timeout first: a plan may fit
    return best
