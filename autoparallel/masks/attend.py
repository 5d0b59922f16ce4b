"""Attention under a formula: one call with a small bias, or tiles whose results are merged by their logsumexps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoparallel.masks import tiles
from autoparallel.masks.formula import CAUSAL, Flag, Formula, Mask, all_of, literals
from autoparallel.masks.survey import survey
from autoparallel.masks.tiles import BIASED, TRIANGLE, Scores, Tile
from compat import kernels
from compat.compile.boxes import packed_away, unpacked

_TILED = "tiled"


def is_keyed(formula: Formula, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether it is the same for every query. `shapes` are those of its vectors."""
    return all(isinstance(each, Flag) and shapes[each.vector][2] == 1 for each in literals(formula))


@dataclass(frozen=True)
class MaskedAttention:
    """`formula` and `is_causal` both hold."""

    formula: Formula
    is_causal: bool
    dropout_p: float
    scale: float | None

    def choose(
        self, q: Tensor, k: Tensor, v: Tensor, vectors: Sequence[Tensor], device: torch.device, backends: str
    ) -> dict[str, Any]:
        """The rest of `forward`'s arguments. Only the tensors' shapes and dtypes count."""

        def kernel(mask: Tensor | None, is_causal: bool, **options: Any) -> str:
            return kernels.choose_attention(
                q, k, v, mask, self.dropout_p, is_causal, device=device, backends=backends, **options
            )

        bias = q.new_empty((q.shape[0], 1, q.shape[2], k.shape[2]), dtype=torch.bool)
        plain, keyed = kernel(None, False), is_keyed(self.formula, [vector.shape for vector in vectors])
        on_gpu = device.type != "cpu" or plain in kernels.FUSED
        pace = tiles.TENSOR_CORES if plain in ("flash", "cudnn") else tiles.GPU if on_gpu else tiles.CPU
        scores = Scores(q.shape[0], q.shape[1], q.shape[2], k.shape[2], pace)
        if not scores.is_one_call(self._with_causal, keyed):
            return {"biased": kernel(bias, False), "plain": plain, "scores": scores}
        # cuDNN takes a bias only as a whole matrix.
        return {"biased": kernel(bias, self.is_causal, without="cudnn") if keyed else kernel(bias, False)}

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        vectors: Sequence[Tensor],
        biased: str,
        plain: str = "",
        scores: Scores | None = None,
        is_blank: bool = False,
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """As `kernels.attention`. Blank tensors hold no data, so they get typical tiles."""
        if scores is None:
            bias, is_causal = self._whole(q, k, vectors)
            return kernels.attention(q, k, v, bias, self.dropout_p, is_causal, self.scale, biased)
        mask = self._mask(q, k, vectors)
        if is_blank:
            chosen = scores.typical_tiles(mask.formula)[0]
        else:
            chosen = scores.tiles(survey(mask, scores.side).cpu().numpy())
        if _is_alone(chosen, q, k):
            out, state = self._forward_tile(chosen[0], plain, None, q, k, v)
            return out, (_TILED, packed_away([(chosen[0], state)], q.device))
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros((q.shape[0], q.shape[2], q.shape[1], v.shape[3]), dtype=wide).transpose(1, 2)
        total, done = q.new_full(q.shape[:3], -math.inf, dtype=wide), []
        for tile in chosen:
            seen = _bias_of(tile, mask)
            part, state = self._forward_tile(tile, plain if seen is None else biased, seen, q, k, v)
            own, so_far = kernels.logsumexp_in(state, len(tile.queries)), _of_queries(total, tile)
            if seen is not None:  # kernels differ in what they give a query that sees nothing
                own = own.masked_fill(~seen.any(3), -math.inf)
            so_far.copy_(torch.logaddexp(so_far, own))
            _of_queries(out, tile).lerp_(part.to(wide), (own - so_far).exp_().nan_to_num_(0.0).unsqueeze(3))
            done.append((tile, state))
        # Given the whole row's logsumexp and output, a kernel's backward computes its tile's share of the gradients.
        total.masked_fill_(total.isneginf(), 0)
        for tile, state in done:
            kernels.logsumexp_in(state, len(tile.queries)).copy_(_of_queries(total, tile))
        return out.to(q.dtype), (_TILED, packed_away(done, q.device))

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        vectors: Sequence[Tensor],
        out: Tensor,
        lse: tuple[Any, ...],
        is_blank: bool = False,
    ) -> tuple[Tensor, ...]:
        """As `kernels.attention_backward`."""
        if lse[0] != _TILED:
            bias, is_causal = self._whole(q, k, vectors)
            return kernels.attention_backward(
                grad, q, k, v, bias, out, lse, self.dropout_p, is_causal, self.scale, False
            )
        mask, done = self._mask(q, k, vectors), unpacked(lse[1], []) if is_blank else unpacked(lse[1])

        def of_tile(tile: Tile, state: tuple[Any, ...]) -> tuple[Tensor, ...]:
            operands = _of_queries(grad, tile), *_operands(tile, q, k, v), _bias_of(tile, mask), _of_queries(out, tile)
            return kernels.attention_backward(
                *operands, state, self.dropout_p, tile.kind == TRIANGLE, self.scale, False
            )

        if _is_alone([tile for tile, _ in done], q, k):
            return of_tile(*done[0])
        sums = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v)]
        for tile, state in done:
            for total, part in zip(_operands(tile, *sums), of_tile(tile, state), strict=False):
                total += part
        return *(total.to(q.dtype) for total in sums), q.new_zeros(0)

    @property
    def _with_causal(self) -> Formula:
        return all_of(CAUSAL, self.formula) if self.is_causal else self.formula

    def _mask(self, q: Tensor, k: Tensor, vectors: Sequence[Tensor]) -> Mask:
        return Mask(self._with_causal, vectors, q.shape[2], k.shape[2], q.device)

    def _whole(self, q: Tensor, k: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, bool]:
        """The bias and `is_causal` of a single call."""
        if is_keyed(self.formula, [vector.shape for vector in vectors]):
            return Mask(self.formula, vectors, q.shape[2], k.shape[2], q.device).evaluate(), self.is_causal
        return self._mask(q, k, vectors).evaluate(), False

    def _forward_tile(
        self, tile: Tile, kernel: str, seen: Tensor | None, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, tuple[Any, ...]]:
        is_causal = tile.kind == TRIANGLE
        operands = _operands(tile, q, k, v)
        return kernels.attention(*operands, seen, self.dropout_p, is_causal, self.scale, kernel, is_part=True)


def _is_alone(chosen: Sequence[Tile], q: Tensor, k: Tensor) -> bool:
    """Whether there is nothing to merge, as in a batch without padding."""
    sizes = [(len(tile.rows), len(tile.queries), len(tile.keys)) for tile in chosen]
    return sizes == [(q.shape[0], q.shape[2], k.shape[2])] and chosen[0].kind != BIASED


def _cut(span: range) -> slice:
    return slice(span.start, span.stop)


def _of_queries(x: Tensor, tile: Tile) -> Tensor:
    return x[_cut(tile.rows), :, _cut(tile.queries)]


def _operands(tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    of_keys = _cut(tile.rows), slice(None), _cut(tile.keys)
    return _of_queries(q, tile), k[of_keys], v[of_keys]


def _bias_of(tile: Tile, mask: Mask) -> Tensor | None:
    return mask.evaluate(_cut(tile.rows), _cut(tile.queries), _cut(tile.keys)) if tile.kind == BIASED else None
