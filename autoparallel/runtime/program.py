"""One rank's forward and backward for one mode and one set of sizes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from autoparallel.ir.nodes import Node, viewed
from autoparallel.ir.tangents import expected_tangents, idle_nodes
from autoparallel.ops.idle import require_idle_zeros
from autoparallel.passes.scheduling import Schedule
from autoparallel.runtime.accumulation import Accumulation
from autoparallel.runtime.base_program import BackwardCall, BaseProgram, Call, Observed, Shards
from autoparallel.schedule.executor import CodeCache, Routine
from autoparallel.schedule.instructions import Phase
from autoparallel.schedule.writer import NOTHING_CARRIED, Carrying
from compat.compile.pieces import PieceCode


class _Backward(NamedTuple):
    routine: Routine
    sources: list[Node]
    sinks: list[Node]
    phase: Phase
    reached: list[Node]  # the sinks that get a gradient


class Program(BaseProgram):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.schedule, self.code_cache = Schedule(self.placed), CodeCache(self.placed, self.rank)
        forward, graph = self.schedule.forward, self.placed.graph
        self.forward = Routine(forward, [], self.schedule.saved, self.code_cache, is_backward=False)
        self._connect(forward)
        saved = {buffer.root for buffer in self.schedule.saved}
        read = [at for at, buffer in enumerate(forward.sources.values()) if buffer in saved]
        self.watched = [at for at in read if at not in self.updated]
        # Eager mode saves what backward reads, whether or not this plan computes it again.
        needed = {viewed(value) for node in graph.nodes if node.backward for value in node.operands}
        self.watched_outputs = [
            at
            for at, (node, buffer) in enumerate(forward.sinks.items())
            if node.kind == "output" and buffer and (buffer.root in saved or viewed(node.operands[0]) in needed)
        ]
        self._backwards: dict[tuple[frozenset[Node], Carrying], _Backward] = {}
        if self.tangents:
            self.backward(expected_tangents(graph))

    @property
    def phases(self) -> list[Phase]:
        """The forward phase, and the backward phase that training is expected to run."""
        backwards = [self.backward(expected_tangents(self.placed.graph)).phase] if self.tangents else []
        return [self.schedule.forward, *backwards]

    @property
    def saved_nbytes(self) -> int:
        roots = {buffer.root for buffer in self.schedule.saved}
        return sum(root.nbytes for root in roots if root.value.node.kind != "parameter")

    @cached_property
    def accumulation(self) -> Accumulation:
        return Accumulation(self.placed, self.shardings, self.plan)

    def backward(self, present: frozenset[Node], carrying: Carrying = NOTHING_CARRIED) -> _Backward:
        """Return the backward for the case that just the tangents in `present` arrive. It is built on first use."""
        if (present, carrying) not in self._backwards:
            require_idle_zeros(self.placed.graph, idle_nodes(self.placed.graph, present))
            phase = self.schedule.backward(present, carrying)
            routine = Routine(phase, self.schedule.saved, [], self.code_cache, is_backward=True)
            reached = [node for node, buffer in phase.sinks.items() if buffer]
            self._backwards[present, carrying] = _Backward(
                routine, list(phase.sources), list(phase.sinks), phase, reached
            )
        return self._backwards[present, carrying]

    def run_forward(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        results, saved = self.forward.run(call.seed, self.shards(call, tensors), call.compiled, call.cache)
        return [self.deliver(node, result, call) for node, result in zip(self.sinks, results, strict=True)], saved

    def run_backward(self, backward: BackwardCall) -> tuple[Shards, Observed]:
        call, given, values = backward.call, backward.tangents, backward.saved
        carrying, earlier = backward.around.before_backward(given, self, backward.leaves)
        routine, sources, sinks, *_ = self.backward(frozenset(given), carrying)
        backward.release()
        for node in sources:
            if node in earlier:
                values.append(earlier.pop(node))
            elif node not in given:
                shape = backward.shapes[node.leader or node]
                values.append(torch.zeros(shape, dtype=node.result.dtype, device=self.rank.device))
            else:
                tangent = self.local_tangent(node, call.averaging.entering(node.leader or node, given[node]))
                values.append(tangent.contiguous() if call.compiler else tangent)
        frees = call.compiler and self.code_cache.met_inductor_backend
        results, _ = routine.run(call.seed, values, PieceCode.run_freeing if frees else call.compiled, call.cache)
        gradients: Shards = {}
        observed: Observed = {}
        for node, result in zip(sinks, results, strict=True):
            if not node.leader:
                observed[node.key] = result if result is None else self.deliver(node, result.clone(), call)
            elif result is not None:
                sharding = self.accumulation.pending[node] if node in carrying.held else self.shardings[node]
                gradients[node.leader] = call.averaging.leaving(node.leader, result, given), sharding
        return gradients, observed
