"""How long one op takes on one device: which kernel it is, and the sizes that a rank gives it.

Strides and alignment are read from the whole tensors, so that a smaller shard never costs more.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import Cost, Interlude, collective_cost
from autoparallel.ir.kinds import MATRIX_PRODUCTS
from autoparallel.ir.nodes import SHARE, Node, Value
from autoparallel.ir.sharding.layout import MeshShape, Shape, local_shape
from autoparallel.ir.sharding.route import ALL_REDUCE
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.registry import spec_of
from compat import ops

VECTOR_NBYTES = 16
_PASSES = {
    name: kind
    for kind, names in {
        kernels.SOFTMAX: "_softmax _log_softmax _safe_softmax native_batch_norm _native_batch_norm_legit_functional",
        kernels.NORM: "native_layer_norm native_group_norm rms_norm",
        kernels.TWO_READS: "_softmax_backward_data _log_softmax_backward_data native_layer_norm_backward "
        "native_group_norm_backward native_batch_norm_backward rms_norm_backward",
        kernels.REDUCTION: "sum mean amax amin var var_mean linalg_vector_norm",
        kernels.SORTED: "embedding_dense_backward index_put sort",
        kernels.STRIDED: "cat native_dropout constant_pad_nd slice_backward select_backward slice_scatter index gather",
    }.items()
    for name in names.split()
}
# These ops read only the elements that an index picks from the named operand.
_LOOKUPS = {"embedding": "weight"} | dict.fromkeys(
    ("index", "index_select", "gather", "nll_loss_forward", "nll_loss_backward"), "self"
)


def op_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the cost of an op on the rank with the largest shards. The solver and the simulator both use this."""
    node, strategies = op.node, op.strategies
    if own := spec_of(node).cost:
        return own(op, cluster)
    seconds = kernel_seconds(op, cluster)
    if not (axes := strategies.exchanges[op.choice]):
        return Cost(seconds)
    # An op that is split into kernels around its all-reduces passes over its data twice more.
    passes = 2 * kernels.copy_seconds(node.operands[0].nbytes * op.work, cluster)
    statistics = 4 * node.operands[0].numel // math.prod(strategies.rule.sizes[x] for x in strategies.rule.synced)
    return Cost(seconds + passes, [Interlude(ALL_REDUCE, (axis,), statistics) for axis in axes])


class CostCache:
    """Caches the costs of ops on one cluster, since the copies of a block and the plans of a search share most."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self._known = cluster, dict[Hashable, Cost]()

    def of(self, op: ShardedOp) -> Cost:
        key = (*op[1:], *[value.stride for value in op.node.operands])
        if key not in self._known:
            self._known[key] = op_cost(op, self.cluster)
        return self._known[key]


def op_seconds(op: ShardedOp, cluster: Cluster) -> float:
    """Return the time of an op with its collectives, if nothing else uses their links."""
    seconds, collectives = op_cost(op, cluster)
    return sum((exposed_seconds(each, op.strategies.mesh, cluster) for each in collectives), seconds)


def exposed_seconds(collective: Interlude, mesh: MeshShape, cluster: Cluster) -> float:
    """Return the time that one of an op's collectives adds to the op's own work."""
    latency, per_byte = collective_cost(collective.kind, collective.axes, mesh, cluster, collective.nbytes)
    flight = latency + collective.nbytes * per_byte
    return max(flight, cluster.together(collective.beside, flight)) - collective.beside


def workspace_nbytes(op: ShardedOp, cluster: Cluster) -> int:
    """Return what an op holds while it runs, besides its operands and results."""
    own = spec_of(op.node).workspace
    return own(op, cluster) if own else 0


def shard_shapes(op: ShardedOp) -> list[tuple[Value, Shape]]:
    """Return each tensor that an op reads or writes, with the shape of its largest shard."""
    node, strategies, choice, *_ = op
    tensors = zip(
        (*node.operands, *node.results), (*strategies.operand_layouts, *strategies.result_layouts), strict=True
    )
    return [(v, local_shape(v.shape, layouts[choice], strategies.mesh)) for v, layouts in tensors if v and v.dtype]


def kernel_seconds(op: ShardedOp, cluster: Cluster) -> float:
    """Return the time of an op that is one ordinary kernel: a product, or a pass over its tensors."""
    node, flops = op.node, op.strategies.rule.flops
    if node.is_view or node.is_boundary or node.kind == SHARE:
        return 0.0
    name, shapes = node.kind.removeprefix("aten::").removeprefix("autoparallel::"), shard_shapes(op)
    if not shapes:
        return cluster.launch_seconds
    if name in _LOOKUPS:
        del shapes[node.operand_names.index(_LOOKUPS[name])]
    nbytes = sum(touched_nbytes(value, shape) for value, shape in shapes)
    if flops:
        outputs = max(1, math.prod(shapes[len(node.operands)][1]))
        depth = flops * op.work / (2 * outputs)
        return kernels.matmul_seconds(outputs, depth, nbytes, node.result.itemsize, _alignment(node), cluster)
    numel = max(math.prod(shape) for _, shape in shapes)
    rows = max(math.prod(shape[:-1]) for _, shape in shapes)
    return kernels.pass_seconds(pass_of(node), nbytes, numel, rows, cluster)


def pass_of(node: Node) -> kernels.Pass:
    return _PASSES.get(node.kind.partition("::")[2]) or _elementwise(node)


def touched_nbytes(value: Value, shape: Shape) -> int:
    if value.stride and 0 in value.stride:
        shape = tuple(size for size, stride in zip(shape, value.stride, strict=True) if stride)
    return math.prod(shape) * value.itemsize


def _alignment(node: Node) -> int:
    """Return the bytes to which the rows of a product's matrices are aligned.

    Other ops count as fully aligned, since a convolution's kernel pads its own operands.
    """
    if node.kind not in MATRIX_PRODUCTS:
        return VECTOR_NBYTES
    matrices = [value for value in (*node.operands, node.result) if value.ndim > 1][-3:]
    pitches = [max(value.stride[-2:]) if value.stride else value.shape[-1] for value in matrices]
    return math.gcd(VECTOR_NBYTES, *(pitch * node.result.itemsize for pitch in pitches if pitch > 1))


def _elementwise(node: Node) -> kernels.Pass:
    """Return the kind of pass that an elementwise op makes, or a plain stream for any other op.

    Torch vectorises a kernel only if all its tensors have the same memory layout and need no conversion.
    """
    is_cast = node.kind == "aten::_to_copy"
    if not is_cast and not ops.has_tag(node.op, "pointwise"):
        return kernels.STREAM
    result = node.result
    kind = kernels.STREAM
    for value in node.operands:
        if value.shape != result.shape:
            kind = kernels.STRIDED
        elif value.stride and result.stride and value.stride != result.stride:
            pairs = [pair for *pair, size in zip(value.stride, result.stride, value.shape, strict=True) if size > 1]
            if any(written == 1 and read > 1 for read, written in pairs):
                return kernels.TRANSPOSED
            if any(read != written for read, written in pairs):
                kind = kernels.STRIDED
    # Masks are read as they are, and the cast from float32 to half precision has a kernel of its own.
    itemsizes = [value.itemsize for value in (*node.operands, result)]
    converts = len(set(itemsizes) - {1}) > 1 and not (is_cast and itemsizes == [4, 2])
    return kernels.STRIDED if converts else kind
