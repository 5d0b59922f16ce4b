"""The autograd function through which every planned graph runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.runtime.base_program import Around, BackwardCall, BaseProgram, Call
from autoparallel.runtime.room import explaining_exhaustion
from compat.eager.autocast import without_autocast
from compat.eager.autograd import SavedValues, accumulating_leaves
from compat.eager.leaf_hooks import spare_hooks


def run_program(program: BaseProgram, call: Call, around: Around, tensors: list[Tensor]) -> list[Tensor]:
    """Run a program on one tensor for each source, and return one for each sink: an output or a shard of an update."""
    call = program.prepare(call)
    with explaining_exhaustion(program.plan, program.rank.device):
        if not program.tangents:
            return program.run_forward(call, tensors)[0]
        anchor, *outputs = _Run.apply(program, call, around, *tensors)
    around.keep(anchor)
    return outputs


class _Run(torch.autograd.Function):
    """Runs a program under autograd. Its first output is empty, and ties the gradients to all that they depend on."""

    @staticmethod
    def forward(ctx: Any, program: BaseProgram, call: Call, around: Around, *tensors: Tensor) -> tuple[Any, ...]:
        outputs, saved = program.run_forward(call, tensors)
        ctx.program, ctx.call, ctx.around, anchor = program, call, around, torch.empty(0, device=program.rank.device)
        ctx.plain = {at for at, tensor in enumerate(tensors) if not isinstance(tensor, DTensor)}
        ctx.averages = call.averaging.is_on
        # A DTensor counts its own in-place changes, apart from its shard, so it is watched too.
        watched = [*(tensors[at] for at in program.watched), *(outputs[at] for at in program.watched_outputs)]
        ctx.values = SavedValues(ctx, [*saved, anchor], watched)
        ctx.set_materialize_grads(False)
        pairs = list(zip(program.sinks, outputs, strict=True))
        ctx.mark_non_differentiable(*[output for node, output in pairs if node not in program.tangents])
        ctx.shapes = {node: output.shape for node, output in pairs if node.operands[0].ragged}
        return anchor, *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        program: BaseProgram = ctx.program
        call, around = ctx.call, ctx.around
        pairs = zip(program.sinks, incoming, strict=True)
        given = {program.tangents[node]: tangent for node, tangent in pairs if tangent is not None}
        with call.peers.propagate_errors():
            saved = ctx.values.unpack(ctx)
            program.check_tangents(given)
        anchor = saved.pop()

        def release() -> bool:
            if is_last := ctx.values.release(ctx):
                ctx.around = None
            return bool(is_last)

        gradients: list[Tensor | None] = [None] * len(program.sources)
        backward = BackwardCall(
            call, around, given, saved, ctx.shapes, lambda: accumulating_leaves(ctx, program.sources), release
        )
        with explaining_exhaustion(program.plan, program.rank.device), without_autocast(), torch.no_grad():
            found, observed = program.run_backward(backward)
            for source, (shard, sharding) in found.items():
                at = program.positions[source]
                gradients[at] = shard if at in ctx.plain else sharding.wrap(shard)
            around.after_backward(observed)
        spare_hooks(ctx, gradients)
        if torch.is_grad_enabled():
            by_source = dict(zip(program.sources, gradients, strict=True))
            known = around.differentiable(by_source, dict(zip(program.sinks, incoming, strict=True)))
            gradients = [
                known[node] if node in known else each if each is None else FirstOnly.apply(each, anchor, *incoming)
                for node, each in by_source.items()
            ]
        return None, None, None, *gradients


class FirstOnly(torch.autograd.Function):
    """Wraps a gradient made with `create_graph=True`. Its value is right, but differentiating it raises."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        raise RuntimeError(
            "The parallel module has no second derivative, as a gradient penalty needs. Run that forward inside "
            "`with autoparallel.eager(module):`, which has one by its inputs."
        )
