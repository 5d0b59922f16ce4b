"""Plan a step under one microbatch and pipeline configuration."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autoparallel.cost.moves import send_cost
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import within_stage
from autoparallel.ir.sharding.placements import stage_of
from autoparallel.microbatches.cuts import Cutter
from autoparallel.microbatches.execution import Microbatching
from autoparallel.microbatches.loop import Loop, NoMicrobatchesError, Order, stages_of
from autoparallel.microbatches.profile import LoopProfile
from autoparallel.microbatches.simulation import LoopSimulation, simulate_loop
from autoparallel.microbatches.workload import LoopWorkload, looped, one_loss
from autoparallel.schedule.placed import Placed
from autoparallel.search.clock import Clock
from autoparallel.search.fastest import View
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.pricing import Cadence
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.simulation import Prediction
from autoparallel.search.solver.search import Search
from autoparallel.search.styles import Style, sharded_data_parallel
from compat.patching import without_collecting

_BESIDE_SHARE = 0.25  # the share of a send's time that a stage is assumed to lose, if the send runs beside compute


@dataclass(frozen=True, kw_only=True)
class MicrobatchConfig(View):
    """A whole workload on a mesh, under one microbatch and pipeline configuration."""

    loop: Loop
    order: Order = Order()  # noqa: RUF009
    # These axes are those of the standard layout that the solver's plan competes with.
    tensor_axis: int | None = None
    context_axis: int | None = None

    @property
    def is_plain(self) -> bool:
        return False

    def budget(self, settings: Settings, constraints: Constraints) -> int:
        """Return the bytes that a device may use."""
        return constraints.budget(settings, self.mesh, stages_of(self.mesh, self.loop.stage_axis))

    def planner(self, settings: Settings, constraints: Constraints, clock: Clock | None = None) -> Planner:
        if clock:
            clock.check()
        return LoopPlanner(self, self._own(settings), constraints, clock)


class LoopPlanner(Planner):
    workload: LoopWorkload
    _simulates_slowly = True  # every stage is simulated

    def __init__(
        self, config: MicrobatchConfig, settings: Settings, constraints: Constraints, clock: Clock | None
    ) -> None:
        self.config, order = config, config.order
        self.workload = workload = looped(config.workload, config.loop)
        count, stages = len(workload.parts.ranges), stages_of(config.mesh, workload.stage_axis)
        flying = order.most_in_flight(count, stages) / (stages * order.rounds)
        self._toll = _BESIDE_SHARE if settings.cluster.overlaps and order.hides_sends else 1.0
        self._per_byte = send_cost(config.loop.stage_axis or 0, config.mesh, settings.cluster)[1] * (stages > 1)
        cut_share = min(1.0, (stages * order.rounds - 1) / len(workload.segments.names))
        sent = self._cutter.sent_between_segments() if 1 < stages < math.prod(config.mesh) else ()
        passes = count + (stages - 1) / order.rounds
        cadence = Cadence(stages, passes, flying, sent, cut_share * self._toll * self._per_byte)
        super().__init__(workload, config.mesh, settings, constraints, (), clock, cadence)

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self.workload)

    def _standard_styles(self) -> dict[str, Style]:
        axes, inner = (self.config.tensor_axis, self.config.context_axis), within_stage(self.mesh, self.stage_axis)
        kinds = " and ".join(kind for kind, axis in zip(("tensor", "context"), axes, strict=True) if axis is not None)
        name = f"FSDP with {kinds} parallelism" if kinds else "FSDP"
        return {f"{name}, with the same microbatches": sharded_data_parallel(self.workload, inner, None, *axes)}

    def _fastest_found(self, search: Search) -> PricedPlan:
        """Solve the standard style first, so that the free search can stop as soon as it is no faster."""
        self.styled = {name: self.in_style(name) for name in self.styles}
        rival = next(iter(self.styled.values()), None)
        return self.fit(search, self.everything, rival) or rival or self._fit_from_leanest(search)

    def _peak_with_loss(self, simulation: Prediction) -> int:
        assert isinstance(simulation, LoopSimulation)
        order, stages = self.config.order, self.cadence.stages
        return simulation.stage_peaks[order.stage_of(stages * order.rounds - 1, stages)]

    @without_collecting()
    def best(self) -> PricedPlan:
        best = super().best()
        if self.stage_axis is None or not self._cutter.has_wide(Microbatching.of(best.placed).cuts):
            return best
        # Only the simulator knows how long the stages wait for wide sends.
        return self._or_else(best, execution=self._execution(best.placed.choices, best.placed.recomputed, False))

    def _execution(self, choices: Mapping[Node, int], recomputed: Set[Node], may_widen: bool = True) -> Microbatching:
        workload, order, stages = self.workload, self.config.order, self.cadence.stages

        def seconds(node: Node) -> float:
            own = float(self.pricing.by_choice(node)[choices[node]]) * workload.share(node, self.settings)
            return own * (1 + (node in recomputed))

        cuts: tuple[int, ...] = ()
        if self.stage_axis is not None:
            count, per_byte = len(workload.parts.ranges), self._per_byte * stages / math.prod(self.mesh)
            cuts = self._cutter.cuts(stages, order, count, seconds, per_byte, self._toll, may_widen)
        loss = one_loss(workload.whole).loss
        return Microbatching(workload.loop, workload.parts, loss, order, cuts, self._homes(cuts))

    def _homes(self, cuts: Sequence[int]) -> dict[str, int]:
        """Return each parameter's stage: the one that has it already, or else that of the first chunk that reads it."""
        homes, stored, stages = {}, self.constraints.parameters, self.cadence.stages
        for node in self.staying:
            name, first = str(node.key), self._cutter.first_reads.get(node)
            chunk = self.workload.graph.position[node] if first is None else bisect.bisect_right(cuts, first)
            present = stage_of(stored[name][self.stage_axis or 0]) if name in stored else None
            homes[name] = self.config.order.stage_of(chunk, stages) if present is None else present
        return homes

    def simulate(self, placed: Placed) -> LoopSimulation:
        return simulate_loop(placed, self.simulator)

    def profile(self, simulation: Prediction) -> LoopProfile:
        assert isinstance(simulation, LoopSimulation)
        return LoopProfile(simulation, self.workload)

    def varied(self, priced: PricedPlan, placed: Placed, rng: np.random.Generator) -> PricedPlan:
        if places := list(self._cutter.places):
            chosen = Microbatching.of(placed)
            cuts = sorted(map(int, rng.choice(places, len(chosen.cuts))))
            homes = self._homes(cuts) if rng.random() < 0.7 else chosen.homes  # a later capture may be cut elsewhere
            placed = replace(placed, execution=replace(chosen, cuts=tuple(cuts), homes=homes))
        try:
            return super().varied(priced, placed, rng)
        except NoMicrobatchesError:  # backward would send a size that depends on data over one of those cuts
            return priced
