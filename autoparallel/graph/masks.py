"""Prove that a mask which depends on no input is causal, without building it whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from autoparallel.graph.nodes import Node, Value, map_args
from compat import ops

_MAX_NUMEL = 1 << 27
_BAND_NUMEL = 1 << 23
_ELEMENTWISE = frozenset({"aten::_to_copy", "aten::clone", "aten::where", "aten::masked_fill"})


class _UnprovableError(Exception):
    pass


def _squeezed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with size 1 along every dimension that it does not vary in."""
    for dim, size in enumerate(tensor.shape):
        if size > 1 and (tensor.stride(dim) == 0 or torch.equal(tensor, tensor.narrow(dim, 0, 1).expand_as(tensor))):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _call(node: Node, args: dict[str, Any]) -> Any:
    positional, keywords = ops.call_arguments(node.op, args)
    return node.op(*positional, **keywords)


class MaskProver:
    def __init__(self, constants: Mapping[str, torch.Tensor]) -> None:
        self.constants = constants
        self.known: dict[Value, torch.Tensor] = {}
        self.verdicts: dict[Value, str | None] = {}
        self.evaluated: set[str] = set()

    def classify(self, mask: Value, queries: int, keys: int) -> str | None:
        """Say whether the mask is "causal", "open" (it hides nothing), or neither."""
        if mask not in self.verdicts:
            constants = _constants_behind(mask)
            self.evaluated.update(constants or ())
            try:
                self.verdicts[mask] = None if constants is None else self._classify(mask, queries, keys)
            except _UnprovableError:
                self.verdicts[mask] = None
        return self.verdicts[mask]

    def _classify(self, mask: Value, queries: int, keys: int) -> str | None:
        causal, is_open = queries == keys == mask.shape[-2], True
        step = max(1, _BAND_NUMEL // keys)
        for start in range(0, mask.shape[-2], step):
            rows = slice(start, min(start + step, mask.shape[-2]))
            band = self._band(mask, rows)
            if band.dtype != torch.bool:
                if not ((band == 0) | (band <= torch.finfo(band.dtype).min)).all():
                    return None
                band = band == 0
            is_open = is_open and bool(band.all())
            triangle = torch.ones(rows.stop - start, keys, dtype=torch.bool).tril_(start)
            causal = causal and torch.equal(*torch.broadcast_tensors(band, triangle))
            if not causal and not is_open:
                return None
        return "open" if is_open else "causal"

    def _band(self, value: Value, rows: slice) -> torch.Tensor:
        """Some rows of `value`, in a shape that broadcasts to them."""
        node = value.node
        has_rows = value.ndim >= 2 and value.shape[-2] > 1
        if has_rows and node.kind == "aten::expand":
            return self._band(node.operands[0], rows)
        if has_rows and (node.kind in _ELEMENTWISE or ops.has_tag(node.op, "pointwise")) and not node.packed:
            return _call(node, map_args(node.args, lambda operand: self._band(operand, rows)))
        tensor = _squeezed(self._whole(value))
        return tensor[..., rows, :] if tensor.ndim >= 2 and tensor.shape[-2] > 1 else tensor

    def _whole(self, value: Value) -> torch.Tensor:
        node = value.node
        if node.kind == "constant":
            constant = self.constants[str(node.key)]
            if constant.is_meta:
                raise _UnprovableError
            return constant.cpu()
        if value not in self.known:
            if value.numel > _MAX_NUMEL and not node.is_view:
                raise _UnprovableError
            result = _call(node, map_args(node.args, self._whole))
            self.known[value] = result[value.index] if node.packed else result
        return self.known[value]


def _constants_behind(value: Value) -> set[str] | None:
    """None if it depends on anything else."""
    seen, waiting = set(), [value.node]
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        unsteady = "empty" in node.kind or ops.has_tag(node.op, "nondeterministic_seeded")
        if node.kind != "constant" and (unsteady or node.scalars or not node.kind.startswith("aten::")):
            return None
        waiting += [operand.node for operand in node.operands]
    return {str(node.key) for node in seen if node.kind == "constant"}
