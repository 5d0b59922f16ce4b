"""One rank's forward and backward for one mode and one set of sizes, as an autograd function."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autoparallel.graph.nodes import Node, viewed
from autoparallel.graph.tangents import expected_tangents
from autoparallel.lower.rank import MeshRank
from autoparallel.ranks.peers import Peers
from autoparallel.ranks.shards import Sharding
from autoparallel.report.plan import Plan
from autoparallel.runtime.accumulation import Accumulation
from autoparallel.runtime.room import explaining_exhaustion
from autoparallel.runtime.routine import Compiled, Routine, Stages
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.schedule import Schedule
from autoparallel.schedule.steps import NOTHING_CARRIED, Carrying
from compat.compile.stages import Compiler, Stage
from compat.distributed.dtensors import shards_of
from compat.eager.autocast import without_autocast
from compat.eager.autograd import accumulating_leaves, release_saved, spare_hooks


class Around(Protocol):
    """What a backward does besides its arithmetic."""

    def before_backward(
        self, tangents: Mapping[Node, torch.Tensor], program: Program, leaves: Callable[[], Mapping[Node, torch.Tensor]]
    ) -> tuple[Carrying, dict[Node, torch.Tensor]]: ...

    def after_backward(self, observed: Mapping[int, torch.Tensor | None]) -> None: ...


class Call(NamedTuple):
    seed: torch.Tensor | None
    compiler: Compiler | None
    wrapped: Container[Node]  # the sinks that become DTensors
    copied: Container[Node]  # those that must not share their memory
    peers: Peers
    averaged: Mapping[Node, int]  # the outputs whose gradient is divided, and by what

    @property
    def compiled(self) -> Compiled | None:
        return (lambda stage, seed, values: stage.run(self.compiler, seed, values)) if self.compiler else None


class _Backward(NamedTuple):
    routine: Routine
    sources: list[Node]
    sinks: list[Node]
    reached: list[Node]  # the sinks that get a gradient


class Program:
    def __init__(
        self, placed: Placed, mesh: DeviceMesh, rank: MeshRank, output_dtype: torch.dtype | None, plan: Plan
    ) -> None:
        rank = rank.divided(placed.sub_axes)
        placed = placed if rank.can_flatten else replace(placed, flattens=False)
        self.placed, self.rank, self.output_dtype, self.plan = placed, rank, output_dtype, plan
        self.schedule = Schedule(placed)
        forward, graph = self.schedule.forward, placed.graph
        self.stages = Stages(placed, rank)
        self.forward = Routine(forward, [], self.schedule.saved, self.stages, is_backward=False)
        self.sources, self.sinks = list(forward.sources), list(forward.sinks)
        self.shardings = {
            node: Sharding((node.operands or node.values)[0].shape, placed.codes(node), mesh)
            for node in graph.nodes
            if node.is_boundary
        }
        self.tangents = {node.leader: node for node in graph.of_kind("tangent")}
        self.positions = {node: at for at, node in enumerate(self.sources)}
        self.updated = [self.positions[node.leader] for node in self.sinks if node.leader]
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
        self._reads_data = not all(value.is_static for value in graph.users)
        self._backwards: dict[tuple[frozenset[Node], Carrying], _Backward] = {}
        if self.tangents:
            self.backward(expected_tangents(graph))

    @cached_property
    def accumulation(self) -> Accumulation:
        return Accumulation(self.placed, self.shardings, self.plan)

    def backward(self, present: frozenset[Node], carrying: Carrying = NOTHING_CARRIED) -> _Backward:
        """The backward for the outputs that get a gradient."""
        if (present, carrying) not in self._backwards:
            phase = self.schedule.backward(present, carrying)
            routine = Routine(phase, self.schedule.saved, [], self.stages, is_backward=True)
            reached = [node for node, buffer in phase.sinks.items() if buffer]
            self._backwards[present, carrying] = _Backward(routine, list(phase.sources), list(phase.sinks), reached)
        return self._backwards[present, carrying]

    def run(self, call: Call, around: Around, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """`tensors` holds one per source. Returns one per sink: an output, or this rank's shard of an update."""
        if call.compiler and self._reads_data:
            warnings.warn("The model takes sizes or numbers from its data, so it runs uncompiled.", stacklevel=1)
            call = call._replace(compiler=None)
        with explaining_exhaustion(self.plan, self.rank.device):
            return _Run.apply(self, call, around, *tensors)[1:] if self.tangents else self.run_forward(call, tensors)[0]

    def run_forward(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        shards = shards_of(tensors)
        for at in self.updated:  # it is overwritten before backward reads it
            shards[at] = shards[at].clone()
        if call.compiler:
            shards = [shard.contiguous() for shard in shards]
        results, saved = self.forward.run(call.seed, shards, call.compiled)
        return [self.deliver(node, result, call) for node, result in zip(self.sinks, results, strict=True)], saved

    def deliver(self, node: Node, result: torch.Tensor, call: Call) -> torch.Tensor:
        # Detached, so that the caller may change in place an output that happens to be a view.
        result = result.clone() if node in call.copied else result.detach()
        if self.output_dtype and node.kind == "output" and not node.stored and result.is_floating_point():
            result = result.to(self.output_dtype)
        if node not in call.wrapped:
            return result
        sharding = self.shardings[node]
        if node.operands[0].ragged:
            sharding = Sharding(tuple(result.shape), sharding.codes, sharding.mesh)
        return sharding.wrap(result)

    def local_tangent(self, node: Node, tangent: torch.Tensor) -> torch.Tensor:
        if isinstance(tangent, DTensor):
            sharding = self.shardings[node]
            if tangent.placements != sharding.placements:
                tangent = tangent.redistribute(sharding.mesh, sharding.placements)
            (tangent,) = shards_of([tangent])
        return tangent.to(node.result.dtype)


class _Run(torch.autograd.Function):
    """Its first output is empty, and serves to tie the gradients to all that they depend on."""

    @staticmethod
    def forward(ctx: Any, program: Program, call: Call, around: Around, *tensors: torch.Tensor) -> tuple[Any, ...]:
        outputs, saved = program.run_forward(call, tensors)
        ctx.program, ctx.call, ctx.around, anchor = program, call, around, torch.empty(0, device=program.rank.device)
        ctx.plain = {at for at, tensor in enumerate(tensors) if type(tensor) is not DTensor}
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
        anchor = values[-1]
        del values[len(ctx.program.schedule.saved) :]
        with explaining_exhaustion(ctx.program.plan, ctx.program.rank.device), without_autocast(), torch.no_grad():
            gradients = _Run.gradients(ctx, values, incoming)
        spare_hooks(ctx, gradients)
        if torch.is_grad_enabled():
            gradients = [each if each is None else FirstOnly.apply(each, anchor, *incoming) for each in gradients]
        return None, None, None, *gradients

    @staticmethod
    def gradients(ctx: Any, values: list[Any], incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        program: Program = ctx.program
        call, around = ctx.call, ctx.around
        pairs = zip(program.sinks, incoming, strict=True)
        given = {program.tangents[node]: tangent for node, tangent in pairs if tangent is not None}
        carrying, earlier = around.before_backward(given, program, lambda: accumulating_leaves(ctx, program.sources))
        routine, sources, sinks, _ = program.backward(frozenset(given), carrying)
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
                tangent = program.local_tangent(node, given[node])
                tangent = tangent / call.averaged[node.leader] if node.leader in call.averaged else tangent
                values.append(tangent.contiguous() if call.compiler else tangent)
        frees = call.compiler and program.stages.met_inductor_backend
        results, _ = routine.run(call.seed, values, Stage.run_freeing if frees else call.compiled)
        gradients: list[torch.Tensor | None] = [None] * len(program.sources)
        observed = {}
        for node, result in zip(sinks, results, strict=True):
            if not node.leader:
                observed[node.key] = result if result is None else program.deliver(node, result.clone(), call)
            elif result is not None:
                at = program.positions[node.leader]
                sharding = program.accumulation.pending[node] if node in carrying.held else program.shardings[node]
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
