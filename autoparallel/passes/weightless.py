"""Compute the values of a graph that depend on no weight, such as masks and positions, without running the graph.

A mask can be computed together with the scores that it is added to. Those then count as zero.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoparallel.ir.evaluate import call, is_elementwise, shrunk
from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value, map_args
from autoparallel.ir.rewrite import UNWRITTEN
from autoparallel.ops.padding.by_rule import COPIES
from compat import ops
from compat.capture.growth import as_symbols

_CARRY_MASKS = COPIES | aten_names("add sub where masked_fill maximum clamp clamp_min cat slice")
_READ_MEMORY = UNWRITTEN | aten_names("as_strided as_strided_scatter")
_FILLS = aten_names("zeros ones full")
Sources = Callable[[Node], Tensor]  # gives the inputs, buffers and constants


class Weightless:
    """Numbers the values that depend on no weight, and computes them. Equal ones, as in each layer, share a number.

    The inputs in `trained` count as weights. A value's recipe stays as it was when it got its number.
    """

    def __init__(self, trained: Container[Any] = ()) -> None:
        self._trained = trained
        self._is_known: dict[Node, bool] = {}
        self._carries: dict[Node, bool] = {}
        self._numbers: dict[Value, int] = {}
        self._by_text: dict[Hashable, int] = {}
        self._recipes: list[tuple[Value, Node | None]] = []

    def is_known(self, node: Node) -> bool:
        """Return whether the node depends on no weight and on no random number."""
        if node not in self._is_known:
            is_plain = node.kind.startswith("aten::") and node.kind not in _READ_MEMORY and not node.scalars
            is_steady = is_plain and not ops.has_tag(node.op, "nondeterministic_seeded")
            waiting = sorted((value.node for value in node.operands), key=lambda each: each.kind != "parameter")
            is_given = node.kind in ("buffer", "constant") or (node.kind == "input" and node.key not in self._trained)
            self._is_known[node] = is_given or (is_steady and all(map(self.is_known, waiting)))
        return self._is_known[node]

    def carries_mask(self, node: Node) -> bool:
        """Return whether the node is known, or only adds scores to something known, or selects them by it."""
        if node not in self._carries:
            conditions = [node[name].node for name in ("condition", "mask") if name in node.operand_names]
            scales = node.kind in ("aten::mul", "aten::div") and len(node.operands) == 1 and not node.scalars
            passes = scales or (node.kind in _CARRY_MASKS and all(map(self.is_known, conditions)))
            has_mask = passes and any(self.carries_mask(value.node) for value in node.operands)
            self._carries[node] = self.is_known(node) or has_mask
        return self._carries[node]

    def number(self, value: Value) -> int:
        if value not in self._numbers:
            node, is_computed = value.node, self.carries_mask(value.node)
            args = map_args(node.args, lambda x: f"#{self.number(x)}") if is_computed else None
            how = None if args is None else (node.op, repr(as_symbols(list(args.values()))))
            text = how, node.kind, node.key, value.index, value.dtype, repr(as_symbols(value.shape))
            self._numbers[value] = self._by_text.setdefault(text, len(self._by_text))
            if len(self._recipes) < len(self._by_text):
                self._recipes.append((value, node.copy() if is_computed else None))
        return self._numbers[value]

    def evaluator(
        self, sources: Sources, device: torch.device, sized: Callable[[Any], Any] = lambda argument: argument
    ) -> Callable[[int], Tensor]:
        """Return a function from a value's number to its tensor. `sized` puts a call's sizes into an argument."""
        known: dict[int, Tensor] = {}

        def evaluate(number: int) -> Tensor:
            if number not in known:
                value, node = self._recipes[number]
                known[number] = compute(value, node).expand(sized(value.shape))
            return known[number]

        def compute(value: Value, node: Node | None) -> Tensor:
            if node is None:
                return torch.zeros((), dtype=value.dtype, device=device)
            if node.is_boundary:
                return sources(node).detach().to(device, value.dtype, non_blocking=device.type != "cpu")
            given = {name: sized(argument) for name, argument in node.args.items()}
            given |= {"size": []} if node.kind in _FILLS else {}
            reduce: Any = shrunk if is_elementwise(node) else lambda tensor: tensor
            return _run(node, map_args(given, lambda x: reduce(evaluate(self._numbers[x]))), device)[value.index]

        return evaluate


def _run(node: Node, args: Mapping[str, Any], device: torch.device) -> Sequence[Tensor]:
    if node.kind in ("aten::view", "aten::_unsafe_view") and "size" in args:
        return [args["self"].reshape(args["size"])]
    result = call(node, {**args, "device": device} if ops.takes_argument(node.op, "device") else args)
    return result if node.packed else [result]
