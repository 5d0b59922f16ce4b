"""Take a microbatch's rows of a tensor, and gather its results, on one rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoparallel.ir.nodes import PUT_PART, Node
from autoparallel.ops.local import LocalOp
from compat import kernels


class Rows:
    """Access to a microbatch's rows in this rank's shard of a whole value."""

    def __init__(self, node: Node, here: LocalOp) -> None:
        self._dim = node["dim"]
        self._sizes = here.size("outer") * here.size("ways"), here.size("all"), here.size("inner")

    def of(self, whole: Tensor, rows: range) -> Tensor:
        return whole.unflatten(self._dim, self._sizes).narrow(self._dim + 1, rows.start, len(rows))

    def take(self, whole: Tensor, rows: range) -> Tensor:
        return self.of(whole, rows).clone(memory_format=torch.contiguous_format).flatten(self._dim, self._dim + 2)


class Accumulator:
    """One result, summed or assembled over the microbatches of a step. `rows` are those of the next microbatch."""

    def __init__(self, node: Node, here: LocalOp) -> None:
        self._node, self._here, self.rows = node, here, range(0)
        self.total: Tensor | None = None

    def add(self, part: Tensor) -> None:
        node = self._node
        if node.kind == PUT_PART:
            self.total = part.new_empty(self._here.result_shapes[0]) if self.total is None else self.total
            place = Rows(node, self._here).of(self.total, self.rows)
            place.copy_(part.reshape(place.shape))
        elif self.total is not None:
            self.total += part
        elif isinstance(part, Tensor):
            self.total = part.to(node.result.dtype, memory_format=torch.contiguous_format, copy=True)
        else:  # a Python number, of the only microbatch
            self.total = part

    def add_product(self, *operands: Tensor) -> None:
        """Add the product of two matrices. Float8 matrices come after their scales."""
        add: Any = kernels.add_product if len(operands) == 2 else kernels.add_scaled_product
        self.total = add(self.total, *operands, self._node.result.dtype)
