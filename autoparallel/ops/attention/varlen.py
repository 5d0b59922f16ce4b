"""Run attention on sequences that lie end to end: as one call of flash attention, or else block by block."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoparallel.ops.attention.blocks import ALL, Block
from compat import kernels
from compat.compile.boxes import packed_away, unpacked

BY_BLOCKS = "blocks"
Tokens = slice | Tensor


@dataclass(frozen=True)
class Listed:
    """The argument `listed` of an attention node on lists of tokens: which blocks it takes, and their priced sizes."""

    pattern: int  # the step's cache has the blocks under (BY_BLOCKS, pattern)
    keys: int  # how many keys a query sees on average
    longest: int
    length: int  # of a padded row
    is_whole_rows: bool


class _Together(NamedTuple):
    """Blocks that one call of flash attention computes."""

    queries: Tokens
    keys: Tokens
    lengths: kernels.Lengths


class _Batch(NamedTuple):
    """Blocks of equal sizes that follow each other, and so are the rows of one ordinary call."""

    queries: slice
    keys: slice
    rows: int
    is_causal: bool
    bias: Tensor | None


class Sequences:
    """One step's blocks of one mask, which all layers share, with the calls that compute them.

    `length` is that of a padded row. cuDNN builds a kernel for each size, so it gets only blocks of that one.
    """

    def __init__(self, blocks: Sequence[Block], length: int, device: torch.device) -> None:
        self._blocks, self.length, self._device = (
            [each for each in blocks if each.queries and each.keys],
            length,
            device,
        )

    @functools.cached_property
    def one_by_one(self) -> list[_Together | _Batch]:
        return list(self._batches(self._blocks))

    @functools.cached_property
    def with_flash(self) -> list[_Together | _Batch]:
        """The calls where flash attention is available. It takes the blocks whose keys follow each other."""
        plain = [each for each in self._blocks if each.bias is None]
        if all(len(each.keys) == self.length and each.left == ALL and each.right <= 0 for each in plain):
            return self.one_by_one
        longest = max(plain, key=lambda each: len(each.queries))
        chosen, rest = list[Block](), list[Block]()
        for block in self._blocks:
            follows = block.bias is None and block.keys.start >= (chosen[-1].keys.stop if chosen else 0)
            (chosen if follows and _has_window_of(block, longest) else rest).append(block)
        if not chosen:
            return self.one_by_one
        sides = [each.queries for each in chosen], [each.keys for each in chosen]
        starts = [self._on_device(np.cumsum([0, *map(len, side)], dtype=np.int32)) for side in sides]
        most = [max(map(len, side)) for side in sides]
        lengths = kernels.Lengths(starts[0], starts[1], most[0], most[1], longest.left, longest.right)
        return [_Together(self._tokens(sides[0]), self._tokens(sides[1]), lengths), *self._batches(rest)]

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _tokens(self, runs: Sequence[range]) -> Tokens:
        if sum(map(len, runs)) == runs[-1].stop - runs[0].start:
            return slice(runs[0].start, runs[-1].stop)
        return self._on_device(np.concatenate([np.arange(run.start, run.stop) for run in runs]))

    def _batches(self, blocks: Sequence[Block]) -> list[_Batch]:
        groups: list[list[Block]] = []
        for block in blocks:
            last = groups[-1][-1] if groups else None
            is_next = last and last.bias is block.bias is None and block == last.moved(*map(len, last[:2]))
            groups += [] if is_next else [[]]
            groups[-1].append(block)
        return [self._batch(group[0], group[-1], len(group)) for group in groups]

    def _batch(self, first: Block, last: Block, rows: int) -> _Batch:
        spans = slice(first.queries.start, last.queries.stop), slice(first.keys.start, last.keys.stop)
        if first.left == ALL and first.right <= 0:
            bias = None if first.bias is None else first.bias.to(self._device, non_blocking=True)
            return _Batch(*spans, rows, first.right == 0, bias)
        size = len(first.queries)
        band = torch.ones(1, 1, size, size, dtype=torch.bool, device=self._device)
        band = band.tril_(size if first.right == ALL else first.right).triu_(
            -size if first.left == ALL else -first.left
        )
        return _Batch(*spans, rows, False, band)


def _has_window_of(block: Block, other: Block) -> bool:
    """Return whether a block is the same under another's window, which is so where the window is wider than it."""
    pairs = (block.left, other.left), (block.right, other.right)
    is_square = len(block.queries) == len(block.keys)
    return all(own == side or (own == ALL and is_square and side >= len(block.keys) - 1) for own, side in pairs)


class Varlen(NamedTuple):
    """Attention over `Sequences`. Its tensors have the usual four dimensions, and their rows count as one list."""

    dropout_p: float
    scale: float | None
    backends: str
    has_flash: bool

    @staticmethod
    def of(args: Any, blanks: dict[str, Tensor], device: torch.device) -> Varlen:
        """Describe a node's attention, given its arguments and tensors like its operands."""
        dropout_p, backends, (q, k, v) = args["dropout_p"], args.get("backends") or "", (blanks[x] for x in "qkv")
        kernel = kernels.choose_attention(
            q, k, v, None, dropout_p, False, device=device, backends=backends, without="cudnn"
        )
        return Varlen(dropout_p, args["scale"], backends, kernel == "flash")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences | None) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the output and the state for backward. Without `sequences`, the tensors hold no data."""
        calls = [] if sequences is None else sequences.with_flash if self.has_flash else sequences.one_by_one
        rows, done, out = len(q), [], None
        q, k, v = map(_as_list, (q, k, v))
        state: Sequence[Any]
        for call in calls:
            operands = q[call.queries], k[call.keys], v[call.keys]
            if isinstance(call, _Together):
                part, state = kernels.varlen_attention(*operands, call.lengths, self.dropout_p, self._scale(q))
            else:
                assert sequences is not None
                without = "cudnn" * (len(operands[1]) != call.rows * sequences.length or call.bias is not None)
                queries, keys, values = (_as_rows(x, call.rows) for x in operands)
                arguments = queries, keys, values, call.bias, self.dropout_p, call.is_causal, self.scale
                part, state = kernels.attention(*arguments, backends=self.backends, without=without)
                part = _as_list(part)
            out = _added(out, len(q), call.queries, part)
            done.append((call, state))
        out = q.new_zeros((*q.shape[:2], v.shape[2])) if out is None else out
        return _as_rows(out, rows), (BY_BLOCKS, packed_away(done, q.device))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: tuple[Any, ...], is_blank: bool = False
    ) -> tuple[Tensor, ...]:
        rows, sums = len(q), list[Tensor | None]([None] * 3)
        grad, q, k, v, out = map(_as_list, (grad, q, k, v, out))
        for call, state in () if is_blank else unpacked(lse[1]):
            tensors: Any = [grad[call.queries], q[call.queries], k[call.keys], v[call.keys], out[call.queries]]
            if isinstance(call, _Together):
                parts = kernels.varlen_attention_backward(*tensors, state, call.lengths, self.dropout_p, self._scale(q))  # type: ignore[call-arg]
            else:
                *given, result = (_as_rows(x, call.rows) for x in tensors)
                options = self.dropout_p, call.is_causal, self.scale, False
                parts = list(map(_as_list, kernels.attention_backward(*given, call.bias, result, state, *options)[:3]))  # type: ignore[call-arg, arg-type]
            sizes, places = map(len, (q, k, v)), (call.queries, call.keys, call.keys)
            sums = list(map(_added, sums, sizes, places, parts))
        totals = (x.new_zeros(x.shape) if total is None else total for x, total in zip((q, k, v), sums, strict=True))
        return *(_as_rows(total, rows) for total in totals), q.new_zeros(0)

    def _scale(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale


def _as_list(x: Tensor) -> Tensor:
    """Turn (rows, heads, length, width) into (tokens, heads, width), with no copy in attention's usual layout."""
    return x.transpose(1, 2).flatten(0, 1)


def _as_rows(x: Tensor, rows: int) -> Tensor:
    return x.unflatten(0, (rows, -1)).transpose(1, 2)


def _added(total: Tensor | None, size: int, tokens: Tokens, part: Tensor) -> Tensor:
    """Add one call's result to that of all tokens, which is zeros at first."""
    if total is None:
        if len(part) == size:
            return part.contiguous()
        total = part.new_zeros((size, *part.shape[1:]))
    if isinstance(tokens, slice):
        total[tokens].add_(part)
    else:
        total[tokens] += part
    return total
