"""Write a piece of the schedule as one rank's FX graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from autoparallel.ir.convert import Subgraph
from autoparallel.schedule.instructions import Buffer, Instruction
from autoparallel.schedule.lower.pieces import Piece
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.placed import Placed
from compat import ops


def emit(piece: Piece, placed: Placed, rank: MeshRank, overwritten: Mapping[Instruction, int] | None = None) -> Any:
    """Return a GraphModule of `(seed, tensors)` that returns a list of the piece's outputs.

    `tensors` holds the piece's inputs. The graph empties that list, and drops each tensor after its last use.
    `overwritten` has, for some instructions, the operand that they may write over.
    """
    code = Code(placed, rank, piece.first_draw, overwritten or {})
    tensors = code.graph.placeholder("tensors")
    nodes: dict[Buffer, fx.Node] = {each: code.graph.call_method("pop", (tensors,)) for each in reversed(piece.inputs)}
    for code.position, instr in enumerate(piece.instructions):
        nodes.update(zip(instr.outputs, instr.emit(code, [nodes[buffer] for buffer in instr.inputs]), strict=True))
    code.graph.output([nodes[buffer] for buffer in piece.outputs])
    return fx.GraphModule(code.root, code.graph)


class Code:
    """The FX graph that instructions append their calls to. `position` is the index of the current instruction."""

    def __init__(self, placed: Placed, rank: MeshRank, first_draw: int, overwritten: Mapping[Instruction, int]) -> None:
        self.placed, self.rank, self.first_draw, self.overwritten = placed, rank, first_draw, overwritten
        self.graph, self.root, self.position = fx.Graph(), torch.nn.Module(), 0
        self.seed = self.graph.placeholder("seed")

    def call(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> fx.Node:
        """Append a call of an operator, or of any function under this name."""
        target = function if ops.is_operator(function) else _named(function, name)
        call = self.graph.create_node("call_function", target, tuple(args), kwargs, f"{name}_{len(self.graph.nodes)}")
        call.meta["instruction"] = self.position
        return call

    def unpack(self, result: fx.Node, positions: Iterable[int]) -> list[fx.Node]:
        """Return a node for each of these items of a call's result."""
        graph = self.graph
        return [
            graph.create_node("call_function", operator.getitem, (result, at), None, f"item_{len(graph.nodes)}")
            for at in positions
        ]

    def lifted(self, arg: Any) -> Any:
        """Return an argument with each subgraph in it replaced by a node that fetches it."""
        if isinstance(arg, Subgraph):
            name = f"subgraph_{id(arg)}"
            self.root.add_module(name, arg.on(self.rank.device))
            return self.graph.get_attr(name)
        return type(arg)(map(self.lifted, arg)) if isinstance(arg, list | tuple) else arg


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return the function under a name. FX calls a function by its name, which closures and bound methods lack."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return call
