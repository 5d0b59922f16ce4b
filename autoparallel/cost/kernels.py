"""How long a kernel takes, given its sizes. No time falls as a size grows. `docs/cost-model.md` gives the sources."""

from __future__ import annotations

import math
from typing import NamedTuple

from autoparallel.cost.cluster import Cluster

# Starting a tile and writing it out costs as much as this many more steps along the summed dimension.
_TILE_DEPTH = 40
# A long sum is split over idle cores and joined again. At this depth, that costs the time of one launch.
_SPLIT_DEPTH = 2400
# Tensor cores load 16 bytes at a time. This maps the rows' alignment in bytes to the fraction of their rate left.
_UNALIGNED_SPEED = {2: 0.15, 4: 0.3, 8: 0.4}

# Each query pays for this many more keys: the kernel's prologue, and the blocks on a causal diagonal.
_QUERY_KEYS = 300
# Per score, softmax and dropout each cost as much as making the head this much wider.
_SOFTMAX_WIDTH, _DROPOUT_WIDTH = 48, 64
_REFERENCE_WIDTH = 128  # the width at which `Cluster.attention_efficiency` holds
_BACKWARD_SPEED = 0.86


class Pass(NamedTuple):
    """How a memory-bound kernel passes over its tensors."""

    traffic: float = 1.0  # bytes moved, per byte of its operands and results
    indexing: float = 0.0  # work per element, in units of `Cluster.element_rate`
    per_row: float = 0.0  # work per row that it reduces, in the same units
    launches: int = 1


STREAM = Pass()
STRIDED = Pass(indexing=1.0)  # a broadcast, a slice or a change of dtype: loads are not vectorised
TRANSPOSED = Pass(indexing=2.3)  # neighbours in the result are far apart in an operand
REDUCTION = Pass(launches=2)
SOFTMAX = Pass(traffic=2.0)  # it reads its input for the maximum, the sum and the result
NORM = Pass(per_row=550)
TWO_READS = Pass(traffic=1.5, per_row=550, launches=2)  # the backward of a softmax or a norm
SORTED = Pass(traffic=1.5, launches=12)  # sorts its indices, then adds up each run


def stream_seconds(nbytes: float, cluster: Cluster) -> float:
    return nbytes / (cluster.memory_bandwidth * cluster.memory_efficiency)


def copy_seconds(nbytes: float, cluster: Cluster) -> float:
    """Return the time to read `nbytes` and write them elsewhere, without the launch."""
    return stream_seconds(2 * nbytes, cluster)


def pass_seconds(kind: Pass, nbytes: float, numel: float, rows: float, cluster: Cluster) -> float:
    """Return the time of a memory-bound kernel.

    `nbytes` counts all operands and results. `numel` and `rows` are those of the largest tensor.
    """
    seconds = max(stream_seconds(kind.traffic * nbytes, cluster), kind.indexing * numel / cluster.element_rate)
    return kind.launches * cluster.launch_seconds + seconds + kind.per_row * rows / cluster.element_rate


def matmul_seconds(outputs: float, depth: float, nbytes: float, itemsize: int, aligned: int, cluster: Cluster) -> float:
    """Return the time of a matrix product with `outputs` elements, each a sum of `depth` products.

    The matrices' rows start at multiples of `aligned` bytes.
    """
    rate = cluster.peak_flops(itemsize) * cluster.matmul_efficiency
    if cluster.tensor_cores and itemsize <= 2:
        rate *= _UNALIGNED_SPEED.get(aligned, 1.0)
    arithmetic = 2 * outputs * (depth + _TILE_DEPTH) / rate
    latency = cluster.launch_seconds * (1 + math.sqrt(depth / _SPLIT_DEPTH))
    # Loads hide behind arithmetic, but not wholly where the two take about as long.
    return latency + math.hypot(arithmetic, stream_seconds(nbytes, cluster))


BIASED_SPEED = 0.35  # attention's relative speed with a bias, which rules out the flash kernels
BACKWARD_PASSES = 2.5  # attention's backward does this many times the arithmetic of its forward


class Attention(NamedTuple):
    queries: float  # counted over all sequences and heads
    keys: int
    width: float
    itemsize: int
    causal: bool = False
    backward: bool = False
    masked: bool = False
    dropout: bool = False


def attention_seconds(call: Attention, nbytes: float, cluster: Cluster) -> float:
    scores = call.queries * (call.keys / (1 + call.causal) + _QUERY_KEYS)
    width = call.width + _SOFTMAX_WIDTH + _DROPOUT_WIDTH * call.dropout
    flops = 4 * scores * width * _REFERENCE_WIDTH / (_REFERENCE_WIDTH + _SOFTMAX_WIDTH)
    rate = cluster.peak_flops(call.itemsize) * cluster.attention_efficiency
    if call.backward:
        rate *= _BACKWARD_SPEED / BACKWARD_PASSES
    if call.masked and cluster.tensor_cores and call.itemsize <= 2:
        rate *= BIASED_SPEED
    return cluster.launch_seconds + math.hypot(flops / rate, stream_seconds(nbytes, cluster))
