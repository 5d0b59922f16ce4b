"""The schedule of a placed graph: its forward, and a backward for any set of outputs that get a gradient."""

from __future__ import annotations

from autoparallel.ir.nodes import Node
from autoparallel.ir.tangents import idle_nodes
from autoparallel.passes.order import run_schedule_passes
from autoparallel.passes.overlap import arrange
from autoparallel.schedule.instructions import Phase
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.writer import NOTHING_CARRIED, Carrying, Writer, drop_unread


class Schedule:
    """The forward phase of a placed graph, from which its backward phases are written on demand.

    Forward saves what the backward of all outputs reads, so that a backward of any of them can follow.
    """

    def __init__(self, placed: Placed) -> None:
        self.placed, self._forward = placed, Writer(placed)
        forward, self._tangents = self._forward.write(), frozenset(placed.graph.of_kind("tangent"))
        self._complete = self._written(self._tangents, NOTHING_CARRIED)
        self.saved = self._complete.borrowed()
        drop_unread(forward, self.saved)
        self.forward = arrange(run_schedule_passes(forward, self.saved, placed), placed)
        run_schedule_passes(self._complete, (), placed)

    def _written(self, present: frozenset[Node], carrying: Carrying) -> Phase:
        phase = Writer(self.placed, self._forward, idle_nodes(self.placed.graph, present), carrying).write()
        drop_unread(phase, [])
        return phase

    def backward(self, present: frozenset[Node], carrying: Carrying = NOTHING_CARRIED) -> Phase:
        if present == self._tangents and carrying == NOTHING_CARRIED:
            return arrange(self._complete, self.placed)
        return arrange(run_schedule_passes(self._written(present, carrying), (), self.placed), self.placed)
