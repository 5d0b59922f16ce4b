"""Flash attention on sequences of different lengths that lie end to end."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat.kernels.sdpa import flash_operand

aten = torch.ops.aten


class Lengths(NamedTuple):
    """Where the sequences start among the queries and among the keys, as int32 tensors that end with the totals.

    A query sees `left` keys before its own place and `right` keys after it. -1 stands for all.
    """

    query_starts: Tensor
    key_starts: Tensor
    longest_queries: int
    longest_keys: int
    left: int
    right: int

    def keywords(self, scale: float) -> dict[str, Any]:
        is_plain = self.left < 0 and self.right <= 0
        window = {} if is_plain else {"window_size_left": self.left, "window_size_right": self.right}
        return {"scale": scale, **window}


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, dropout_p: float, scale: float
) -> tuple[Tensor, list[Tensor]]:
    """Run attention on tensors of the shape (tokens, heads, width), and return its output and its state."""
    out, *state, _ = aten._flash_attention_forward(
        *map(_operand, (q, k, v)), *lengths[:4], dropout_p, lengths.right == 0, False, **lengths.keywords(scale)
    )
    return out[..., : v.shape[2]], state


def varlen_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    state: list[Tensor],
    lengths: Lengths,
    dropout_p: float,
    scale: float,
) -> list[Tensor]:
    grad, out = (_operand(x.contiguous()) for x in (grad, out))
    tensors, (lse, *random) = (grad, *map(_operand, (q, k, v)), out), state
    gradients = aten._flash_attention_backward(
        *tensors, lse, *lengths[:4], dropout_p, lengths.right == 0, *random, **lengths.keywords(scale)
    )
    return [gradient[..., : x.shape[2]] for gradient, x in zip(gradients, (q, k, v), strict=True)]


def _operand(x: Tensor) -> Tensor:
    return flash_operand(x[None])[0]
