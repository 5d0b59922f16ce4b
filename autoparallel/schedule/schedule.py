"""The schedule of a placed graph."""

from __future__ import annotations

from autoparallel.graph.nodes import Node
from autoparallel.schedule.loops import with_loops
from autoparallel.schedule.overlap import arrange
from autoparallel.schedule.phases import Phase
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.steps import NOTHING_CARRIED, Carrying, Steps, drop_unread


class Schedule:
    """Forward saves what the backward of all outputs reads, so that a backward of any of them can follow."""

    def __init__(self, placed: Placed) -> None:
        self.placed = placed
        self._steps = Steps(placed)
        self._tangents = frozenset(placed.graph.of_kind("tangent"))
        self._complete = self._steps.backward(self._tangents)
        self.saved = self._complete.borrowed()
        drop_unread(self._steps.forward, self.saved)
        self.forward = arrange(with_loops(self._steps.forward, self.saved, placed), placed)
        with_loops(self._complete, (), placed)

    def backward(self, present: frozenset[Node], carrying: Carrying = NOTHING_CARRIED) -> Phase:
        if present == self._tangents and carrying == NOTHING_CARRIED:
            return arrange(self._complete, self.placed)
        return arrange(with_loops(self._steps.backward(present, carrying), (), self.placed), self.placed)
