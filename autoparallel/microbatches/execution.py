"""The decisions that a placed graph has only if its step has microbatches or a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autoparallel.microbatches.loop import Loop, Order, Parts
from autoparallel.ops.registry import is_heavy
from autoparallel.plans.data import LoopPlan
from autoparallel.schedule.placed import Execution, Placed


@dataclass(frozen=True)
class Microbatching(Execution):
    """The microbatch and pipeline configuration of a placed graph."""

    loop: Loop
    parts: Parts
    loss: int | None  # the index of the output that is differentiated
    order: Order
    cuts: tuple[int, ...]  # the position in the graph at which each chunk but the first begins
    homes: Mapping[str, int] = field(hash=False)  # by name, the stage of each parameter that one stage holds alone
    # The placed graphs of the smaller microbatches, by their number of rows.
    smaller: Mapping[int, Placed] = field(default_factory=dict, compare=False)

    @staticmethod
    def of(placed: Placed) -> Microbatching:
        assert isinstance(placed.execution, Microbatching)
        return placed.execution

    @property
    def stage_axis(self) -> int | None:
        return self.loop.stage_axis

    @property
    def iterations(self) -> int:
        return len(self.parts.ranges)

    def home_of(self, parameter: str) -> int | None:
        return self.homes.get(parameter)

    def last_segments(self, placed: Placed) -> set[int]:
        nodes, ends = placed.graph.nodes, super().last_segments(placed)
        for cut in self.cuts:
            last = next((nodes[at] for at in reversed(range(cut)) if is_heavy(nodes[at])), nodes[0])
            ends.add(placed.segments.index[last])
        return ends

    def stored(self) -> dict[str, Any]:
        loop, order = self.loop, self.order
        stored = LoopPlan(
            loop.row_ranks,
            loop.estimates,
            loop.stage_axis,
            self.cuts,
            order.lead,
            order.defers,
            loop.recasts,
            order.folds,
        )
        return {"microbatches": loop.count, "loop": stored}

    def program_class(self) -> type[Any]:
        from autoparallel.microbatches.program import LoopProgram  # it imports this file

        return LoopProgram
