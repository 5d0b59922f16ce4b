"""Check each fused kernel of a device, forward and backward, against plain arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoparallel.cli.checks.step import relative_error
from autoparallel.ops.attention.attend import MaskedAttention
from autoparallel.ops.attention.blocks import ALL, Block
from autoparallel.ops.attention.formula import Flag
from autoparallel.ops.attention.tiles import Pace, Scores
from autoparallel.ops.attention.varlen import Sequences, Varlen
from compat import kernels

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class _Case(NamedTuple):
    key_heads: int = 4
    length: int = 64
    width: int = 64
    mask: torch.dtype | None = None  # a float mask is learned
    dropout_p: float = 0.0


_CASES = (
    _Case(),
    _Case(key_heads=2, length=51, width=20),
    _Case(length=128, mask=torch.bool),
    _Case(key_heads=1, length=51, mask=torch.bool),
    _Case(mask=torch.float32),
    _Case(dropout_p=0.25),
)


def _awkward(tensor: Tensor) -> Tensor:
    """Return a copy that lies as a shard may: one element into a buffer, and without the strides a kernel gave it."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor.detach())


def _normal(dtype: torch.dtype, device: torch.device, *shapes: Sequence[int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def _compare(what: object, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    tolerance = _TOLERANCES[actual[0].dtype]
    for at, (ours, plain) in enumerate(zip(actual, expected, strict=True)):
        if (error := relative_error(ours.double(), plain.detach())) > tolerance:
            result = f"gradient {at}" if at else "the output"
            raise ValueError(f"{result} in {actual[0].dtype} is off by {error:.1e} for {what}")


def _plain_attention(leaves: Sequence[Tensor], seen: Tensor, out: Tensor, p: float, grad: Tensor) -> list[Tensor]:
    """Return attention's output and the gradients of its queries, keys, values and, if there is one, learned mask.

    With dropout the values are an identity matrix, so that the kernel's `out` shows which weights it dropped.
    """
    leaves = [x.double().requires_grad_() for x in leaves]
    q, k, v = (x.repeat_interleave(4 // x.shape[1], 1) for x in leaves[:3])
    logits = q @ k.mT / q.shape[-1] ** 0.5 + sum(leaves[3:])
    weights = logits.masked_fill(~seen, -1e30).softmax(-1) * seen
    plain = (weights * (out != 0) / (1 - p) if p else weights) @ v
    return [plain, *torch.autograd.grad(plain, leaves, grad.double())]


def _attention(kernel: str, case: _Case, dtype: torch.dtype, device: torch.device) -> bool:
    """Check one attention case against plain arithmetic. Return False if the kernel does not support the case."""
    queries, keys = ((2, heads, case.length, case.width) for heads in (4, case.key_heads))
    q, k, v, grad, scores = _normal(dtype, device, queries, keys, keys, queries, (2, 1, case.length, case.length))
    mask, learned, causal, p = None, case.mask == torch.float32, case.mask is None, case.dropout_p
    if case.mask:
        mask = scores if learned else (scores > -1).index_fill(2, torch.tensor([3], device=device), False)
    if p:
        v = torch.eye(case.length, dtype=dtype, device=device).expand(keys)
    only = "flash" if kernel == "cpu" else kernel
    if kernels.choose_attention(q, k, v, mask, p, causal, device=device, mask_grad=learned, backends=only) != kernel:
        return False
    given = [_awkward(x) for x in (q, k, v)]
    out, state = kernels.attention(given[0], given[1], given[2], mask, p, causal, None, kernel)
    gradients = kernels.attention_backward(
        _awkward(grad), given[0], given[1], given[2], mask, _awkward(out), state, p, causal, None, learned
    )
    seen = torch.ones_like(scores, dtype=torch.bool) if mask is None or learned else mask
    expected = _plain_attention((q, k, v, scores)[: 3 + learned], seen.tril() if causal else seen, out, p, grad)
    _compare(case, [out, *gradients[: 3 + learned]], expected)
    return True


def check_attention(kernel: str, device: torch.device) -> int:
    """Return how many attention cases the kernel supports on this device. Raise ValueError if it gets one wrong."""
    return sum(_attention(kernel, case, dtype, device) for case, dtype in itertools.product(_CASES, _TOLERANCES))


def _tiles(kernel: str, dtype: torch.dtype, p: float, device: torch.device) -> bool:
    """Check tiled attention on a padded batch. Return False if the kernel does not support the case.

    One row is padded on the left, one on the right, and one is wholly hidden.
    """
    length, positions = 104, torch.arange(104, device=device)
    q, k, v, grad = _normal(dtype, device, *((3, heads, length, length) for heads in (4, 2, 2, 4)))
    v = torch.eye(length, dtype=dtype, device=device).expand_as(v) if p else v
    shown = torch.stack([positions >= 21, positions < 53, positions < 0])[:, None, None]
    seen, only = shown & (positions <= positions[:, None]), "flash" if kernel == "cpu" else kernel
    masked, scores = MaskedAttention(Flag(0), True, p, None), Scores(3, 4, length, length, Pace(16, 0.1, 0, 0))
    tiling = masked.tiling(q, k, v, device, only)
    if tiling.plain != kernel:
        return False
    out, state = masked.forward(q, k, v, [shown], tiling._replace(scores=scores))
    gradients = masked.backward(grad, q, k, v, [shown], out, state)
    expected = _plain_attention((q, k, v), seen, out, p, grad)
    _compare(f"a padded batch in tiles, with dropout {p}", [out, *gradients[:3]], expected)
    return True


def check_tiles(kernel: str, device: torch.device) -> int:
    """Return how many cases of tiled attention under a mask the kernel supports. Raise ValueError if one is wrong."""
    return sum(_tiles(kernel, dtype, p, device) for dtype, p in itertools.product(_TOLERANCES, (0.0, 0.25)))


def _sequences(dtype: torch.dtype, p: float, window: int, device: torch.device) -> None:
    """Check attention on three causal sequences, between which lie a query that sees nothing and two that see one."""
    blocks = [
        Block(run, run, window if window < len(run) - 1 else ALL, 0)
        for run in (range(21), range(24, 27), range(27, 52))
    ]
    blocks[1:1] = [Block(range(21, 22), range(0)), Block(range(22, 24), range(21))]
    q, k, v, grad = _normal(dtype, device, *((1, heads, 52, 52) for heads in (4, 2, 2, 4)))
    v = torch.eye(52, dtype=dtype, device=device).expand_as(v) if p else v
    varlen = Varlen.of({"dropout_p": p, "scale": None}, {"q": q, "k": k, "v": v}, device)
    out, state = varlen.forward(q, k, v, Sequences(blocks, 25, device))
    gradients = varlen.backward(grad, q, k, v, out, state)

    seen, behind = torch.zeros(52, 52, dtype=torch.bool), torch.arange(52)[:, None] - torch.arange(52)
    for block in blocks:
        part = slice(block.queries.start, block.queries.stop), slice(block.keys.start, block.keys.stop)
        seen[part] = True if block.right else ((behind >= 0) & ((behind <= window) | (window == ALL)))[part]
    expected = _plain_attention((q, k, v), seen.to(device), out, p, grad)
    _compare(f"sequences of different lengths, with dropout {p}", [out, *gradients[:3]], expected)


def check_sequences(device: torch.device) -> int:
    """Return how many cases of attention on variable lengths were checked. Raise ValueError if one is wrong."""
    cases = list(itertools.product(_TOLERANCES, (0.0, 0.25), (ALL, 4)))
    for case in cases:
        _sequences(*case, device)
    return len(cases)


def check_rms_norm(device: torch.device) -> int:
    for dtype in _TOLERANCES:
        x, grad, weight = _normal(dtype, device, (3, 5, 96), (3, 5, 96), (96,))
        out, rstd = kernels.rms_norm(_awkward(x), _awkward(weight), 1e-5)
        gradients = kernels.rms_norm_backward(_awkward(grad), _awkward(x), _awkward(weight), _awkward(rstd))
        x, weight = (tensor.double().requires_grad_() for tensor in (x, weight))
        plain = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight
        _compare("RMSNorm", [out, *gradients], [plain, *torch.autograd.grad(plain, (x, weight), grad.double())])
    return len(_TOLERANCES)


def check_grouped_mm(device: torch.device) -> int:
    counts = torch.tensor([0, 7, 0, 19, 11], device=device)
    ends, experts = counts.cumsum(0).int(), torch.repeat_interleave(counts)
    for dtype in _TOLERANCES:
        rows, matrices, grad = map(_awkward, _normal(dtype, device, (37, 20), (5, 20, 44), (37, 44)))
        product = kernels.grouped_mm_kernel(device, dtype)
        actual = [product(rows, matrices, ends), product(grad, matrices.mT, ends), product(rows.mT, grad, ends)]
        leaves = [tensor.double().requires_grad_() for tensor in (rows, matrices)]
        plain = torch.einsum("nk,nkj->nj", leaves[0], leaves[1][experts])
        _compare("experts, two of them idle", actual, [plain, *torch.autograd.grad(plain, leaves, grad.double())])
    return len(_TOLERANCES)
