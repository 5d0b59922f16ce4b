"""A program with microbatches. Its forward runs backward too, and its backward scales the gradients that it kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from autoparallel.graph.kinds import TAKE_PART
from autoparallel.graph.nodes import Node, Value, viewed
from autoparallel.runtime.conductor import Conductor
from autoparallel.runtime.ends import Around, Call, Ends
from autoparallel.runtime.program import FirstOnly
from compat.compile.stages import Stage
from compat.eager.autograd import release_saved, spare_hooks


class LoopProgram(Ends):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.conductor = Conductor(self.placed, self.rank)
        self._connect(self.conductor.schedule.ends)
        loss = self.conductor.schedule.timing.loss
        self.loss = next((node for node in self.tangents.values() if node.key == loss), None)
        read = {_origin(value) for node in self.placed.graph.nodes if node.differentiates for value in node.operands}
        self.watched = [at for at, node in enumerate(self.sources) if node in read and at not in self.updated]

    def _run(self, call: Call, around: Around, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not self.tangents:
            return self.step(call, tensors)[0]
        anchor, *outputs = _Run.apply(self, call, around, *tensors)
        around.keep(anchor)
        return outputs

    def step(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], dict[Node, torch.Tensor]]:
        """The results, and by sink the gradients of the loss."""
        ends, shards = self.conductor.schedule.ends, iter(self.shards(call, tensors))
        device = self.rank.device
        sources = [
            torch.ones((), dtype=n.result.dtype, device=device) if n.backward else next(shards) for n in ends.sources
        ]

        def in_backward(stage: Stage, seed: torch.Tensor | None, values: list[Any]) -> Any:
            frees = any(stages.met_inductor_backend for stages in self.conductor.stages)
            return stage.run_freeing(seed, values) if frees else stage.run(call.compiler, seed, values)

        with call.peers.telling():
            results = self.conductor.run(call.seed, sources, (call.compiled, in_backward if call.compiler else None))
        found = dict(zip(ends.sinks, results, strict=True))
        return [self.deliver(node, found.pop(node), call) for node in self.sinks], found


def _origin(value: Value) -> Node:
    """Return the node whose result a value is a view, a cast parameter or a microbatch of."""
    node = viewed(value).node
    return _origin(node.operands[0]) if node.kind == TAKE_PART or node.is_parameter_cast else node


class _Run(torch.autograd.Function):
    """Its first output is empty, and serves to tie the gradients to all that they depend on."""

    @staticmethod
    def forward(ctx: Any, program: LoopProgram, call: Call, around: Around, *tensors: torch.Tensor) -> tuple[Any, ...]:
        outputs, ctx.kept = program.step(call, tensors)
        ctx.program, ctx.call, ctx.around, anchor = program, call, around, torch.empty(0, device=program.rank.device)
        ctx.plain = {at for at, tensor in enumerate(tensors) if not isinstance(tensor, DTensor)}
        ctx.averages = call.averaging.is_on
        # They are saved so that autograd raises, as in eager mode, if one is changed before backward.
        ctx.save_for_backward(*(tensors[at] for at in program.watched), anchor)
        ctx.set_materialize_grads(False)
        pairs = zip(program.sinks, outputs, strict=True)
        ctx.mark_non_differentiable(*[output for node, output in pairs if node not in program.tangents])
        return anchor, *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        program: LoopProgram = ctx.program
        given = {program.tangents[n]: each for n, each in zip(program.sinks, incoming, strict=True) if each is not None}
        with ctx.call.peers.telling():
            anchor = ctx.saved_tensors[-1]
            if given.keys() - {program.loss}:
                raise RuntimeError(
                    "With microbatches or a pipeline, forward has already computed the gradients of the model's loss, "
                    "and backward can start from no other output. Return the whole loss from the model, as one scalar."
                )
        around, kept = ctx.around, ctx.kept
        around.before_backward(given, program, dict)
        is_last = release_saved(ctx)
        if is_last:
            ctx.kept = ctx.around = None
        gradients: list[torch.Tensor | None] = [None] * len(program.sources)
        with torch.no_grad():
            for node, tangent in given.items():
                scale = program.local_tangent(node, tangent)
                # A parameter's gradient has memory of its own, which an input's may view.
                for sink in sorted(kept, key=lambda sink: sink.kind == "parameter_gradient"):
                    at, own = program.positions[sink.leader], is_last and sink.kind == "parameter_gradient"
                    scaled = ctx.call.averaging.leaving(sink.leader or sink, _scaled(kept[sink], scale, own), ())
                    gradients[at] = scaled if at in ctx.plain else program.shardings[sink].wrap(scaled)
        if is_last:
            kept.clear()
        around.after_backward({})
        spare_hooks(ctx, gradients)
        if torch.is_grad_enabled():
            gradients = [each if each is None else FirstOnly.apply(each, anchor, *incoming) for each in gradients]
        return None, None, None, *gradients


def _scaled(gradient: torch.Tensor, scale: torch.Tensor, in_place: bool) -> torch.Tensor:
    if not in_place:
        return (gradient * scale).to(gradient.dtype)
    return gradient if scale.is_cpu and scale == 1 else gradient.contiguous().mul_(scale)
