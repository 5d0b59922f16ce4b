"""List the microbatch and pipeline configurations that the user allows, and rank them by a guess at their time."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import axes_of, by_batch
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.limits import MAX_MICROBATCHES, MAX_STAGES
from autoparallel.microbatches.guess import Guess, StandardLayout
from autoparallel.microbatches.loop import Loop, NoMicrobatchesError, Order, stages_of
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.microbatches.workload import proof_of, require_loss
from autoparallel.options import AUTO
from autoparallel.search.fastest import View
from autoparallel.search.meshes import mesh_shapes, wider_shapes
from autoparallel.search.offloading import may_offload
from autoparallel.search.on_host import CASTS
from autoparallel.search.roles import CONTEXT, PIPELINE, TENSOR
from autoparallel.search.settings import Constraints, Settings

_ROUNDS = (1, 2, 4, 8)
_MOST_COUNTS, _MOST_SEARCHED_STAGES = 12, 64
_LEAST_POSITIONS = 1024  # that a searched context axis leaves to each rank
_TIGHT = 0.75  # from this share of the budget on, casting the weights for each microbatch is considered
_HOPELESS = 1.25  # pipeline orders are not compared where the work alone takes this many times the best guess so far


class Ranked(NamedTuple):
    """A configuration with the guess at its step, which takes forever if it does not fit."""

    seconds: float
    least_nbytes: float
    config: MicrobatchConfig


class Ranking(NamedTuple):
    """The configurations in the order in which to solve them, and all that would be of use, if they fitted."""

    ranked: list[Ranked]
    hopeful: list[Ranked]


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
        self._counts, self._is_searched = [] if self.is_optional else [1], False
        if not self.is_optional:
            require_loss(workload)
        if asked == AUTO:
            with contextlib.suppress(NoMicrobatchesError):
                require_loss(workload)
                check_time()
                proof_of(workload, self._rows, settings.microbatch_statistics)
                self._is_searched = self._rows > 1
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

    def _layouts(self) -> Iterator[StandardLayout]:
        """Yield the standard layouts on the views' meshes and, if the shape is free, on meshes of up to four axes."""
        first = self._views[0]
        meshes = list(dict.fromkeys(view.mesh for view in self._views if view.workload is first.workload))
        for mesh in meshes:
            for axis in self._stage_axes(mesh):
                if not first.may_reshape or axis in (None, 0):
                    yield from self._on_mesh(mesh, axis)
        for each in self._reshaped(math.prod(first.mesh)) if first.may_reshape else ():
            is_allowed = not self._constraints.pins or len(each.mesh) == len(first.mesh)
            if is_allowed and each.mesh not in meshes and each.stage_axis in self._stage_axes(each.mesh):
                yield each

    def _on_mesh(self, mesh: MeshShape, stage_axis: int | None) -> Iterator[StandardLayout]:
        """Yield the layouts that give the last free axis to tensor parallelism, and it or the one before to context."""
        roles = self._settings.roles or (None,) * len(mesh)
        free = [axis for axis, role in enumerate(roles) if role is None and axis != stage_axis and mesh[axis] > 1]
        free = [] if self._workload.per_rank else free
        for tensor in [roles.index(TENSOR)] if TENSOR in roles else [None, *free[-1:]]:
            left = [axis for axis in free if axis != tensor and self._guess.positions >= mesh[axis]]
            for context in [roles.index(CONTEXT)] if CONTEXT in roles else [None, *left[-1:]]:
                yield StandardLayout(mesh, stage_axis, tensor, context)

    def _reshaped(self, devices: int) -> Iterator[StandardLayout]:
        """Yield the layouts whose axes are some of pipeline, data, context and tensor, in that order."""
        cluster, guess = self._settings.cluster, self._guess
        for stages in (size for size in range(1, min(devices, _MOST_SEARCHED_STAGES) + 1) if devices % size == 0):
            head, axis = ((stages,), 0) if stages > 1 else ((), None)
            shapes = mesh_shapes(devices // stages, cluster)
            for shape in shapes + wider_shapes(devices // stages, cluster) * guess.has_experts:
                if stages < devices:
                    yield from self._on_mesh((*head, *shape), axis)
            for outer, *inner in shapes:
                for context in (1 << n for n in range(1, (guess.positions // _LEAST_POSITIONS).bit_length())):
                    if outer % context == 0 and context < outer and (inner or context > cluster.devices_per_node):
                        mesh = (*head, outer // context, context, *inner)
                        yield StandardLayout(mesh, axis, len(mesh) - 1 if inner else None, len(head) + 1)

    def ranking(self, deadline: float) -> Ranking:
        """Rank the configurations, the fastest by the guess first, and then those that do not fit, leanest first.

        The best for each layout and count of microbatches come before all their runners-up. So do those with the fewest
        axes among the ones that are guessed alike. Once `time.monotonic()` has passed the deadline, the remaining
        layouts are left out.
        """
        found, spare, least = dict[tuple[float, float], Ranked](), list[Ranked](), math.inf
        hopeful = list[Ranked]()
        for layout in self._layouts() if self._counts or self._is_searched else ():
            if found and time.monotonic() > deadline:
                break
            for count in self._counts_for(layout):
                is_hopeless = self._guess.work(layout, count) > _HOPELESS * least
                guessed = list(self._guessed(layout, count, compares_orders=not is_hopeless))
                hopeful += () if is_hopeless else guessed
                best, *others = sorted(guessed, key=_promise)
                if self._plain_view(best.config):  # the search solves that view itself
                    continue
                twin = found.setdefault((round(best.seconds, 6), round(best.least_nbytes)), best)
                spare += others if twin is best else ()
                least = min(least, best.seconds)
        return Ranking(sorted(found.values(), key=_promise) + sorted(spare, key=_promise), hopeful)

    def needing_host(self, hopeful: Sequence[Ranked], failed: Container[View], most_seconds: float) -> list[View]:
        """Return those that are too large, but promise to beat `most_seconds` with offloading, the fastest first.

        One is too large if the guess says so, or if it is among those that have `failed` to fit.
        """
        guesses = dict[View, float]()
        for guessed, _, config in hopeful if may_offload(self._settings) and not self._settings.on_host else ():
            if guessed < math.inf and (self._plain_view(config) or config) not in failed:
                continue
            budget = config.budget(self._settings, self._constraints)
            for each in (config, *self._recasting(config)):
                if (seconds := self._guess.of(replace(each, needs_host=True), budget)[0]) < most_seconds:
                    view = replace(self._plain_view(each) or each, needs_host=True)
                    guesses[view] = min(seconds, guesses.get(view, math.inf))
        return sorted(guesses, key=guesses.__getitem__)

    def _counts_for(self, layout: StandardLayout) -> list[int]:
        if not self._is_searched:
            return self._counts
        counts = _even_counts(self._guess.rows_of_a_rank(layout))
        if layout.context_axis is not None and not any(self._settings.roles):
            counts = counts[-1:]  # while a rank has several rows at a time, it is cheaper to split those
        return counts

    def _plain_view(self, config: MicrobatchConfig) -> View | None:
        """Return the view whose step is that of this configuration, if it has one microbatch and no pipeline."""
        is_plain = self.is_optional and config.loop.count == 1 and config.loop.stage_axis is None
        return next((view for view in self._views if is_plain and view.mesh == config.mesh), None)

    def _guessed(self, layout: StandardLayout, count: int, compares_orders: bool) -> Iterator[Ranked]:
        mesh, stage_axis, tensor_axis, context_axis = layout
        stages, loop = stages_of(mesh, stage_axis), self.loop(mesh, stage_axis, count)
        for order in _orders(stages, count, len(self._workload.segments.names)) if compares_orders else [Order()]:
            config = MicrobatchConfig(
                self._workload, mesh, loop=loop, order=order, tensor_axis=tensor_axis, context_axis=context_axis
            )
            budget = config.budget(self._settings, self._constraints)
            yield (found := Ranked(*self._guess.of(config, budget), config))
            if _TIGHT * budget < found.least_nbytes <= budget:
                yield from (Ranked(*self._guess.of(each, budget), each) for each in self._recasting(config))

    def _recasting(self, config: MicrobatchConfig) -> Iterator[MicrobatchConfig]:
        """Yield the configuration with the weights cast for each microbatch, if that would change it.

        A cast copy of all shards, beside the gradients' sums, may take the room that prefetching needs.
        """
        loop = config.loop
        if self._settings.param_dtype and loop.stage_axis is None and loop.count > 1 and not loop.recasts:
            yield replace(config, loop=replace(loop, recasts=True))

    def drawn(self, rng: np.random.Generator) -> MicrobatchConfig | None:
        """Return a random configuration, or None for a step without microbatches. Counts need not divide the rows."""
        if not (self._counts or self._is_searched) or (self.is_optional and rng.random() < 0.15):
            return None
        mesh = self._views[0].mesh
        axes, is_free = self._stage_axes(mesh), self._is_searched
        axis = axes[rng.integers(len(axes))]
        count = int(rng.integers(1 + (axis is None), min(self._rows, 7) + 1)) if is_free else self._counts[-1]
        order = Order(int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 2])), bool(rng.random() < 0.5))
        order = Order(2, 1, order.defers, folds=True) if rng.random() < 0.3 else order
        loop = self.loop(mesh, axis, count)
        return MicrobatchConfig(self._workload, mesh, loop=loop, order=Order() if axis is None else order)


def _even_counts(rows: int) -> list[int]:
    """Return the counts of microbatches that leave few places empty, for a rank that has this many rows.

    They are those that divide the rows, or an even spread of them if there are very many, and those that give the rank
    a power of two.
    """
    counts = [count for count in range(1, min(rows, MAX_MICROBATCHES) + 1) if rows % count == 0]
    counts = counts[:: -math.ceil(len(counts) / _MOST_COUNTS)] + [-(-rows >> n) for n in range(rows.bit_length())]
    return sorted({count for count in counts if count <= MAX_MICROBATCHES})


def _promise(ranked: Ranked) -> tuple[float, float]:
    return ranked.seconds, ranked.least_nbytes


def _orders(stages: int, count: int, segments: int) -> Iterator[Order]:
    for rounds, lead, defers in itertools.product(_ROUNDS, (1, 2), (False, True)):
        is_plain = (rounds, lead, defers) == Order()[:3]
        if is_plain or (stages > 1 and (rounds == 1 or (count >= stages and rounds * stages <= segments))):
            yield Order(rounds, lead, defers)
    if stages > 1 and 2 * stages <= segments:
        yield Order(2, defers=True, folds=True)
