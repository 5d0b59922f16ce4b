"""Run attention under a mask's formula, as one call with a small bias or as tiles merged by their logsumexps."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from autoparallel.ops.attention import tiles
from autoparallel.ops.attention.blocks import blocks_by_row, joined
from autoparallel.ops.attention.formula import CAUSAL, Flag, Formula, Mask, all_of, depends_on_data, literals
from autoparallel.ops.attention.survey import survey
from autoparallel.ops.attention.tiles import BIASED, TRIANGLE, Scores, Tile
from autoparallel.ops.attention.varlen import BY_BLOCKS, Sequences, Varlen
from compat import kernels
from compat.compile.boxes import packed_away, unpacked

_TILED = "tiled"
Done: TypeAlias = list[tuple[Tile, tuple[Any, ...]]]  # each tile with its kernel's state
Surveys: TypeAlias = dict[Hashable, Any]  # what the host has read of masks over the same vectors


class Tiling(NamedTuple):
    """The kernels for tiles with and without a bias, and the sizes of the attention call that is tiled."""

    biased: str
    plain: str
    scores: Scores
    spare: str  # the kernel for unbiased tiles that cuDNN must not get, where `plain` is cuDNN

    def read(self, mask: Mask, surveys: Surveys | None) -> tuple[Tile, ...]:
        """Return the mask's tiles. The host waits for the device only for a data-dependent mask not in `surveys`."""
        surveys, key = {} if surveys is None else surveys, (mask.formula, mask.queries, mask.keys, self.scores.side)
        if key not in surveys:
            located = mask if depends_on_data(mask.formula) else replace(mask, device=torch.device("cpu"))
            squares = survey(located, self.scores.side)
            surveys[key] = squares.cpu().numpy() if located is mask else squares.numpy()
        return self.scores.tiles(surveys[key])

    def calls(self, chosen: Sequence[Tile], formula: Formula) -> Iterator[tuple[Tile, str]]:
        """Yield tiles that cover the same scores as `chosen`, each with a kernel that takes its sizes."""
        varies = depends_on_data(formula)
        for tile in chosen:
            if tile.kind == BIASED or self.plain != "cudnn":
                yield tile, self.biased if tile.kind == BIASED else self.plain
                continue
            regular, rest = self.scores.regular_part(tile) if varies else ([tile], [])
            for each in regular:
                is_safe = kernels.is_safe_for_cudnn(len(each.queries), len(each.keys), each.kind == TRIANGLE, False)
                yield each, self.plain if is_safe else self.spare
            yield from ((each, self.spare) for each in rest)


def is_keyed(formula: Formula, shapes: Sequence[Sequence[int]]) -> bool:
    """Return whether the formula is the same for every query. `shapes` are the shapes of its vectors."""
    return all(isinstance(each, Flag) and shapes[each.vector][2] == 1 for each in literals(formula))


@dataclass(frozen=True)
class MaskedAttention:
    """Attention in which a query sees a key if `formula` holds and, with `is_causal`, the causal mask allows it."""

    formula: Formula
    is_causal: bool
    dropout_p: float
    scale: float | None

    def tiling(self, q: Tensor, k: Tensor, v: Tensor, device: torch.device, backends: str) -> Tiling:
        """Return the kernels to use for tiles. Only the tensors' shapes and dtypes are read."""
        options: dict[str, Any] = {"device": device, "backends": backends}
        unbiased = functools.partial(kernels.choose_attention, q, k, v, None, self.dropout_p, False, **options)
        plain = unbiased()
        on_gpu = device.type != "cpu" or plain in kernels.FUSED
        pace = tiles.TENSOR_CORES if plain in ("flash", "cudnn") else tiles.GPU if on_gpu else tiles.CPU
        scores = Scores(q.shape[0], q.shape[1], q.shape[2], k.shape[2], pace)
        return Tiling(
            self._biased(q, k, v, False, **options, without="cudnn"), plain, scores, unbiased(without="cudnn")
        )

    def choose(
        self, q: Tensor, k: Tensor, v: Tensor, shapes: Sequence[Sequence[int]], device: torch.device, backends: str
    ) -> Tiling | str:
        """Return a tiling, or the name of one kernel where tiles cannot pay. `shapes` are those of the vectors."""
        tiling = self.tiling(q, k, v, device, backends)
        keyed = is_keyed(self.formula, shapes)
        if not tiling.scores.is_one_call(self.with_causal, keyed):
            return tiling
        if not keyed:
            return self._biased(q, k, v, False, device=device, backends=backends)
        # cuDNN takes a bias only as a whole matrix.
        return self._biased(q, k, v, self.is_causal, device=device, backends=backends, without="cudnn")

    def _biased(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, **options: Any) -> str:
        bias = q.new_empty((q.shape[0], 1, q.shape[2], k.shape[2]), dtype=torch.bool)
        return kernels.choose_attention(q, k, v, bias, self.dropout_p, is_causal, **options)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        vectors: Sequence[Tensor],
        tiling: Tiling | str,
        is_blank: bool = False,
        surveys: Surveys | None = None,
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the output and the state for backward, as `kernels.attention` does.

        With `is_blank` the tensors hold no data, so the mask is not read and typical tiles are used.
        """
        if isinstance(tiling, str):
            bias, is_causal = self._whole(q, k, vectors)
            return kernels.attention(q, k, v, bias, self.dropout_p, is_causal, self.scale, tiling)
        mask = self._mask(q, k, vectors)
        chosen = tiling.scores.typical_tiles(mask.formula)[0] if is_blank else tiling.read(mask, surveys)
        if _is_alone(chosen, q, k):
            out, state = self._forward_tile(chosen[0], tiling.plain, None, q, k, v)
            done = [(chosen[0], state)]
        else:
            out, done = self.merged(chosen, tiling, mask, q, k, v)
        return out, (_TILED, packed_away(done, q.device))

    def packed(
        self,
        varlen: Varlen,
        tiling: Tiling | str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        vectors: Sequence[Tensor],
        is_blank: bool = False,
        surveys: Surveys | None = None,
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Run forward on packed rows, with each document as one sequence, or as tiles if a row has no such form."""
        if is_blank:
            return varlen.forward(q, k, v, None)
        surveys, key = {} if surveys is None else surveys, (BY_BLOCKS, self.with_causal)
        if key not in surveys:
            (rows, _, length, _), host = q.shape, torch.device("cpu")
            mask, listed = (
                Mask(self.with_causal, [x.cpu() for x in vectors], length, length, host),
                np.ones((rows, length)),
            )
            blocks = joined(blocks_by_row(mask, listed, listed, True), [length] * rows, [length] * rows)
            surveys[key] = Sequences(blocks, length, q.device) if all(each.bias is None for each in blocks) else None
        if surveys[key]:
            return varlen.forward(q, k, v, surveys[key])
        out, state = self.forward(q, k, v, vectors, tiling, surveys=surveys)
        return out, (BY_BLOCKS, packed_away(state, q.device))

    def packed_backward(self, varlen: Varlen, vectors: Sequence[Tensor], lse: tuple[Any, ...], **args: Any) -> Any:
        """Run the backward of `packed`, whose state is a tuple if it has run as tiles."""
        if isinstance(state := unpacked(lse[1], None), tuple):
            return self.backward(vectors=vectors, lse=state, **args)
        return varlen.backward(lse=lse, **args)

    def merged(
        self, chosen: Sequence[Tile], tiling: Tiling, mask: Mask, q: Tensor, k: Tensor, v: Tensor, first: int = 0
    ) -> tuple[Tensor, Done]:
        """Run each tile, and return the merged output and each tile's state. `q` starts at query number `first`."""
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros((q.shape[0], q.shape[2], q.shape[1], v.shape[3]), dtype=wide).transpose(1, 2)
        total, done = q.new_full(q.shape[:3], -math.inf, dtype=wide), []
        for tile, kernel in tiling.calls(chosen, mask.formula):
            seen, local = _bias_of(tile, mask), _shifted(tile, first)
            part, state = self._forward_tile(local, kernel, seen, q, k, v)
            own, so_far = kernels.logsumexp_in(state, len(tile.queries)), _of_queries(total, local)
            if seen is not None:  # kernels differ in what they return for a query that sees no key
                own = own.masked_fill(~seen.any(3), -math.inf)
            so_far.copy_(torch.logaddexp(so_far, own))
            _of_queries(out, local).lerp_(part.to(wide), (own - so_far).exp_().nan_to_num_(0.0).unsqueeze(3))
            done.append((tile, state))
        # Given the whole row's logsumexp and output, a kernel's backward computes its tile's share of the gradients.
        total.masked_fill_(total.isneginf(), 0)
        for tile, state in done:
            kernels.logsumexp_in(state, len(tile.queries)).copy_(_of_queries(total, _shifted(tile, first)))
        return out.to(q.dtype), done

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
        """Return the gradients, as `kernels.attention_backward` does."""
        if lse[0] != _TILED:
            bias, is_causal = self._whole(q, k, vectors)
            return kernels.attention_backward(
                grad, q, k, v, bias, out, lse, self.dropout_p, is_causal, self.scale, False
            )
        mask, done = self._mask(q, k, vectors), unpacked(lse[1], []) if is_blank else unpacked(lse[1])
        if _is_alone([tile for tile, _ in done], q, k):
            return self._backward_tile(done[0][0], done[0][1], None, grad, q, k, v, out)
        sums = list(map(wide_zeros, (q, k, v)))
        self.add_gradients(sums, done, mask, grad, q, k, v, out)
        return *(total.to(q.dtype) for total in sums), q.new_zeros(0)

    def add_gradients(
        self,
        sums: Sequence[Tensor],
        done: Done,
        mask: Mask,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        first: int = 0,
    ) -> None:
        """Run the backward of `merged`, and add the gradients of queries, keys and values to `sums`."""
        for tile, state in done:
            local = _shifted(tile, first)
            parts = self._backward_tile(local, state, _bias_of(tile, mask), grad, q, k, v, out)
            for total, part in zip(_operands(local, *sums), parts, strict=False):
                total += part

    @property
    def with_causal(self) -> Formula:
        return all_of(CAUSAL, self.formula) if self.is_causal else self.formula

    def _mask(self, q: Tensor, k: Tensor, vectors: Sequence[Tensor]) -> Mask:
        return Mask(self.with_causal, vectors, q.shape[2], k.shape[2], q.device)

    def _whole(self, q: Tensor, k: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, bool]:
        """Return the bias and the `is_causal` flag with which one kernel call computes all of the attention."""
        if is_keyed(self.formula, [vector.shape for vector in vectors]):
            return Mask(self.formula, vectors, q.shape[2], k.shape[2], q.device).evaluate(), self.is_causal
        return self._mask(q, k, vectors).evaluate(), False

    def _forward_tile(
        self, tile: Tile, kernel: str, seen: Tensor | None, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, tuple[Any, ...]]:
        is_causal = tile.kind == TRIANGLE
        operands = _operands(tile, q, k, v)
        return kernels.attention(*operands, seen, self.dropout_p, is_causal, self.scale, kernel, is_part=True)

    def _backward_tile(
        self,
        tile: Tile,
        state: tuple[Any, ...],
        seen: Tensor | None,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
    ) -> tuple[Tensor, ...]:
        operands = _of_queries(grad, tile), *_operands(tile, q, k, v), seen, _of_queries(out, tile)
        return kernels.attention_backward(*operands, state, self.dropout_p, tile.kind == TRIANGLE, self.scale, False)


def wide_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def _shifted(tile: Tile, first: int) -> Tile:
    return tile._replace(queries=range(tile.queries.start - first, tile.queries.stop - first))


def _is_alone(chosen: Sequence[Tile], q: Tensor, k: Tensor) -> bool:
    """Return whether one unbiased tile covers the whole call, as in a batch without padding, so nothing is merged."""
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
