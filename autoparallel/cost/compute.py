"""How long one op takes on one device: which kernel it is, and the sizes that a rank gives it.

Strides and alignment are read from the whole tensors, so that a smaller shard never costs more.
"""

from __future__ import annotations

import math

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.masked import masked_seconds, tiled
from autoparallel.graph.kinds import ACCUMULATORS, ADD_PART, ATTENTION, ATTENTION_BACKWARD, MATRIX_PRODUCTS, TAKE_PART
from autoparallel.graph.nodes import SHARE, Node, Value
from autoparallel.rules.choices import Menu
from autoparallel.sharding.layout import Shape, local_shape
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
# Of the operand named, these read only what an index picks.
_LOOKUPS = {"embedding": "weight"} | dict.fromkeys(
    ("index", "index_select", "gather", "nll_loss_forward", "nll_loss_backward"), "self"
)


def copy_seconds(nbytes: float, cluster: Cluster) -> float:
    """Reading `nbytes` and writing them elsewhere, without the launch."""
    return kernels.stream_seconds(2 * nbytes, cluster)


def compute_seconds(node: Node, menu: Menu, choice: int, cluster: Cluster) -> float:
    """On the rank with the largest shard."""
    if node.is_view or node.is_boundary or node.kind == SHARE:
        return 0.0
    name = node.kind.removeprefix("aten::").removeprefix("autoparallel::")
    tensors = zip((*node.operands, *node.results), (*menu.operand_layouts, *menu.result_layouts), strict=True)
    shapes = [(v, local_shape(v.shape, layouts[choice], menu.mesh)) for v, layouts in tensors if v and v.dtype]
    if not shapes:
        return cluster.launch_seconds
    if node.kind in (TAKE_PART, *ACCUMULATORS):
        value, shape = min(shapes, key=lambda pair: math.prod(pair[1]))
        traffic = value.itemsize + node.result.itemsize * (1 + (node.kind == ADD_PART))
        return cluster.launch_seconds + kernels.stream_seconds(math.prod(shape) * traffic, cluster)
    if name in _LOOKUPS:
        del shapes[node.operand_names.index(_LOOKUPS[name])]
    nbytes = sum(_touched_nbytes(value, shape) for value, shape in shapes)
    if node.kind in (ATTENTION, ATTENTION_BACKWARD):
        if masked := tiled(node, menu, choice, cluster):
            return masked_seconds(masked, cluster)
        return kernels.attention_seconds(kernels.Attention.of(node, menu.work[choice]), nbytes, cluster)
    if menu.rule.flops:
        outputs = max(1, math.prod(shapes[len(node.operands)][1]))
        depth = menu.rule.flops * menu.work[choice] / (2 * outputs)
        return kernels.matmul_seconds(outputs, depth, nbytes, node.result.itemsize, _alignment(node), cluster)
    numel = max(math.prod(shape) for _, shape in shapes)
    rows = max(math.prod(shape[:-1]) for _, shape in shapes)
    return kernels.pass_seconds(pass_of(node), nbytes, numel, rows, cluster)


def pass_of(node: Node) -> kernels.Pass:
    return _PASSES.get(node.kind.partition("::")[2]) or _elementwise(node)


def _touched_nbytes(value: Value, shape: Shape) -> int:
    if value.stride and 0 in value.stride:
        shape = tuple(size for size, stride in zip(shape, value.stride, strict=True) if stride)
    return math.prod(shape) * value.itemsize


def _alignment(node: Node) -> int:
    """The bytes to which the rows of a product's matrices are aligned. A convolution's kernel pads its own."""
    if node.kind not in MATRIX_PRODUCTS:
        return VECTOR_NBYTES
    matrices = [value for value in (*node.operands, node.result) if value.ndim > 1][-3:]
    pitches = [max(value.stride[-2:]) if value.stride else value.shape[-1] for value in matrices]
    return math.gcd(VECTOR_NBYTES, *(pitch * node.result.itemsize for pitch in pitches if pitch > 1))


def _elementwise(node: Node) -> kernels.Pass:
    """Torch vectorises a kernel only if all its tensors lie alike in memory and need no conversion."""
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
