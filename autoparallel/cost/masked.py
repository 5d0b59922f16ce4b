"""The time and the workspace of attention under a formula: those of the calls that `masks/attend.py` makes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.graph.nodes import Node
from autoparallel.masks import tiles
from autoparallel.masks.attend import is_keyed
from autoparallel.masks.formula import CAUSAL, Formula, all_of, literals
from autoparallel.masks.tiles import BIASED, TRIANGLE, Scores, Tile

_SURVEY_LAUNCHES = 24  # for each comparison or flag
_MERGE_LAUNCHES = 9
_READ_SECONDS = 1e-4  # the device idles while the host reads the survey and launches the first tile


class Masked(NamedTuple):
    scores: Scores
    key_heads: int
    formula: Formula
    is_keyed: bool
    call: kernels.Attention  # as if no formula applied

    @staticmethod
    def of(node: Node, shapes: Sequence[Sequence[int]], cluster: Cluster) -> Masked:
        """`shapes` are those of a rank's operands."""
        named, call = dict(zip(node.operand_names, shapes, strict=False)), kernels.Attention.of(node)
        (rows, heads, queries, _), (_, key_heads, keys, _) = named["q"], named["k"]
        is_fast = cluster.tensor_cores and call.itemsize <= 2
        pace = tiles.TENSOR_CORES if is_fast else tiles.GPU if cluster.is_gpu else tiles.CPU
        formula = all_of(CAUSAL, node["formula"]) if call.causal else node["formula"]
        keyed = is_keyed(node["formula"], [vector.shape for vector in node["vectors"]])
        return Masked(Scores(rows, heads, queries, keys, pace), key_heads, formula, keyed, call)

    @property
    def is_one_call(self) -> bool:
        return self.scores.is_one_call(self.formula, self.is_keyed)

    def workspace_nbytes(self) -> int:
        """Besides that of an unmasked call: the largest bias with its booleans, and the results as they are summed."""
        rows, heads, queries, keys = self.scores.rows, self.scores.heads, self.scores.queries, self.scores.keys
        itemsize = self.call.itemsize
        if self.is_one_call:
            return rows * (1 if self.is_keyed else queries) * keys * (3 + itemsize)
        wide, width = max(itemsize, 4), self.call.width
        if self.call.backward:
            sums = (heads * queries + 2 * self.key_heads * keys) * (wide + itemsize)
        else:
            sums = heads * queries * (2 * wide + itemsize)
        return int(rows * (self.scores.largest_bias * (3 + itemsize) + sums * width))


@functools.lru_cache(maxsize=1 << 12)
def masked_seconds(masked: Masked, cluster: Cluster) -> float:
    scores, call = masked.scores, masked.call
    whole = Tile(BIASED, range(scores.queries), range(scores.keys), range(scores.rows))
    if masked.is_one_call and masked.is_keyed:
        bias = _bias_seconds(masked, scores.rows * scores.keys, cluster)
        return bias + _kernel_seconds(masked, whole, call._replace(masked=True), cluster)
    if masked.is_one_call:
        return _tile_seconds(masked, whole, cluster)
    return max(tiled_seconds(masked, chosen, cluster) for chosen in scores.typical_tiles(masked.formula))


def tiled_seconds(masked: Masked, chosen: Sequence[Tile], cluster: Cluster) -> float:
    scores, backward = masked.scores, masked.call.backward
    alike = Counter(tile._replace(rows=range(len(tile.rows))) for tile in chosen)
    seconds = sum(
        count * (_tile_seconds(masked, tile, cluster) + _merge_seconds(masked, tile, cluster))
        for tile, count in alike.items()
    )
    # The sums are zeroed and narrowed, which takes about as long as adding one tile of all the scores.
    seconds += _merge_seconds(
        masked, Tile(BIASED, range(scores.queries), range(scores.keys), range(scores.rows)), cluster
    )
    if backward:
        return seconds
    launches = _SURVEY_LAUNCHES * len(list(literals(masked.formula)))
    return seconds + launches * cluster.launch_seconds + _READ_SECONDS * cluster.is_gpu


def _tile_seconds(masked: Masked, tile: Tile, cluster: Cluster) -> float:
    call = masked.call._replace(causal=tile.kind == TRIANGLE, masked=tile.kind == BIASED)
    bias = _bias_seconds(masked, len(tile.rows) * len(tile.queries) * len(tile.keys), cluster) if call.masked else 0
    return bias + _kernel_seconds(masked, tile, call, cluster)


def _kernel_seconds(masked: Masked, tile: Tile, call: kernels.Attention, cluster: Cluster) -> float:
    queries, keys = _heads(masked, tile)
    nbytes = 2 * (queries + keys) * call.width * call.itemsize * (1 + call.backward)
    return kernels.attention_seconds(call._replace(queries=queries, keys=len(tile.keys)), nbytes, cluster)


def _heads(masked: Masked, tile: Tile) -> tuple[int, int]:
    """How many heads of queries the tile has, and how many of keys."""
    rows = len(tile.rows)
    return rows * masked.scores.heads * len(tile.queries), rows * masked.key_heads * len(tile.keys)


def _bias_seconds(masked: Masked, numel: int, cluster: Cluster) -> float:
    """A pass for each comparison, one to join it to the others, and two that make the bias."""
    terms = len(list(literals(masked.formula)))
    compared = kernels.pass_seconds(kernels.STRIDED, numel, numel, 0, cluster)
    streamed = kernels.pass_seconds(kernels.STREAM, 3 * numel, numel, 0, cluster)
    return terms * compared + (terms + 1 + masked.call.itemsize) * streamed


def _merge_seconds(masked: Masked, tile: Tile, cluster: Cluster) -> float:
    """Forward widens a tile's output and mixes it in. Backward adds its three gradients."""
    (queries, keys), call = _heads(masked, tile), masked.call
    numel, passes = (call.width * (queries + 2 * keys), 1) if call.backward else (call.width * queries, 2)
    kind = kernels.STRIDED._replace(indexing=passes, launches=3 if call.backward else _MERGE_LAUNCHES)
    return kernels.pass_seconds(kind, numel * (call.itemsize + 8 * passes), numel, 0, cluster)
