"""List the microbatch and pipeline configurations that the user allows, and rank them by a guess at their time."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import axes_of, by_batch
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.limits import MAX_MICROBATCHES, MAX_STAGES
from autoparallel.microbatches.guess import Guess
from autoparallel.microbatches.loop import Loop, NoMicrobatchesError, Order, stages_of
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.microbatches.workload import proof_of, require_loss
from autoparallel.options import AUTO
from autoparallel.search.fastest import View
from autoparallel.search.meshes import mesh_shapes
from autoparallel.search.on_host import CASTS
from autoparallel.search.roles import PIPELINE, TENSOR
from autoparallel.search.settings import Constraints, Settings

_ROUNDS = (1, 2, 4, 8)
_MOST_COUNTS, _MOST_SEARCHED_STAGES = 48, 64


class Ranked(NamedTuple):
    """A configuration with the guess at its step, which takes forever if it does not fit."""

    seconds: float
    least_nbytes: float
    config: MicrobatchConfig


class MicrobatchConfigs:
    """The configurations that the first view allows. It raises NoMicrobatchesError if the request cannot be met."""

    def __init__(
        self,
        views: Sequence[View],
        settings: Settings,
        constraints: Constraints,
        check_time: Callable[[], None] = lambda: None,
    ) -> None:
        self._views, self._settings, self._constraints = views, settings, constraints
        self._workload = workload = views[0].workload
        self._rows, asked = workload.rows, settings.microbatches
        self.is_optional = asked in (1, AUTO) and PIPELINE not in settings.roles
        self._counts = [] if self.is_optional else [1]
        if not self.is_optional:
            require_loss(workload)
        if asked == AUTO:
            with contextlib.suppress(NoMicrobatchesError):
                require_loss(workload)
                check_time()
                proof_of(workload, self._rows, settings.microbatch_statistics)
                self._counts += _even_counts(self._rows)
        elif isinstance(asked, int) and asked > 1:
            if asked > self._rows:
                raise NoMicrobatchesError(f"The batch has {self._rows} rows, too few for {asked} microbatches.")
            proof_of(workload, self._rows, settings.microbatch_statistics)
            self._counts = [asked]
        check_time()

    def _stage_axes(self, mesh: MeshShape) -> list[int | None]:
        if self._workload.per_rank:  # a stage would need the other ranks' batches
            return [None]
        roles = self._settings.roles or (None,) * len(mesh)
        if PIPELINE in roles:
            return [roles.index(PIPELINE) if mesh[roles.index(PIPELINE)] > 1 else None]
        is_free = self._settings.microbatches == AUTO and not self._workload.has_regions
        free = (axis for axis, role in enumerate(roles) if is_free and role is None)
        return [None, *(axis for axis in free if 1 < mesh[axis] <= MAX_STAGES)]

    def loop(self, mesh: MeshShape, stage_axis: int | None, count: int) -> Loop:
        first = next((node for node in self._workload.graph.of_kind("input") if node.result.ndim), None)
        codes = self._constraints.inputs.get(int(first.key or 0)) if first else None
        axes = axes_of(codes or by_batch(1, len(mesh)), 0)
        row_ranks = math.prod(mesh[axis] for axis in axes) if stage_axis not in axes else 1
        recasts = CASTS in self._settings.on_host and stage_axis is None
        return Loop(count, stage_axis, row_ranks, self._settings.microbatch_statistics, recasts)

    @cached_property
    def _guess(self) -> Guess:
        return Guess(self._workload, self._settings, self._views[0].mesh)

    def without_microbatches(self) -> float:
        """Return a guess at the least time that any of the views takes without microbatches."""
        budgets = ((view, self._constraints.budget(self._settings, view.mesh, 1)) for view in self._views)
        return min(self._guess.at_best(SubAxes.of(view.mesh, view.sub_axes), budget) for view, budget in budgets)

    def _meshes(self) -> list[MeshShape]:
        """Return the views' meshes and, if the shape is free, the further ones that have a first axis for stages."""
        first, cluster = self._views[0], self._settings.cluster
        meshes, devices = [view.mesh for view in self._views if view.workload is first.workload], math.prod(first.mesh)
        for depth in range(2, min(devices, _MOST_SEARCHED_STAGES + 1)) if first.may_reshape else ():
            deeper = [(depth, *mesh) for mesh in mesh_shapes(devices // depth, cluster) if devices % depth == 0]
            meshes += [mesh for mesh in deeper if not self._constraints.pins or len(mesh) == len(first.mesh)]
        return list(dict.fromkeys(meshes))

    def ranked(self, deadline: float) -> list[Ranked]:
        """Return the configurations, the fastest by the guess first, and then those that do not fit, leanest first.

        The best for each mesh, stage axis and count of microbatches come before all their runners-up. Once
        `time.monotonic()` has passed the deadline, the remaining meshes are left out.
        """
        found, spare = list[Ranked](), list[Ranked]()
        for mesh in self._meshes() if self._counts else ():
            if found and time.monotonic() > deadline:
                break
            for axis, count in itertools.product(self._stage_axes(mesh), self._counts):
                if not self._views[0].may_reshape or axis == 0 or (axis is None and len(mesh) < 3):
                    best, *others = sorted(self._guessed(mesh, self.loop(mesh, axis, count)), key=_promise)
                    found.append(best)
                    spare += others
        return sorted(found, key=_promise) + sorted(spare, key=_promise)

    def _guessed(self, mesh: MeshShape, loop: Loop) -> Iterator[Ranked]:
        stages = stages_of(mesh, loop.stage_axis)
        budget = self._constraints.budget(self._settings, mesh, stages)
        for axis in self._tensor_axes(mesh, loop.stage_axis):
            for order in _orders(stages, loop.count, len(self._workload.segments.names)):
                config = MicrobatchConfig(self._workload, mesh, loop=loop, order=order, tensor_axis=axis)
                yield Ranked(*self._guess.of(config, budget), config)

    def _tensor_axes(self, mesh: MeshShape, stage_axis: int | None) -> list[int | None]:
        roles, last = self._settings.roles or (None,) * len(mesh), len(mesh) - 1
        if TENSOR in roles:
            return [roles.index(TENSOR)]
        return [None, *[last] * (roles[last] is None and last != stage_axis and mesh[last] > 1)]

    def drawn(self, rng: np.random.Generator) -> MicrobatchConfig | None:
        """Return a random configuration, or None for a step without microbatches. Counts need not divide the rows."""
        if not self._counts or (self.is_optional and rng.random() < 0.15):
            return None
        mesh = self._views[0].mesh
        axes, is_free = self._stage_axes(mesh), self._settings.microbatches == AUTO and self._counts[-1] > 1
        axis = axes[rng.integers(len(axes))]
        count = int(rng.integers(1 + (axis is None), min(self._rows, 7) + 1)) if is_free else self._counts[-1]
        order = Order(int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 2])), bool(rng.random() < 0.5))
        loop = self.loop(mesh, axis, count)
        return MicrobatchConfig(self._workload, mesh, loop=loop, order=Order() if axis is None else order)


def _even_counts(rows: int) -> list[int]:
    """Return the counts of microbatches that divide the rows, or an even spread of them if there are very many."""
    counts = [count for count in range(2, min(rows, MAX_MICROBATCHES) + 1) if rows % count == 0]
    return counts[:: -math.ceil(len(counts) / _MOST_COUNTS) or 1][::-1]


def _promise(ranked: Ranked) -> tuple[float, float]:
    return ranked.seconds, ranked.least_nbytes


def _orders(stages: int, count: int, segments: int) -> Iterator[Order]:
    for rounds, lead, defers in itertools.product(_ROUNDS, (1, 2), (False, True)):
        is_plain = (rounds, lead, defers) == Order()
        if is_plain or (stages > 1 and (rounds == 1 or (count >= stages and rounds * stages <= segments))):
            yield Order(rounds, lead, defers)
