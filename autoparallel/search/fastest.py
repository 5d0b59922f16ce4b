"""Choose the fastest plan among several meshes, within one time limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.search.clock import Clock
from autoparallel.search.infeasible import out_of_time
from autoparallel.search.meshes import sub_axes_to_try
from autoparallel.search.offloading import LEAST_GAIN, fits_host, settled
from autoparallel.search.on_host import ACTIVATIONS
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.workload import Workload

_CLEARLY_FASTER = 0.995  # a view that is not plain must beat one that is by more than the solver's tolerance
_MOST_SHARES = 4  # the remaining time is divided into at most this many shares, of which a view gets one


@dataclass(frozen=True)
class View:
    """One problem to solve: a workload on a mesh, with optional sub-axes. A subclass has a planner of its own."""

    workload: Workload
    mesh: MeshShape
    sub_axes: tuple[tuple[int, ...], ...] = ()
    may_reshape: bool = False  # whether only the number of devices is given, and the graph holds for any mesh
    needs_host: bool = False  # whether it fits only with activations on the host

    @property
    def is_plain(self) -> bool:
        """Whether a plan needs nothing beyond the mesh's own process groups and one forward and backward."""
        return not self.sub_axes

    def planner(self, settings: Settings, constraints: Constraints, clock: Clock | None = None) -> Planner:
        return Planner(self.workload, self.mesh, self._own(settings), constraints, self.sub_axes, clock)

    def _own(self, settings: Settings) -> Settings:
        return replace(settings, on_host=(ACTIVATIONS,)) if self.needs_host else settings


def views_of(workload: Workload, mesh: MeshShape, settings: Settings) -> list[View]:
    """Return a view of the mesh as it is and, where that is allowed, one with its axis divided into sub-axes.

    It is not allowed with dynamic sizes, which may shard unevenly, nor where roles or the model's own collectives name
    the axes.
    """
    sub_axes = sub_axes_to_try(mesh, settings.cluster)
    is_fixed = settings.dynamic or workload.has_regions or any(settings.roles)
    whole = View(workload, mesh)
    return [whole, View(workload, mesh, sub_axes)] if sub_axes and not is_fixed else [whole]


class _Solved(NamedTuple):
    planner: Planner
    priced: PricedPlan
    is_plain: bool

    @property
    def seconds(self) -> float:
        """The plan's time, with what it must gain to be worth offloading."""
        return self.priced.seconds / (1 - LEAST_GAIN * bool(self.priced.placed.offloaded))


def _faster(first: _Solved | None, second: _Solved) -> _Solved:
    if first is None or second.seconds < first.seconds * (_CLEARLY_FASTER if first.is_plain > second.is_plain else 1):
        return second
    return first


class Fastest:
    """The fastest plan of the views that have been solved so far.

    If it `settles`, it chooses for each tensor whether it waits on the host. That takes several simulations, so it is
    done only for the fastest of the views that were solved since `best` was last read.
    """

    def __init__(self, settings: Settings, constraints: Constraints, clock: Clock, settles: bool = True) -> None:
        self._settings, self._constraints, self._clock, self._settles = settings, constraints, clock, settles
        self._best: _Solved | None = None
        self._latest: _Solved | None = None
        self.fitted: set[View] = set()
        self.failures: dict[View, InfeasibleError | TimeoutError] = {}

    @property
    def has_plan(self) -> bool:
        return bool(self._best or self._latest)

    @property
    def best(self) -> tuple[Planner, PricedPlan] | None:
        if latest := self._latest:
            if self._settles:
                latest = latest._replace(priced=settled(latest.planner, latest.priced))
            if not self._best or fits_host(latest.planner, latest.priced):
                self._best = _faster(self._best, latest)
            self._latest = None
        return (self._best.planner, self._best.priced) if self._best else None

    @property
    def step_time(self) -> float:
        return self.best[1].simulation.step_time if self.best else math.inf

    def solve(self, view: View, later: int) -> InfeasibleError | TimeoutError | None:
        """Solve a view, leaving time for `later` others, and return its error if it has no plan."""
        seconds, rival = self._clock.seconds_left / min(1 + later, _MOST_SHARES), self._latest
        if self.has_plan and seconds <= 0:
            return None
        try:
            settings = replace(self._settings, time_limit=max(seconds, 1e-6))
            planner = view.planner(settings, self._constraints, self._clock)
            if rival and rival.is_plain and view.is_plain and planner.is_no_better_than(rival.planner, rival.priced):
                return None
            self._latest = _faster(rival, _Solved(planner, planner.best(), view.is_plain))
            self.fitted.add(view)
        except (InfeasibleError, TimeoutError) as error:
            self.failures[view] = error
            return error
        return None

    def solve_each(self, views: Sequence[View], later: int = 0) -> None:
        for at, view in enumerate(views, 1):
            self.solve(view, len(views) - at + later)

    def result(self) -> tuple[Planner, PricedPlan]:
        """Return the fastest plan, or raise a timeout if there was one, or else the error of the leanest view."""
        if self.best is None:
            error = min(self.failures.values(), key=lambda error: getattr(error, "smallest_nbytes", 0))
            raise out_of_time(self.failures.values()) if isinstance(error, TimeoutError) else error
        return self.best
