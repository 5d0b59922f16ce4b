"""Write a piece of the schedule as one rank's FX graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from autoparallel.graph.convert import Subgraph
from autoparallel.graph.kinds import ATTENTION
from autoparallel.graph.nodes import map_args
from autoparallel.lower.calls import wrapped
from autoparallel.lower.handover import HandingOver
from autoparallel.lower.in_place import in_place_call
from autoparallel.lower.pieces import Piece
from autoparallel.lower.rank import MeshRank
from autoparallel.lower.seams import Accumulator
from autoparallel.lower.seeding import is_random
from autoparallel.lower.strips import ProductInStrips
from autoparallel.lower.surveys import sharing_surveys
from autoparallel.lower.transfer import Exchange, local_move
from autoparallel.rules.local import Here, KernelCall, bind, laid_out_as
from autoparallel.schedule.phases import ACCUMULATE, ADD, COMPUTE, COPY, MOVE, START, ZEROS, Buffer, Step
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.layout import local_shape
from compat import ops

aten = torch.ops.aten


def emit(piece: Piece, placed: Placed, rank: MeshRank, overwritten: Mapping[Step, int] | None = None) -> Any:
    """A GraphModule of `(seed, tensors)` that returns a list of the piece's outputs.

    `tensors` holds its inputs. The graph empties that list, and drops each tensor after its last use.
    `overwritten` has the operand that a step writes over.
    """
    return _Emitter(piece, placed, rank, overwritten or {}).run()


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """FX calls a function by its name, which closures and bound methods lack."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return call


class _Emitter:
    def __init__(self, piece: Piece, placed: Placed, rank: MeshRank, overwritten: Mapping[Step, int]) -> None:
        self.piece, self.placed, self.rank = piece, placed, rank
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        self.seed = self.graph.placeholder("seed")
        self.nodes: dict[Buffer, fx.Node] = {}
        self.overwritten = overwritten
        self.at = 0  # the position of the step that is being written

    def run(self) -> fx.GraphModule:
        tensors = self.graph.placeholder("tensors")
        for buffer in reversed(self.piece.inputs):
            self.nodes[buffer] = self.graph.call_method("pop", (tensors,))
        for at, step in enumerate(self.piece.steps):
            self.at = at
            self._step(step, [self.nodes[buffer] for buffer in step.inputs])
        self.graph.output([self.nodes[buffer] for buffer in self.piece.outputs])
        return fx.GraphModule(self.root, self.graph)

    def _call(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> fx.Node:
        target = function if ops.is_operator(function) else _named(function, name)
        call = self.graph.create_node("call_function", target, tuple(args), kwargs, f"{name}_{len(self.nodes)}")
        call.meta["step"] = self.at
        return call

    def _unpack(self, result: fx.Node, buffers: Sequence[Buffer], positions: Sequence[int]) -> None:
        for buffer, position in zip(buffers, positions, strict=True):
            name = f"item_{len(self.nodes)}"
            self.nodes[buffer] = self.graph.create_node(
                "call_function", operator.getitem, (result, position), None, name
            )

    def _step(self, step: Step, inputs: list[fx.Node]) -> None:
        if step.handover:
            handed = self._call(HandingOver(step.handover, self.placed, self.rank).run, "hand_over", inputs)
            return self._unpack(handed, step.outputs, range(len(step.outputs)))
        mesh, coords, out = self.placed.mesh, self.rank.coords, step.outputs[0]
        if step.kind == COMPUTE:
            self._compute(step, inputs)
        elif step.strips:
            self.nodes[out] = self._call(ProductInStrips(step.strips, mesh, self.rank).run, "in_strips", inputs)
        elif step.kind == MOVE:
            assert step.move is not None
            self.nodes[out] = self._call(local_move(out.value.shape, step.move, mesh, coords), "keep_own", inputs)
        elif step.kind == ZEROS:
            shape = local_shape(out.value.shape, out.layout, mesh, coords)
            options: dict[str, Any] = {"dtype": out.dtype, "device": self.rank.device}
            self.nodes[out] = self._call(aten.zeros.default, "zeros", [list(shape)], options)
        elif step.kind == ADD:
            self.nodes[out] = self._call(aten.add.Tensor, "accumulate", inputs)
        elif step.product:
            self.nodes[out] = self._call(Accumulator.add_product, "add_product", inputs)
        elif step.kind == ACCUMULATE:
            self.nodes[out] = self._call(Accumulator.add, "add_part", inputs)
        elif step.kind == COPY:
            options = {"dtype": out.dtype, "memory_format": torch.contiguous_format}
            self.nodes[out] = self._call(aten._to_copy.default, "copy", inputs, options)
        else:
            transfer = step.transfer
            assert transfer is not None
            exchange = Exchange(transfer, mesh, coords, self.rank.group(transfer.axes), self.rank.device.type == "cpu")
            if step.kind == START:
                self.nodes[out] = self._call(exchange.start, transfer.kind, inputs)
            else:
                self._unpack(self._call(exchange.finish, "wait", inputs), step.outputs, range(len(step.outputs)))

    def _compute(self, step: Step, inputs: list[fx.Node]) -> None:
        node, placed = step.node, self.placed
        here = Here(node, placed.menus[node], placed.choices[node], self.rank, step.is_for_state)
        operands = inputs[: len(node.operands)]
        if here.rule.foreign:
            operands = [
                self._call(laid_out_as, f"restride{at}", [operand, value.shape, value.stride])
                for at, (operand, value) in enumerate(zip(operands, node.operands, strict=True))
            ]
        tensors, scalars = iter(operands), iter(inputs[len(node.operands) :])
        args = map_args(node.args, lambda value: next(tensors if value.dtype else scalars))
        call = bind(node, here, {name: self._lifted(arg) for name, arg in args.items()})
        if step in self.overwritten and call.function is node.op:
            call = KernelCall(*in_place_call(node, args, self.overwritten[step]))
        reads_mask = node.kind == ATTENTION and "formula" in node.args and not here.is_empty
        kernel = sharing_surveys(call.function, self.at) if reads_mask else call.function
        function = wrapped(kernel, node, here, placed, self.piece.first_draw)
        positional = (self.seed, *call.args) if is_random(node, here.rule) else call.args
        result = self._call(function, node.kind.rpartition("::")[2].strip("_"), positional, call.kwargs)
        if node.packed:
            self._unpack(result, step.outputs, [value.index for value in node.values])
        else:
            self.nodes[step.outputs[0]] = result

    def _lifted(self, arg: Any) -> Any:
        if isinstance(arg, Subgraph):
            name = f"subgraph_{id(arg)}"
            self.root.add_module(name, arg.on(self.rank.device))
            return self.graph.get_attr(name)
        return type(arg)(map(self._lifted, arg)) if isinstance(arg, list | tuple) else arg
