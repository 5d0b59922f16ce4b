"""The forward and backward of a model as one graph of ops on whole tensors."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any

import networkx as nx
import torch

from autoparallel.ir.sharding.layout import Shape
from autoparallel.units import format_dtype

SOURCES = frozenset({"parameter", "buffer", "constant", "input", "tangent"})
# The sinks that the model's Python receives: its results, what it stored, and the gradients that its hooks looked at.
HANDED = frozenset({"output", "observed_gradient"})
SINKS = HANDED | {"buffer_update", "input_update", "parameter_gradient", "input_gradient"}
# An identity op. It gives a value one layout that all its consumers start from, so that a move is paid for once.
SHARE = "share"
# When a node runs, relative to the loop over microbatches. In a step without microbatches, every node has LOOP.
BEFORE, LOOP, AFTER = -1, 0, 1
# These take a microbatch's rows of a value, put them back into the whole value, and sum a value over microbatches.
TAKE_PART, PUT_PART, ADD_PART = "autoparallel::take_part", "autoparallel::put_part", "autoparallel::add_part"
ACCUMULATORS = (PUT_PART, ADD_PART)
_SEQUENCES = (list, tuple)


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """One result of a node: a tensor, or a Python number read from one (`dtype` is then None)."""

    node: Node
    shape: Shape
    dtype: torch.dtype | None
    stride: Shape | None = None
    ragged: bool = False  # a size depends on data, and `shape` holds a guess
    offset: int = 0  # the storage offset, as traced

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize if self.dtype else 0

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        """Whether the value is a tensor whose sizes are known before it is computed."""
        return self.dtype is not None and not self.ragged

    @property
    def index(self) -> int:
        return self.node.results.index(self)

    def __repr__(self) -> str:
        return _spelled(self.dtype, self.shape, self.ragged)


@lru_cache(maxsize=1 << 12)
def _spelled(dtype: torch.dtype | None, shape: Shape, ragged: bool) -> str:
    return f"{format_dtype(dtype)}{list(shape)}{'?' * ragged}"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An op, a source or a sink. For a source or sink, `kind` is its role and `key` is its name or leaf index."""

    name: str
    kind: str  # an operator's name without its overload, such as "aten::mm"
    op: Any = None
    args: dict[str, Any] = field(default_factory=dict)  # keyed by their names in the operator's schema
    results: list[Value | None] = field(default_factory=list)
    key: str | int | None = None
    module: str = ""
    source: str = ""
    backward: bool = False
    checkpointed: bool = False
    packed: bool = False  # the op returns its results as a sequence
    is_view: bool = False
    manual: bool = False  # inside `local_map`: each rank has values of its own
    stored: bool = False  # an output, or its tangent, that forward kept and did not return
    time: int = LOOP
    runs_in_chunks: bool = False  # it may run on a few rows at a time, so that its result is never whole
    elastic_dim: int | None = None  # the dimension of its first result that counts tokens, and differs in each step
    hoisted: bool = False  # it belongs to backward, but runs in forward for a gradient of 1
    prepares_weight: bool = False  # it takes a parameter, and nothing else, towards its float8 values or their scale
    zeros_for: frozenset[Any] = frozenset()  # for `zeros_like(gradient)`, the keys of the tangents that reach it
    leader: Node | None = None  # the node whose strategy this one must repeat
    operands: list[Value] = field(default_factory=list)
    operand_names: list[str] = field(default_factory=list)
    scalars: list[Value] = field(default_factory=list)
    number: int = 0  # the structural number of the traced node that it came from; see `compat.capture.numbering`

    def __post_init__(self) -> None:
        if not self.operands:
            self.set_args(self.args)

    def set_args(self, args: dict[str, Any]) -> None:
        self.args, self.operands, self.operand_names, self.scalars = args, [], [], []
        for name, arg in args.items():
            for value in (arg,) if type(arg) is Value else _values_in(arg) if isinstance(arg, _SEQUENCES) else ():
                if value.dtype is None:
                    self.scalars.append(value)
                else:
                    self.operands.append(value)
                    self.operand_names.append(name)

    def substitute(self, replacements: Mapping[Value, Value]) -> None:
        if replacements and not replacements.keys().isdisjoint(self.inputs):
            self.set_args(map_args(self.args, lambda value: replacements.get(value, value)))

    def replace_inputs(self, operands: Sequence[Value], scalars: Sequence[Value]) -> None:
        """Replace the node's inputs by position, so that a value that it reads twice may become two values."""
        tensors, numbers = iter(operands), iter(scalars)
        self.set_args(map_args(self.args, lambda value: next(numbers if value.dtype is None else tensors)))

    def add_result(self, shape: Sequence[int], dtype: torch.dtype | None, stride: Shape | None = None) -> Value:
        value = Value(self, tuple(shape), dtype, stride)
        self.results.append(value)
        return value

    def copy(self) -> Node:
        """Return a copy of the node that reads the same inputs and has results of its own."""
        other = Node(*_FIELDS(self))
        other.results = [v and Value(other, v.shape, v.dtype, v.stride, v.ragged, v.offset) for v in self.results]
        return other

    def sibling(self, suffix: str, kind: str, op: Any, args: dict[str, Any], is_view: bool = False) -> Node:
        """Return a new node that is attributed to the same place in the model as this one."""
        return Node(
            f"{self.name}.{suffix}",
            kind,
            op,
            args,
            module=self.module,
            source=self.source,
            backward=self.backward,
            checkpointed=self.checkpointed,
            manual=self.manual,
            is_view=is_view,
            number=self.number,
        )

    @property
    def inputs(self) -> list[Value]:
        return self.operands + self.scalars if self.scalars else self.operands

    @property
    def values(self) -> list[Value]:
        return [value for value in self.results if value is not None]

    @property
    def result(self) -> Value:
        return self.results[0] or self.values[0]

    @property
    def is_boundary(self) -> bool:
        return self.kind in SOURCES or self.kind in SINKS

    @property
    def differentiates(self) -> bool:
        """Whether the node works on gradients: it is in backward, or was hoisted from there into forward."""
        return self.backward or self.hoisted

    @property
    def is_parameter_cast(self) -> bool:
        """Whether the node casts a parameter from its stored dtype to its compute dtype."""
        return self.kind == "aten::_to_copy" and self.leader is not None

    @property
    def working_itemsize(self) -> int:
        """The bytes per element of the dtype in which the node computes its products."""
        return (self.args.get("stacks") or self.values)[0].itemsize or 4

    @property
    def signature(self) -> str:
        """A text of all that the node's arithmetic depends on, apart from which values it reads."""
        return f"{self.op or self.kind}{self.args}{self.results}{'!' * self.manual}{self.elastic_dim}"

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    def __repr__(self) -> str:
        return f"{self.name} = {self.signature}"


_FIELDS = operator.attrgetter(*(each.name for each in fields(Node)))


def is_inexact(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def is_plain_sum(node: Node) -> bool:
    if node.kind != "aten::add" or len(node.operands) != 2 or node.args.get("alpha", 1) != 1:
        return False
    return all((value.shape, value.dtype) == (node.result.shape, node.result.dtype) for value in node.operands)


def _values_in(arg: Any) -> Iterator[Value]:
    if isinstance(arg, Value):
        yield arg
    elif isinstance(arg, list | tuple):
        for item in arg:
            yield from _values_in(item)


def map_args(args: Mapping[str, Any], convert: Callable[[Value], Any]) -> dict[str, Any]:
    """Return `args` with `convert` applied to each `Value`, in the order of `Node.operands`."""

    def visit(arg: Any) -> Any:
        if isinstance(arg, Value):
            return convert(arg)
        if isinstance(arg, list | tuple):
            return (tuple if isinstance(arg, tuple) else list)(visit(item) for item in arg)
        return arg

    return {name: visit(arg) for name, arg in args.items()}


def users_of(nodes: Sequence[Node]) -> dict[Value, list[Node]]:
    users: dict[Value, list[Node]] = {value: [] for node in nodes for value in node.values}
    for node in nodes:
        for value in dict.fromkeys(node.inputs):
            users[value].append(node)
    return users


def viewed(value: Value) -> Value:
    """Return the value whose memory this one aliases, through views and `share` nodes and ignoring layout changes."""
    while value.node.is_view or value.node.kind == SHARE:
        value = value.node.operands[0]
    return value


def dag_of(nodes: Sequence[Node]) -> nx.DiGraph:
    dag: nx.DiGraph = nx.DiGraph()
    dag.add_nodes_from(nodes)
    dag.add_edges_from((value.node, node) for node in nodes for value in node.inputs)
    return dag


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Return `nodes` in their given order, except that each node's inputs are pulled forward to come before it."""
    placed: dict[Node, None] = {}

    def place(node: Node) -> None:
        for value in node.inputs:
            if value.node not in placed:
                place(value.node)
        placed[node] = None

    for node in nodes:
        place(node)
    return list(placed)


def without_dead(nodes: Sequence[Node]) -> list[Node]:
    live: set[Node] = set()
    for node in reversed(nodes):
        if node.is_boundary or node in live:
            live.add(node)
            live.update(value.node for value in node.inputs)
    return [node for node in nodes if node in live]


class Graph:
    """Nodes in execution order, forward first, with the users of each value and a networkx view of the edges.

    `evaluated` names the constants whose values, and not only shapes, the graph depends on.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        module_outputs: Mapping[str, Sequence[Value]],
        evaluated: Collection[str] = (),
        signatures: Mapping[Node, str] | None = None,
    ) -> None:
        self.nodes, self.evaluated = list(nodes), evaluated
        self.users = users_of(nodes)
        self.module_outputs = {
            path: [value for value in values if value in self.users] for path, values in module_outputs.items()
        }
        self.signatures = signatures or {node: node.signature for node in nodes}
        self.position = {node: position for position, node in enumerate(nodes)}
        self._by_kind: dict[str, list[Node]] = {}
        for node in nodes:
            self._by_kind.setdefault(node.kind, []).append(node)

    def of_kind(self, kind: str) -> list[Node]:
        return list(self._by_kind.get(kind, ()))

    @cached_property
    def trained(self) -> set[Node]:
        """The parameters that get a gradient."""
        return {node.leader for node in self.of_kind("parameter_gradient") if node.leader}

    @cached_property
    def parameter_nbytes(self) -> int:
        return sum(node.result.nbytes for node in self.of_kind("parameter"))

    @cached_property
    def weights(self) -> dict[Node, Node]:
        """A map from each node that is a parameter, or only casts, views or shares one, to that parameter."""
        found: dict[Node, Node] = {}
        for node in self.nodes:
            if node.kind == "parameter":
                found[node] = node
            passes_on = node.is_view or node.prepares_weight or node.kind in (SHARE, "aten::_to_copy")
            if passes_on and node.operands[0].node in found:
                found[node] = found[node.operands[0].node]
        return found

    def downstream(self, nodes: Sequence[Node]) -> set[Node]:
        """Return `nodes` and all the nodes that depend on them."""
        found, waiting = set(nodes), list(nodes)
        while waiting:
            for value in waiting.pop().values:
                waiting += (new := {*self.users[value]} - found)
                found |= new
        return found

    @cached_property
    def digest(self) -> str:
        """A hash of the ops, shapes and wiring that a plan's choices refer to."""
        text = "\n".join(
            f"{node.kind}{node.results}{[self.position[value.node] for value in node.inputs]}" for node in self.nodes
        )
        return hashlib.sha256(text.encode()).hexdigest()

    @cached_property
    def fingerprint(self) -> tuple[str, tuple[Any, ...]]:
        """A key that, unlike `digest`, is equal only for graphs that compute the same results."""
        return self.arithmetic, tuple(node.key for node in self.nodes if node.is_boundary)

    @cached_property
    def arithmetic(self) -> str:
        """The fingerprint without the keys of the sources and sinks, whose numbering may differ between ranks."""
        text = "\n".join(
            f"{self.signatures[node]}{node.module}{node.stored}{[value.stride for value in node.values]}"
            f"{[(self.position[value.node], value.index) for value in node.inputs]}"
            for node in self.nodes
        )
        return hashlib.sha256(text.encode()).hexdigest()
