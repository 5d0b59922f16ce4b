"""The pass behind `float8=True`: it chooses the linear layers that are faster in float8, and rewrites their products.

A weight is cast where it is stored, so it is gathered in float8. Its maximum is taken row by row on each shard, and
those maxima are then gathered like any other weight: ahead of time, and in one bucket with their neighbours.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from autoparallel.cost.cluster import Cluster
from autoparallel.ir.kinds import ABS_MAX, FLOAT8_PRODUCT, TO_FLOAT8, aten_names
from autoparallel.ir.nodes import Graph, Node, Value, is_plain_sum, users_of, viewed
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ops.registry import is_heavy
from autoparallel.passes.float8.cost import gain_seconds
from autoparallel.passes.float8.kernels import GRADIENTS, VALUES
from autoparallel.passes.float8.ops import FLOAT8_SCALE, own
from compat.kernels import FLOAT8_ALIGNMENT

aten = torch.ops.aten
USUAL_ROWS = 8192  # a layer is judged at no more rows than this, which is about what one device gets at a time
_PRODUCTS = aten_names("mm addmm")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Float8(NamedTuple):
    """What the float8 passes need of a plan's settings."""

    cluster: Cluster | None = None  # None if the planner may not choose float8
    shapes: Collection[Shape] | None = None  # of the weights that a plan has chosen already
    per_rank: bool = False


def chosen_shapes(graph: Graph) -> tuple[Shape, ...]:
    return tuple(sorted({node.result.shape for node in graph.of_kind(TO_FLOAT8)}))


def _matrices(node: Node) -> list[Value]:
    return node.operands[-2:]


def _is_plain_product(node: Node) -> bool:
    if node.kind not in _PRODUCTS or node.manual or node.scalars or node.result.dtype not in _FLOATS:
        return False
    is_static = all(value.is_static for value in (*node.operands, node.result))
    return is_static and all(node.args.get(name, 1) == 1 for name in ("alpha", "beta"))


def _weight_in(value: Value) -> tuple[Node, bool] | None:
    """Return the parameter that a matrix only casts or transposes, and whether it is transposed."""
    is_transposed = False
    while value.node.kind in ("aten::t", "aten::_to_copy") and value.dtype in _FLOATS:
        value, is_transposed = value.node.operands[0], is_transposed != (value.node.kind == "aten::t")
    return (value.node, is_transposed) if value.node.kind == "parameter" and value.dtype in _FLOATS else None


def _terms_of(gradient: Value) -> Iterator[Node]:
    """Yield the nodes whose results add up to a parameter's gradient."""
    waiting = [gradient.node]
    while waiting:
        node = waiting.pop()
        if node.kind in ("aten::t", "aten::_to_copy") or is_plain_sum(node):
            waiting += [value.node for value in node.operands]
        else:
            yield node


def _before_losses(nodes: list[Node]) -> set[Node]:
    """Return the products whose results are the logits of a loss. Those keep their precision, as is usual."""
    users, found = users_of(nodes), set[Node]()
    for node in reversed(nodes):
        readers = (user for value in node.values for user in users[value])
        leads_there = not node.backward and any(user in found and not is_heavy(user) for user in readers)
        if leads_there or node.runs_in_chunks or node.kind == "aten::_log_softmax":
            found.add(node)
    return found


def _readers(products: Collection[Node]) -> dict[Node, list[int]]:
    """Return, for each matrix of each product, how many of the products read it in the same phase."""
    counts = Counter((viewed(value), node.backward) for node in products for value in _matrices(node))
    return {node: [counts[viewed(value), node.backward] for value in _matrices(node)] for node in products}


def _faster_shapes(layers: Mapping[Node, list[Node]], float8: Float8, cluster: Cluster) -> set[Shape]:
    """Return the shapes of the weights that gain from float8. All of one shape go together, so blocks stay alike.

    Under `parallelize` each rank has sizes of its own, and all must choose alike, so the batch does not count.
    """
    gains: dict[Shape, float] = defaultdict(float)
    readers = _readers([node for products in layers.values() for node in products])
    for parameter, products in layers.items():
        for node in (node for node in products if not node.backward):
            (rows, depth), (_, columns) = (value.shape for value in _matrices(node))
            rows = USUAL_ROWS if float8.per_rank else min(rows, USUAL_ROWS)
            sharing = readers[node][0]
            gains[parameter.result.shape] += gain_seconds(rows, depth, columns, node.result.itemsize, sharing, cluster)
    aligned = (shape for shape in gains if not any(size % FLOAT8_ALIGNMENT for size in shape))
    return {shape for shape in aligned if gains[shape] > 0 and cluster.has_float8}


def use_float8(float8: Float8, nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Run all three products of each chosen layer in float8."""
    assert float8.cluster is not None
    layers: dict[Node, list[Node]] = defaultdict(list)
    for node in filter(_is_plain_product, nodes):
        if weight := _weight_in(node.operands[-1]):
            layers[weight[0]].append(node)
    last = _before_losses(nodes)
    layers = {parameter: products for parameter, products in layers.items() if last.isdisjoint(products)}
    shapes = _faster_shapes(layers, float8, float8.cluster) if float8.shapes is None else float8.shapes
    layers = {parameter: products for parameter, products in layers.items() if parameter.result.shape in shapes}
    keys, with_weight = {parameter.key for parameter in layers}, {node for each in layers.values() for node in each}
    sinks = (node for node in nodes if node.kind == "parameter_gradient" and node.key in keys)
    of_gradients = {node for sink in sinks for node in _terms_of(sink.operands[0]) if _is_plain_product(node)}
    readers, rewriter = _readers(with_weight | of_gradients), _Rewriter(float8.per_rank)
    for node in nodes:
        node.substitute(replaced)
        if node in readers:
            replaced[node.result] = rewriter.product(node, node in with_weight, readers[node])
        else:
            rewriter.nodes.append(node)
    return rewriter.nodes


class _Rewriter:
    def __init__(self, per_rank: bool) -> None:
        self.nodes, self._per_rank = list[Node](), per_rank
        self._casts: dict[Node, tuple[Value, Value]] = {}

    def _add(
        self, at: Node, kind: str, op: Any, shape: Shape, dtype: Any, stride: Shape | None, /, **args: Any
    ) -> Value:
        self.nodes.append(at.sibling(kind.partition("::")[2], kind, op, args, is_view=op is aten.t.default))
        return self.nodes[-1].add_result(shape, dtype, stride)

    def _cast(self, parameter: Node, reader: Node) -> tuple[Value, Value]:
        """Return a parameter's float8 values and their scale."""
        if parameter not in self._casts:
            x = parameter.result
            reduction = {"dim": 1, "keepdim": False, "may_split": not self._per_rank}
            maxima = self._add(reader, ABS_MAX, own.abs_max.default, x.shape[:1], x.dtype, (1,), x=x, **reduction)
            scale = self._add(reader, FLOAT8_SCALE, own.float8_scale.default, (), torch.float32, (), maxima=maxima)
            values = self._add(reader, TO_FLOAT8, own.to_float8.default, x.shape, VALUES, x.stride, x=x, scale=scale)
            for value in (maxima, scale, values):
                value.node.prepares_weight, value.node.checkpointed = True, False
            values.node.leader = parameter  # each rank casts its own shard, before any gather
            self._casts[parameter] = values, scale
        return self._casts[parameter]

    def product(self, node: Node, has_weight: bool, readers: list[int]) -> Value:
        """Add the nodes that take a product's place, and return their result."""
        (left, right), scale, like = _matrices(node), None, node.result
        if has_weight and (weight := _weight_in(right)):
            right, scale = self._cast(weight[0], node)
            if weight[1]:
                stride = right.stride and right.stride[::-1]
                right = self._add(node, "aten::t", aten.t.default, right.shape[::-1], VALUES, stride, self=right)
        # Gradients need the wider range. The kernel takes it for only one of its operands.
        of_left = GRADIENTS if viewed(left).node.backward else VALUES
        of_right = GRADIENTS if viewed(right).node.backward and not scale and of_left == VALUES else VALUES
        args: dict[str, Any] = {
            "self": left,
            "mat2": right,
            "scale": scale,
            "left": of_left,
            "right": of_right,
            "dtype": like.dtype,
        }
        args["readers"] = readers
        result = self._add(node, FLOAT8_PRODUCT, own.float8_mm.default, like.shape, like.dtype, like.stride, **args)
        result.node.elastic_dim = node.elastic_dim
        if node.kind == "aten::addmm":
            terms = {"self": result, "other": node["self"]}
            result = self._add(node, "aten::add", aten.add.Tensor, like.shape, like.dtype, like.stride, **terms)
            result.node.elastic_dim = node.elastic_dim
        return result
