"""The time and the workspace of attention, as one kernel or as the tiles that a mask or a split needs."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost, Interlude
from autoparallel.ir.kinds import ATTENTION_BACKWARD
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.route import ALL_TO_ALL
from autoparallel.ops.attention import tiles
from autoparallel.ops.attention.attend import is_keyed
from autoparallel.ops.attention.context import known_tiles
from autoparallel.ops.attention.formula import (
    CAUSAL,
    TRUE,
    Formula,
    all_of,
    bounds_of,
    depends_on_data,
    is_packing,
    literals,
)
from autoparallel.ops.attention.rebalance import QueryMove, clipped, kept, query_moves
from autoparallel.ops.attention.tiles import BIASED, TRIANGLE, Scores, Tile
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import shard_shapes, touched_nbytes

_MERGE_LAUNCHES = 9
_WIDEST_FOR_FLASH = 256


class Masked(NamedTuple):
    scores: Scores
    key_heads: int
    formula: Formula
    is_keyed: bool
    call: kernels.Attention  # the kernel call as it would be without the formula
    ranks: int = 1  # how many ranks split the queries and rebalance them

    @staticmethod
    def of(node: Node, shapes: Sequence[Sequence[int]], cluster: Cluster, ranks: int = 1) -> Masked:
        """Describe an attention node for pricing. `shapes` are the shapes of one rank's operands."""
        named, call = dict(zip(node.operand_names, shapes, strict=False)), kernel_call(node)
        (rows, heads, queries, _), (_, key_heads, keys, _) = named["q"], named["k"]
        is_fast = cluster.tensor_cores and call.itemsize <= 2
        pace = tiles.TENSOR_CORES if is_fast else tiles.GPU if cluster.is_gpu else tiles.CPU
        formula = node.args.get("formula", TRUE)
        keyed = is_keyed(formula, [vector.shape for vector in node.args.get("vectors", ())])
        scores = Scores(rows, heads, node["q"].shape[2] if ranks > 1 else queries, keys, pace)
        return Masked(scores, key_heads, all_of(CAUSAL, formula) if call.causal else formula, keyed, call, ranks)

    @property
    def is_one_call(self) -> bool:
        return self.ranks == 1 and self.scores.is_one_call(self.formula, self.is_keyed)

    @property
    def known_tiles(self) -> tuple[Tile, ...] | None:
        return known_tiles(self.scores, self.formula == CAUSAL) if self.ranks > 1 else None

    @property
    def held(self) -> tuple[range, ...]:
        return _chunks(self.scores.queries, self.ranks)

    def batches(self) -> list[tuple[tuple[Tile, ...], tuple[QueryMove, ...]]]:
        """Return the tiles and the query moves of each batch that is priced."""
        known, speed = self.known_tiles, self.scores.pace.biased_speed
        typical = [known] if known else self.scores.typical_tiles(self.formula)
        return [(chosen, query_moves(chosen, self.held, speed) if self.ranks > 1 else ()) for chosen in typical]

    def moved_nbytes(self) -> int:
        """Return the most bytes that a rank sends or receives in rebalancing one tensor shaped like the queries."""
        most = max(_most_moved(moves) for _, moves in self.batches())
        return int(self.scores.rows * self.scores.heads * most * self.call.width * self.call.itemsize)

    def workspace_nbytes(self) -> int:
        """Return the workspace beyond that of an unmasked call.

        It holds the largest bias with its booleans, the results as they are summed, and any rebalanced queries.
        """
        rows, heads, queries, keys = self.scores.rows, self.scores.heads, len(self.held[0]), self.scores.keys
        itemsize = self.call.itemsize
        if self.is_one_call:
            return rows * (1 if self.is_keyed else queries) * keys * (3 + itemsize)
        wide, width = max(itemsize, 4), self.call.width
        if self.call.backward:
            sums = (heads * queries + 2 * self.key_heads * keys) * (wide + itemsize)
        else:
            sums = heads * queries * (2 * wide + itemsize)
        bias = 0 if self.formula == CAUSAL else self.scores.largest_bias
        bias = rows * (queries * keys if self.known_tiles and bias else bias) * (3 + itemsize)
        moved = self.moved_nbytes() * (6 if self.call.backward else 3) if self.ranks > 1 else 0
        return int(bias + rows * sums * width + moved)


def _tiled(op: ShardedOp, cluster: Cluster) -> Masked | None:
    """Describe attention that has a formula or rebalances queries. Return None for one plain call of a kernel."""
    if op.group_size == 1 and ("formula" not in op.node.args or _is_packed(op.node, cluster)):
        return None
    return Masked.of(op.node, op.operand_shapes(), cluster, op.group_size)


def _has_flash(node: Node, cluster: Cluster) -> bool:
    (*_, width), backends = node["q"].shape, (node.leader or node).args.get("backends") or "flash"
    is_taken = node["q"].itemsize <= 2 and width == node["v"].shape[3] <= _WIDEST_FOR_FLASH
    return cluster.tensor_cores and is_taken and "flash" in backends.partition(">")[0]


def _is_packed(node: Node, cluster: Cluster) -> bool:
    """Return whether the node's rows are packed, and run as sequences of variable lengths."""
    return is_packing(node["formula"]) and node["q"].shape[2] == node["k"].shape[2] and _has_flash(node, cluster)


def _kernels(op: ShardedOp, cluster: Cluster) -> list[tuple[kernels.Attention, float]]:
    """Return the one kernel call of each batch that is priced, with its speed.

    Whole rows go to the fastest kernel, and sequences of other lengths to flash attention.
    """
    node, call = op.node, kernel_call(op.node, op.work)
    slower = cluster.flash_speed if _has_flash(node, cluster) else 1.0
    if listed := node.args.get("listed"):
        return [(call._replace(keys=listed.keys, causal=False), 1.0 if listed.is_whole_rows else slower)]
    if "formula" not in node.args:
        return [(call, 1.0)]
    bounds = bounds_of(node["formula"])
    call = call._replace(causal=call.causal or any(each.relation in ("le", "lt") for each in bounds))
    has_window = any(each.relation in ("ge", "gt") for each in bounds)
    return [(call._replace(keys=call.keys // n), slower if n > 1 or has_window else 1.0) for n in tiles.DOCUMENTS]


def kernel_call(node: Node, work: float = 1.0) -> kernels.Attention:
    q, v = node["q"], node["v"]
    return kernels.Attention(
        queries=math.prod(q.shape[:3]) * work,
        keys=v.shape[2],
        width=(q.shape[3] + v.shape[3]) / 2,
        itemsize=q.itemsize,
        causal=node["is_causal"],
        backward=node.kind == ATTENTION_BACKWARD,
        masked=node["mask"] is not None,
        dropout=node["dropout_p"] > 0,
    )


def attention_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    node, masked = op.node, _tiled(op, cluster)
    if not masked:
        nbytes = sum(touched_nbytes(value, shape) for value, shape in shard_shapes(op))
        return Cost(
            max(kernels.attention_seconds(call, nbytes, cluster) / speed for call, speed in _kernels(op, cluster))
        )
    seconds = masked_seconds(masked, cluster)
    if not (op.group_axes and (moved := masked.moved_nbytes())):
        return Cost(seconds)
    # All rebalanced queries leave the rank, whereas an even all-to-all keeps one share local, so the bytes are scaled
    # up.
    sizes = [moved * (3 if node.backward else 1), moved]
    wire = [nbytes * masked.ranks // (masked.ranks - 1) for nbytes in sizes]
    copies = kernels.copy_seconds(sum(sizes) + node["q"].nbytes * op.work, cluster) + 3 * cluster.launch_seconds
    return Cost(seconds + copies, [Interlude(ALL_TO_ALL, op.group_axes, nbytes) for nbytes in wire])


def attention_workspace(op: ShardedOp, cluster: Cluster) -> int:
    node = op.node
    named = dict(zip(node.operand_names, op.operand_shapes(), strict=True))
    (*heads, queries, width), keys, itemsize = named["q"], named["k"][2], node["q"].itemsize
    backward, listed = node.kind == ATTENTION_BACKWARD, node.args.get("listed")
    scores = math.prod(heads) * queries * (listed.longest if listed else keys)
    bias = math.prod(named["mask"]) * itemsize if "mask" in named else 0
    bias += masked.workspace_nbytes() if (masked := _tiled(op, cluster)) else 0
    if not _is_fused(node.leader or node, cluster) or (backward and node["mask_grad"] and not cluster.is_gpu):
        return bias + (5 if backward else 3) * scores * max(itemsize, 4)
    if not (backward and cluster.is_gpu):
        return bias
    # The queries' gradient is summed in float32, and those of keys and values are first made for every query head.
    repeated = 2 * keys * itemsize if named["k"][1] != heads[1] else 0
    return bias + math.prod(heads) * width * (4 * queries + repeated) + node["mask_grad"] * scores * itemsize


def _is_fused(forward: Node, cluster: Cluster) -> bool:
    if (forward.args.get("backends") or "").partition(" > ")[0] == "math":
        return False
    if cluster.is_gpu:
        return forward["q"].itemsize <= 4
    return not forward["dropout_p"] and forward["q"].shape[3] == forward["v"].shape[3]


@functools.lru_cache(maxsize=256)
def _chunks(size: int, ranks: int) -> tuple[range, ...]:
    chunk = -(-size // ranks)
    return tuple(range(size)[rank * chunk : (rank + 1) * chunk] for rank in range(ranks))


def _most_moved(moves: Sequence[QueryMove]) -> int:
    counts: Counter[int] = Counter()
    for move in moves:
        counts.update(dict.fromkeys(move[:2], len(move.queries)))
    return max(counts.values(), default=0)


@functools.lru_cache(maxsize=1 << 12)
def masked_seconds(masked: Masked, cluster: Cluster) -> float:
    scores, call = masked.scores, masked.call
    whole = Tile(BIASED, range(scores.queries), range(scores.keys), range(scores.rows))
    if masked.is_one_call and masked.is_keyed:
        bias = _bias_seconds(masked, scores.rows * scores.keys, cluster)
        return bias + _kernel_seconds(masked, whole, call._replace(masked=True), cluster)
    if masked.is_one_call:
        return _tile_seconds(masked, whole, cluster)
    return max(tiled_seconds(masked, own, cluster) for batch in masked.batches() for own in _busiest(masked, *batch))


def _busiest(masked: Masked, chosen: tuple[Tile, ...], moves: Sequence[QueryMove]) -> list[Sequence[Tile]]:
    """Return the tiles of each rank that may take longest.

    The ranks have about equal numbers of scores, but not of queries or keys.
    """
    if masked.ranks == 1:
        return [chosen]
    found: list[Sequence[Tile]] = []
    for rank in {0, masked.ranks // 4, masked.ranks // 2, masked.ranks - 1}:
        runs = [kept(masked.held[rank], rank, moves), *(move.queries for move in moves if move.receiver == rank)]
        found.append([tile for run in runs for tile in clipped(chosen, run)])
    return found


def _calls(masked: Masked, chosen: Sequence[Tile], cluster: Cluster) -> Iterator[tuple[Tile, float]]:
    """Yield each tile that a kernel gets, with that kernel's speed. Tiles of irregular size go to flash attention."""
    is_split = cluster.flash_speed < 1 and masked.scores.pace == tiles.TENSOR_CORES and depends_on_data(masked.formula)
    for tile in chosen:
        regular, rest = masked.scores.regular_part(tile) if is_split and tile.kind != BIASED else ([tile], [])
        yield from [(each, 1.0) for each in regular] + [(each, cluster.flash_speed) for each in rest]


def tiled_seconds(masked: Masked, chosen: Sequence[Tile], cluster: Cluster) -> float:
    """Return the time of one layer's tiles. It leaves out reading the mask, which all layers share."""
    scores, calls = masked.scores, _calls(masked, chosen, cluster)
    alike = Counter((Tile(tile.kind, *(range(len(side)) for side in tile[1:])), speed) for tile, speed in calls)
    seconds = sum(
        count * (_tile_seconds(masked, tile, cluster) / speed + _merge_seconds(masked, tile, cluster))
        for (tile, speed), count in alike.items()
    )
    # The sums are zeroed and cast back, which takes about as long as merging one tile of all the scores.
    return seconds + _merge_seconds(
        masked, Tile(BIASED, masked.held[0], range(scores.keys), range(scores.rows)), cluster
    )


def _tile_seconds(masked: Masked, tile: Tile, cluster: Cluster) -> float:
    call = masked.call._replace(causal=tile.kind == TRIANGLE, masked=tile.kind == BIASED)
    bias = _bias_seconds(masked, len(tile.rows) * len(tile.queries) * len(tile.keys), cluster) if call.masked else 0
    return bias + _kernel_seconds(masked, tile, call, cluster)


def _kernel_seconds(masked: Masked, tile: Tile, call: kernels.Attention, cluster: Cluster) -> float:
    queries, keys = _heads(masked, tile)
    nbytes = 2 * (queries + keys) * call.width * call.itemsize * (1 + call.backward)
    return kernels.attention_seconds(call._replace(queries=queries, keys=len(tile.keys)), nbytes, cluster)


def _heads(masked: Masked, tile: Tile) -> tuple[int, int]:
    """Return how many query vectors and how many key vectors the tile has, over all its rows and heads."""
    rows = len(tile.rows)
    return rows * masked.scores.heads * len(tile.queries), rows * masked.key_heads * len(tile.keys)


def _bias_seconds(masked: Masked, numel: int, cluster: Cluster) -> float:
    """Return the time to build a bias: a pass per comparison, one to join it to the others, and two to convert."""
    terms = len(list(literals(masked.formula)))
    compared = kernels.pass_seconds(kernels.STRIDED, numel, numel, 0, cluster)
    streamed = kernels.pass_seconds(kernels.STREAM, 3 * numel, numel, 0, cluster)
    return terms * compared + (terms + 1 + masked.call.itemsize) * streamed


def _merge_seconds(masked: Masked, tile: Tile, cluster: Cluster) -> float:
    """Return the time to merge a tile: forward widens its output and mixes it in, and backward adds its gradients."""
    (queries, keys), call = _heads(masked, tile), masked.call
    numel, passes = (call.width * (queries + 2 * keys), 1) if call.backward else (call.width * queries, 2)
    kind = kernels.STRIDED._replace(indexing=passes, launches=3 if call.backward else _MERGE_LAUNCHES)
    return kernels.pass_seconds(kind, numel * (call.itemsize + 8 * passes), numel, 0, cluster)
