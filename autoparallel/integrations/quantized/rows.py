"""Store a quantised matrix as one matrix of bytes, in which each row holds its own codes and scales.

The libraries keep one scale for each block of the flattened matrix. Here a block that crosses rows is cut into equal
parts that each repeat its scale, so that any set of rows can be dequantised alone, and nothing is lost.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BNB_NF4, BNB_FP4, BNB_INT8 = "bnb_nf4", "bnb_fp4", "bnb_int8"
TORCHAO_NF4, TORCHAO_INT8 = "torchao_nf4", "torchao_int8"


class Format(NamedTuple):
    """How a row is quantised.

    `block` elements share a scale. If the scales are quantised too, `outer_block` elements share a scale's scale, and
    otherwise that is 0. `dtype` is that of the matrix before it was quantised.
    """

    kind: str
    columns: int
    block: int
    outer_block: int
    dtype: torch.dtype

    @property
    def is_4bit(self) -> bool:
        return self.kind not in (BNB_INT8, TORCHAO_INT8)

    @property
    def sections(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and the length of each part of a row: codes, scales, and then any outer scales and their offset."""
        codes = (torch.uint8, self.columns // 2) if self.is_4bit else (torch.int8, self.columns)
        scales = self.columns // math.gcd(self.columns, self.block)
        if not self.outer_block:
            return [codes, (torch.float32, scales)]
        outer = self.columns // math.gcd(self.columns, self.outer_block)
        narrow = torch.int8 if self.kind == TORCHAO_NF4 else torch.uint8
        return [codes, (narrow, scales), (torch.float32, outer), (torch.float32, 1)]

    @property
    def row_nbytes(self) -> int:
        return sum(dtype.itemsize * length for dtype, length in self.sections)


def pack(form: Format, rows: int, codes: Tensor, *scales: Tensor) -> Tensor:
    """Return the matrix of bytes for a library's codes, scales, and any outer scales and offset."""
    parts = [codes.detach().reshape(-1).view(torch.uint8)[: rows * form.sections[0][1]]]
    blocks = form.block, form.outer_block, 0
    for each, block, (dtype, length) in zip(scales, blocks, form.sections[1:], strict=False):
        repeats = block // math.gcd(form.columns, block) if block else rows
        parts.append(each.detach().reshape(-1).to(dtype).repeat_interleave(repeats)[: rows * length].view(torch.uint8))
    return torch.cat([part.view(rows, -1) for part in parts], 1)


def sections_of(packed: Tensor, form: Format) -> list[Tensor]:
    """Return a contiguous copy of each part of the rows, in its own dtype."""
    sources = packed.split([dtype.itemsize * length for dtype, length in form.sections], 1)
    parts = [torch.empty(len(packed), length, dtype=dtype, device=packed.device) for dtype, length in form.sections]
    for part, source in zip(parts, sources, strict=True):
        part.view(-1).view(torch.uint8).view(source.shape).copy_(source)
    return parts


def unpack(packed: Tensor, form: Format) -> list[Tensor]:
    """Undo `pack`. The offset has no dimension, and the other tensors are flat."""
    codes, *scales = (part.view(-1) for part in sections_of(packed, form))
    pairs = zip(scales, (form.block, form.outer_block, 0), strict=False)
    return [codes, *((x[:: block // math.gcd(form.columns, block)] if block else x[0]).clone() for x, block in pairs)]


def in_blocks(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of two matrices that broadcast each scale over its share of a row."""
    return values.view(*scales.shape, -1), scales.unsqueeze(2)


def scaled_(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each block of a matrix by its scale, in place."""
    return Tensor.mul_(*in_blocks(values, scales)).flatten(1)


def looked_up(codes: Tensor, table: Tensor) -> Tensor:
    """Return the entries of a table of 16 numbers for the two codes in each byte, the high one first."""
    return F.embedding(codes.int(), torch.cartesian_prod(table, table)).flatten(1)
