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

from autoparallel.cost.memory import default_budget
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import axes_of, by_batch
from autoparallel.limits import MAX_MICROBATCHES, MAX_STAGES
from autoparallel.microbatches.guess import Guess
from autoparallel.microbatches.loop import Loop, NoMicrobatchesError, batch_rows
from autoparallel.options import AUTO
from autoparallel.schedule.placed import Order
from autoparallel.search.roles import PIPELINE, TENSOR
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.workload import Workload

_ROUNDS, _RUNNERS_UP = (1, 2, 4, 8), 3
_TIE = 1.01
_MOST_COUNTS = 48


class MicrobatchConfig(NamedTuple):
    """One microbatch and pipeline configuration on a mesh, with the guess at its step time."""

    mesh: MeshShape
    loop: Loop
    order: Order = Order()
    guessed_seconds: float = 0.0
    tensor_axis: int | None = None  # in the standard layout that the guess is for


class MicrobatchConfigs:
    """The configurations that one workload allows. It raises NoMicrobatchesError if the request cannot be met."""

    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        constraints: Constraints,
        check_time: Callable[[], None] = lambda: None,
    ) -> None:
        self._workload, self._settings, self._constraints = workload, settings, constraints
        self._rows, asked = batch_rows(workload.graph), settings.microbatches
        self.is_optional = asked in (1, AUTO) and PIPELINE not in settings.roles
        self._counts = [] if self.is_optional else [1]
        if not self.is_optional:
            workload.require_loss()
        if asked == AUTO:
            with contextlib.suppress(NoMicrobatchesError):
                workload.require_loss()
                check_time()
                workload.proof(self._rows, settings.microbatch_statistics)
                self._counts += _even_counts(self._rows)
        elif isinstance(asked, int) and asked > 1:
            if asked > self._rows:
                raise NoMicrobatchesError(f"The batch has {self._rows} rows, too few for {asked} microbatches.")
            workload.proof(self._rows, settings.microbatch_statistics)
            self._counts = [asked]
        check_time()

    def _stage_axes(self, mesh: MeshShape) -> list[int | None]:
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
        return Loop(count, stage_axis, row_ranks, self._settings.microbatch_statistics)

    @cached_property
    def _guess(self) -> Guess:
        return Guess(self._workload, self._settings)

    def _budget(self, mesh: MeshShape) -> int:
        cluster, held = self._settings.cluster, self._settings.held_nbytes
        return self._constraints.budget_nbytes or default_budget(cluster, mesh, True, 1, held)

    def without_microbatches(self, mesh: MeshShape) -> float:
        """Return the guessed time of a step without microbatches. The guess is rough, so it gets twice the budget."""
        budget = 2 * self._budget(mesh)
        return min(self._guess.seconds(mesh, None, wide, 1, Order(), budget) for wide in self._tensor_axes(mesh, None))

    def ranked(
        self, meshes: Sequence[MeshShape], searches_meshes: bool = False, deadline: float = math.inf
    ) -> list[MicrobatchConfig]:
        """Return the configurations, the most promising first.

        The best for each mesh, stage axis and count of microbatches come first, and then their runners-up. Once
        `time.monotonic()` has passed the deadline, the remaining meshes are left out.
        """
        if not self._counts:
            return []
        guess, found, spare = self._guess, list[MicrobatchConfig](), list[MicrobatchConfig]()
        for mesh in meshes:
            if found and time.monotonic() > deadline:
                break
            budget = self._budget(mesh)
            for axis, count in itertools.product(self._stage_axes(mesh), self._counts):
                if searches_meshes and axis not in ((0,) if len(mesh) == 3 else (None, 0)):
                    continue
                options = [
                    (guess.seconds(mesh, axis, wide, count, order, budget), order, wide)
                    for wide in self._tensor_axes(mesh, axis)
                    for order in _orders(1 if axis is None else mesh[axis], count, guess.segments)
                ]
                options.sort(key=lambda option: option[:2])
                best, *others = (
                    MicrobatchConfig(mesh, self.loop(mesh, axis, count), o, s, w) for s, o, w in options[:_RUNNERS_UP]
                )
                found.append(best)
                spare += others
        tied = _TIE * min((config.guessed_seconds for config in found), default=0.0)
        return [
            config
            for configs in (found, spare)
            for config in sorted(configs, key=lambda config: _promise(config, tied))
        ]

    def _tensor_axes(self, mesh: MeshShape, stage_axis: int | None) -> list[int | None]:
        roles, last = self._settings.roles or (None,) * len(mesh), len(mesh) - 1
        if TENSOR in roles:
            return [roles.index(TENSOR)]
        return [None, *[last] * (roles[last] is None and last != stage_axis and mesh[last] > 1)]

    def drawn(self, mesh: MeshShape, rng: np.random.Generator) -> MicrobatchConfig | None:
        """Return a random configuration, or None for a step without microbatches. Counts need not divide the rows."""
        if not self._counts or (self.is_optional and rng.random() < 0.15):
            return None
        axes, is_free = self._stage_axes(mesh), self._settings.microbatches == AUTO and self._counts[-1] > 1
        axis = axes[rng.integers(len(axes))]
        count = int(rng.integers(1 + (axis is None), min(self._rows, 7) + 1)) if is_free else self._counts[-1]
        order = Order(int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 2])), bool(rng.random() < 0.5))
        return MicrobatchConfig(mesh, self.loop(mesh, axis, count), Order() if axis is None else order)


def _even_counts(rows: int) -> list[int]:
    """Return the counts of microbatches that divide the rows, or an even spread of them if there are very many."""
    counts = [count for count in range(2, min(rows, MAX_MICROBATCHES) + 1) if rows % count == 0]
    return counts[:: -math.ceil(len(counts) / _MOST_COUNTS) or 1][::-1]


def _promise(config: MicrobatchConfig, tied: float) -> tuple[float, int, int]:
    """Return a sort key: the guessed time, and among ties or where nothing fits, the most microbatches.

    More microbatches take less memory.
    """
    return max(config.guessed_seconds, tied), -config.loop.count, -config.mesh[-1]


def _orders(stages: int, count: int, segments: int) -> Iterator[Order]:
    for rounds, lead, defers in itertools.product(_ROUNDS, (1, 2), (False, True)):
        is_plain = (rounds, lead, defers) == Order()
        if is_plain or (stages > 1 and (rounds == 1 or (count >= stages and rounds * stages <= segments))):
            yield Order(rounds, lead, defers)
