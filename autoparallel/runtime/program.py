"""One rank's forward and backward for one mode and one set of sizes, as an autograd function."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autoparallel.ir.graph import Node
from autoparallel.ir.plan import Plan
from autoparallel.ir.tangents import expected_tangents
from autoparallel.lower.emit import emit
from autoparallel.lower.placed import Placed
from autoparallel.lower.rank import MeshRank
from autoparallel.lower.schedule import Schedule
from autoparallel.lower.seeding import is_random
from autoparallel.runtime.memory import explaining_exhaustion
from autoparallel.runtime.shards import Sharding
from compat.autocast import without_autocast
from compat.autograd import release_saved
from compat.compiling import Compiler, Stage
from compat.dtensors import shards_of


class Call(NamedTuple):
    seed: torch.Tensor | None
    compiler: Compiler | None
    as_dtensors: bool  # whether the outputs are


class _Backward(NamedTuple):
    stage: Stage
    tangents: list[Node]
    gradients: list[tuple[int, Sharding]]  # for each result, which source it belongs to and how it is placed


class Program:
    def __init__(
        self, placed: Placed, mesh: DeviceMesh, rank: MeshRank, output_dtype: torch.dtype | None, plan: Plan
    ) -> None:
        self.placed, self.rank, self.output_dtype, self.plan = placed, rank, output_dtype, plan
        self.schedule = Schedule(placed)
        forward = self.schedule.forward
        self.forward = Stage(emit(forward, [], self.schedule.saved, placed, rank).forward)
        self.sources, self.sinks = list(forward.sources), list(forward.sinks)
        self.shardings = {
            node: Sharding((node.operands or node.values)[0].shape, placed.codes(node), mesh)
            for node in placed.graph.nodes
            if node.is_boundary
        }
        self.tangents = {node.leader: node for node in placed.graph.of_kind("tangent")}
        self.positions = {node: at for at, node in enumerate(self.sources)}
        self.updated = [self.positions[node.leader] for node in self.sinks if node.leader]
        saved = {buffer.root for buffer in self.schedule.saved}
        read = [at for at, buffer in enumerate(forward.sources.values()) if buffer in saved]
        self.watched = [at for at in read if at not in self.updated]
        self.is_random = any(is_random(node, menu.rule) for node, menu in placed.menus.items())
        self._reads_data = not all(value.is_static for value in placed.graph.users)
        self._backwards: dict[frozenset[Node], _Backward] = {}
        if self.tangents:
            self.backward(expected_tangents(placed.graph))

    def backward(self, present: frozenset[Node]) -> _Backward:
        """The backward for the outputs that get a gradient."""
        if present not in self._backwards:
            phase = self.schedule.backward(present)
            stage = Stage(emit(phase, self.schedule.saved, [], self.placed, self.rank).forward)
            gradients = [(self.positions[node.leader], self.shardings[node]) for node in phase.sinks if node.leader]
            self._backwards[present] = _Backward(stage, list(phase.sources), gradients)
        return self._backwards[present]

    def run(self, call: Call, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """`tensors` holds one per source. Returns one per sink: an output, or this rank's shard of an update."""
        if call.compiler and self._reads_data:
            warnings.warn("The model takes sizes or numbers from its data, so it runs uncompiled.", stacklevel=1)
            call = call._replace(compiler=None)
        with explaining_exhaustion(self.plan, self.rank.device):
            return _Run.apply(self, call, *tensors) if self.tangents else self.run_forward(call, tensors)[0]

    def run_forward(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        shards = shards_of(tensors)
        for at in self.updated:  # it is overwritten before backward reads it
            shards[at] = shards[at].clone()
        if call.compiler:
            results, saved = self.forward.run(call.compiler, call.seed, [shard.contiguous() for shard in shards])
        else:
            results, saved = self.forward.function(call.seed, shards)
        return [self._deliver(*pair, call.as_dtensors) for pair in zip(self.sinks, results, strict=True)], saved

    def _deliver(self, node: Node, result: torch.Tensor, as_dtensor: bool) -> torch.Tensor:
        result = result.detach()  # so that the caller may change in place an output that happens to be a view
        if node.kind != "output":
            return result
        if self.output_dtype and result.is_floating_point():
            result = result.to(self.output_dtype)
        if not as_dtensor:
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
    @staticmethod
    def forward(ctx: Any, program: Program, call: Call, *tensors: torch.Tensor) -> tuple[Any, ...]:
        outputs, saved = program.run_forward(call, tensors)
        ctx.program, ctx.call = program, call
        ctx.plain = {at for at, tensor in enumerate(tensors) if type(tensor) is not DTensor}
        ctx.extras = {at: value for at, value in enumerate(saved) if not isinstance(value, torch.Tensor)}
        for at in ctx.extras:
            saved[at] = None
        # A DTensor counts its own in-place changes, so it is saved too: autograd then notices them as in eager mode.
        ctx.save_for_backward(*saved, *[tensors[at] for at in program.watched])
        ctx.set_materialize_grads(False)
        pairs = list(zip(program.sinks, outputs, strict=True))
        ctx.mark_non_differentiable(*[output for node, output in pairs if node not in program.tangents])
        ctx.shapes = {node: output.shape for node, output in pairs if node.operands[0].ragged}
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        with explaining_exhaustion(ctx.program.plan, ctx.program.rank.device), without_autocast():
            return _Run.gradients(ctx, incoming)

    @staticmethod
    def gradients(ctx: Any, incoming: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
        program: Program = ctx.program
        seed, compiler, _ = ctx.call
        pairs = zip(program.sinks, incoming, strict=True)
        given = {program.tangents[node]: tangent for node, tangent in pairs if tangent is not None}
        stage, tangents, targets = program.backward(frozenset(given))
        values = list(ctx.saved_tensors[: len(program.schedule.saved)])
        for at in ctx.extras:
            values[at] = ctx.extras[at]
        if release_saved(ctx):
            ctx.extras = {}
        for node in tangents:
            if node not in given:
                values.append(torch.zeros(ctx.shapes[node.leader], dtype=node.result.dtype, device=program.rank.device))
            else:
                tangent = program.local_tangent(node, given[node])
                values.append(tangent.contiguous() if compiler else tangent)
        if not compiler:
            results, _ = stage.function(seed, values)
        elif program.forward.met_inductor_backend:
            results, _ = stage.run_freeing(seed, values)
        else:
            results, _ = stage.run(compiler, seed, values)
        gradients: list[torch.Tensor | None] = [None] * len(program.sources)
        for (at, sharding), result in zip(targets, results, strict=True):
            gradients[at] = result if result is None or at in ctx.plain else sharding.wrap(result)
        return None, None, *gradients
