"""Check, for one call's inputs, that a mask leaves every query a key to see.

Only the mask is computed. It depends on no weight, and the scores that it is added to count as zero.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoparallel.ir.evaluate import call, is_elementwise, shrunk
from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value, map_args
from autoparallel.ir.rewrite import UNWRITTEN
from autoparallel.ops.padding.by_rule import COPIES
from autoparallel.ops.padding.scores import Premise
from autoparallel.ops.ranges import HIDDEN
from compat import ops
from compat.capture.growth import as_symbols

_CARRY_MASKS = COPIES | aten_names("add sub where masked_fill maximum clamp clamp_min cat slice")
_SHOWN = HIDDEN / 10


class Premises:
    """The masks that each call must check. A model's layers usually share one, so equal ones are computed once."""

    def __init__(self, premises: Sequence[Premise]) -> None:
        self._is_known: dict[Node, bool] = {}
        self._numbers: dict[Value, int] = {}
        self._by_text: dict[Hashable, int] = {}
        self._premises = list({(self._number(value), dim): (value, dim) for value, dim in premises}.values())

    def __bool__(self) -> bool:
        return bool(self._premises)

    def _depends_on_no_weight(self, node: Node) -> bool:
        if node not in self._is_known:
            is_plain = node.kind.startswith("aten::") and node.kind not in UNWRITTEN and not node.scalars
            is_steady = is_plain and not ops.has_tag(node.op, "nondeterministic_seeded")
            waiting = sorted((value.node for value in node.operands), key=lambda each: each.kind != "parameter")
            self._is_known[node] = node.kind in ("input", "buffer", "constant") or (
                is_steady and all(map(self._depends_on_no_weight, waiting))
            )
        return self._is_known[node]

    def _is_computed(self, node: Node) -> bool:
        if self._depends_on_no_weight(node):
            return True
        conditions = [node[name].node for name in ("condition", "mask") if name in node.operand_names]
        if node.kind in ("aten::mul", "aten::div"):
            return len(node.operands) == 1 and self._is_computed(node.operands[0].node)
        is_known = all(map(self._depends_on_no_weight, conditions))
        return node.kind in _CARRY_MASKS and is_known and any(self._is_computed(x.node) for x in node.operands)

    def _number(self, value: Value) -> int:
        if value not in self._numbers:
            node = value.node
            args = map_args(node.args, lambda x: f"#{self._number(x)}") if self._is_computed(node) else None
            how = None if args is None else (node.op, repr(as_symbols(list(args.values()))))
            text = how, node.kind, node.key, value.index, value.dtype, repr(as_symbols(value.shape))
            self._numbers[value] = self._by_text.setdefault(text, len(self._by_text))
        return self._numbers[value]

    def hold(self, sources: Callable[[Node], Tensor], sized: Callable[[Any], Any], device: torch.device) -> bool:
        """Return whether every mask leaves each query a key to see.

        `sources` gives the inputs, buffers and constants, and `sized` puts the call's sizes into an argument.
        """
        known: dict[int, Tensor] = {}

        def evaluate(value: Value) -> Tensor:
            if (number := self._numbers[value]) not in known:
                known[number] = compute(value).expand(sized(value.shape))
            return known[number]

        def compute(value: Value) -> Tensor:
            node = value.node
            if node.is_boundary and node.kind != "parameter":
                return sources(node).detach().to(device, value.dtype)
            if not self._is_computed(node):
                return torch.zeros((), dtype=value.dtype, device=device)
            given = (lambda x: shrunk(evaluate(x))) if is_elementwise(node) else evaluate
            args = map_args({name: sized(argument) for name, argument in node.args.items()}, given)
            return _run(node, args, device)[value.index]

        return all(bool((shrunk(evaluate(value)).amax(dim) > _SHOWN).all()) for value, dim in self._premises)


def _run(node: Node, args: Mapping[str, Any], device: torch.device) -> Sequence[Tensor]:
    if node.kind in ("aten::view", "aten::_unsafe_view") and "size" in args:
        return [args["self"].reshape(args["size"])]
    result = call(node, {**args, "device": device} if ops.takes_argument(node.op, "device") else args)
    return result if node.packed else [result]
