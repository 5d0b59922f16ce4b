"""A program with microbatches. Its forward runs backward too, and its backward scales the gradients that it kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autoparallel.ir.nodes import TAKE_PART, Node, Value, viewed
from autoparallel.microbatches.conductor import Conductor
from autoparallel.runtime.base_program import BackwardCall, BaseProgram, Call, Observed, Shards
from autoparallel.schedule.instructions import Phase
from compat.compile.pieces import PieceCode


class LoopProgram(BaseProgram):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.conductor = Conductor(self.placed, self.rank)
        self._connect(self.conductor.schedule.ends)
        loss = self.conductor.schedule.microbatching.loss
        self.loss = next((node for node in self.tangents.values() if node.key == loss), None)
        read = {_origin(value) for node in self.placed.graph.nodes if node.differentiates for value in node.operands}
        self.watched = [at for at, node in enumerate(self.sources) if node in read and at not in self.updated]

    @property
    def phases(self) -> list[Phase]:
        schedule = self.conductor.schedule
        return [*schedule.prologues, *schedule.largest.body.phases.values(), *schedule.epilogues]

    @property
    def saved_nbytes(self) -> int:
        return 0  # backward has already run

    def run_forward(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        """Return the results, and save the gradients of the loss by their sinks."""
        ends, shards = self.conductor.schedule.ends, iter(self.shards(call, tensors))
        device = self.rank.device
        sources = [
            torch.ones((), dtype=n.result.dtype, device=device) if n.backward else next(shards) for n in ends.sources
        ]

        def in_backward(code: PieceCode, seed: torch.Tensor | None, values: list[Any]) -> Any:
            frees = any(cache.met_inductor_backend for cache in self.conductor.code_caches)
            return code.run_freeing(seed, values) if frees else code.run(call.compiler, seed, values)

        with call.peers.propagate_errors():
            results = self.conductor.run(call.seed, sources, (call.compiled, in_backward if call.compiler else None))
        found = {node: self._nothing(node) if x is None else x for node, x in zip(ends.sinks, results, strict=True)}
        return [self.deliver(node, found.pop(node), call) for node in self.sinks], [found]

    def _nothing(self, sink: Node) -> torch.Tensor:
        """Return this rank's empty part of a gradient or an update of a parameter that another stage holds."""
        dtype = (sink.leader or sink).result.dtype
        return torch.empty(self.shardings[sink].local_shape, dtype=dtype, device=self.rank.device)

    def check_tangents(self, tangents: Mapping[Node, torch.Tensor]) -> None:
        if tangents.keys() - {self.loss}:
            raise RuntimeError(
                "With microbatches or a pipeline, forward has already computed the gradients of the model's loss, "
                "and backward can start from no other output. Return the whole loss from the model, as one scalar."
            )

    def run_backward(self, backward: BackwardCall) -> tuple[Shards, Observed]:
        backward.around.before_backward(backward.tangents, self, dict)
        is_last, (kept,) = backward.release(), backward.saved
        gradients: Shards = {}
        for node, tangent in backward.tangents.items():
            scale = self.local_tangent(node, tangent)
            # A parameter's gradient has memory of its own, which an input's may view.
            for sink in sorted(kept, key=lambda sink: sink.kind == "parameter_gradient"):
                scaled = _scaled(kept[sink], scale, is_last and sink.kind == "parameter_gradient")
                gradients[sink.leader] = backward.call.averaging.leaving(sink.leader, scaled, ()), self.shardings[sink]
        if is_last:
            kept.clear()
        return gradients, {}


def _origin(value: Value) -> Node:
    """Return the node whose result a value is a view, a cast parameter or a microbatch of."""
    node = viewed(value).node
    return _origin(node.operands[0]) if node.kind == TAKE_PART or node.is_parameter_cast else node


def _scaled(gradient: torch.Tensor, scale: torch.Tensor, in_place: bool) -> torch.Tensor:
    if not in_place:
        return (gradient * scale).to(gradient.dtype)
    return gradient if scale.is_cpu and scale == 1 else gradient.contiguous().mul_(scale)
