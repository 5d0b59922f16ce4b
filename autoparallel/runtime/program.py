"""One rank's forward and backward for one mode and one set of sizes, as an autograd function."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from autoparallel.graph.nodes import Node, viewed
from autoparallel.graph.tangents import expected_tangents, idle_nodes
from autoparallel.rules.idle import require_idle_zeros
from autoparallel.runtime.accumulation import Accumulation
from autoparallel.runtime.ends import Around, Call, Ends
from autoparallel.runtime.room import explaining_exhaustion
from autoparallel.runtime.routine import Routine, Stages
from autoparallel.schedule.phases import Phase
from autoparallel.schedule.schedule import Schedule
from autoparallel.schedule.steps import NOTHING_CARRIED, Carrying
from compat.compile.stages import Stage
from compat.eager.autocast import without_autocast
from compat.eager.autograd import accumulating_leaves, release_saved, spare_hooks


class _Backward(NamedTuple):
    routine: Routine
    sources: list[Node]
    sinks: list[Node]
    phase: Phase
    reached: list[Node]  # the sinks that get a gradient


class Program(Ends):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.schedule, self.stages = Schedule(self.placed), Stages(self.placed, self.rank)
        forward, graph = self.schedule.forward, self.placed.graph
        self.forward = Routine(forward, [], self.schedule.saved, self.stages, is_backward=False)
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
        """Forward, and the backward that training is expected to run."""
        backwards = [self.backward(expected_tangents(self.placed.graph)).phase] if self.tangents else []
        return [self.schedule.forward, *backwards]

    @cached_property
    def accumulation(self) -> Accumulation:
        return Accumulation(self.placed, self.shardings, self.plan)

    def backward(self, present: frozenset[Node], carrying: Carrying = NOTHING_CARRIED) -> _Backward:
        """The backward for the outputs that get a gradient."""
        if (present, carrying) not in self._backwards:
            require_idle_zeros(self.placed.graph, idle_nodes(self.placed.graph, present))
            phase = self.schedule.backward(present, carrying)
            routine = Routine(phase, self.schedule.saved, [], self.stages, is_backward=True)
            reached = [node for node, buffer in phase.sinks.items() if buffer]
            self._backwards[present, carrying] = _Backward(
                routine, list(phase.sources), list(phase.sinks), phase, reached
            )
        return self._backwards[present, carrying]

    def _run(self, call: Call, around: Around, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not self.tangents:
            return self.run_forward(call, tensors)[0]
        anchor, *outputs = _Run.apply(self, call, around, *tensors)
        around.keep(anchor)
        return outputs

    def run_forward(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        results, saved = self.forward.run(call.seed, self.shards(call, tensors), call.compiled, call.surveys)
        return [self.deliver(node, result, call) for node, result in zip(self.sinks, results, strict=True)], saved


class _Run(torch.autograd.Function):
    """Its first output is empty, and serves to tie the gradients to all that they depend on."""

    @staticmethod
    def forward(ctx: Any, program: Program, call: Call, around: Around, *tensors: torch.Tensor) -> tuple[Any, ...]:
        outputs, saved = program.run_forward(call, tensors)
        ctx.program, ctx.call, ctx.around, anchor = program, call, around, torch.empty(0, device=program.rank.device)
        ctx.plain = {at for at, tensor in enumerate(tensors) if not isinstance(tensor, DTensor)}
        ctx.averages = call.averaging.is_on
        ctx.extras = {at: value for at, value in enumerate(saved) if not isinstance(value, torch.Tensor)}
        for at in ctx.extras:
            saved[at] = None
        # A DTensor counts its own in-place changes, so it is saved too: autograd then notices them as in eager mode.
        watched = [*(tensors[at] for at in program.watched), *(outputs[at] for at in program.watched_outputs)]
        ctx.save_for_backward(*saved, *watched, anchor)
        ctx.set_materialize_grads(False)
        pairs = list(zip(program.sinks, outputs, strict=True))
        ctx.mark_non_differentiable(*[output for node, output in pairs if node not in program.tangents])
        ctx.shapes = {node: output.shape for node, output in pairs if node.operands[0].ragged}
        return anchor, *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        with ctx.call.peers.telling():
            values = list(ctx.saved_tensors)
        anchor, around = values[-1], ctx.around
        del values[len(ctx.program.schedule.saved) :]
        with explaining_exhaustion(ctx.program.plan, ctx.program.rank.device), without_autocast(), torch.no_grad():
            gradients = _Run.gradients(ctx, values, incoming)
        spare_hooks(ctx, gradients)
        if torch.is_grad_enabled():
            sources, sinks = ctx.program.sources, ctx.program.sinks
            known = around.differentiable(
                *(dict(zip(*x, strict=True)) for x in ((sources, gradients), (sinks, incoming)))
            )
            gradients = [
                known[node] if node in known else each if each is None else FirstOnly.apply(each, anchor, *incoming)
                for node, each in zip(sources, gradients, strict=True)
            ]
        return None, None, None, *gradients

    @staticmethod
    def gradients(ctx: Any, values: list[Any], incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        program: Program = ctx.program
        call, around = ctx.call, ctx.around
        pairs = zip(program.sinks, incoming, strict=True)
        given = {program.tangents[node]: tangent for node, tangent in pairs if tangent is not None}
        carrying, earlier = around.before_backward(given, program, lambda: accumulating_leaves(ctx, program.sources))
        routine, sources, sinks, *_ = program.backward(frozenset(given), carrying)
        for at in ctx.extras:
            values[at] = ctx.extras[at]
        if release_saved(ctx):
            ctx.extras, ctx.around = {}, None
        for node in sources:
            if node in earlier:
                values.append(earlier.pop(node))
            elif node not in given:
                values.append(torch.zeros(ctx.shapes[node.leader], dtype=node.result.dtype, device=program.rank.device))
            else:
                tangent = program.local_tangent(node, call.averaging.entering(node.leader, given[node]))
                values.append(tangent.contiguous() if call.compiler else tangent)
        frees = call.compiler and program.stages.met_inductor_backend
        results, _ = routine.run(call.seed, values, Stage.run_freeing if frees else call.compiled, call.surveys)
        gradients: list[torch.Tensor | None] = [None] * len(program.sources)
        observed = {}
        for node, result in zip(sinks, results, strict=True):
            if not node.leader:
                observed[node.key] = result if result is None else program.deliver(node, result.clone(), call)
            elif result is not None:
                at = program.positions[node.leader]
                sharding = program.accumulation.pending[node] if node in carrying.held else program.shardings[node]
                result = call.averaging.leaving(node.leader, result, given)
                gradients[at] = result if at in ctx.plain else sharding.wrap(result)
        around.after_backward(observed)
        return gradients


class FirstOnly(torch.autograd.Function):
    """A gradient made with `create_graph=True`. It is right, and raises when it is differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *causes: torch.Tensor | None) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        raise RuntimeError(
            "The parallel module has no second derivative, as a gradient penalty needs. Run that forward inside "
            "`with autoparallel.eager(module):`, which has one by its inputs."
        )
