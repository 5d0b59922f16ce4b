"""A captured model, and everything about it that no mesh changes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch

from autoparallel.cost.moves import neighbours_on
from autoparallel.ir.blocks import find_segments
from autoparallel.ir.bodies import Bodies
from autoparallel.ir.kinds import SCALE
from autoparallel.ir.names import node_names, output_names
from autoparallel.ir.nodes import Graph, Node, Value
from autoparallel.ir.per_rank import with_own_terms
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.tangents import expected_tangents, idle_nodes
from autoparallel.ir.unroll import unroll
from autoparallel.ops.analysis import Analysis
from autoparallel.ops.choices import OpOptions, ShardedOp, StrategySet
from autoparallel.ops.cost import op_seconds
from autoparallel.ops.fusible import fused_share
from autoparallel.ops.registry import is_heavy
from autoparallel.options import RELAYS
from autoparallel.passes.float8.choose import Float8
from autoparallel.passes.order import NO_SAVINGS, Savings, build_graph
from autoparallel.search.settings import Settings
from autoparallel.search.skipping import NotRepeated, Run
from compat import JointGraph
from compat.eager.autocast import without_autocast
from compat.patching import without_collecting
from compat.python.guards import Guards

T = TypeVar("T")


class Workload:
    """A captured model's graph, with its segments and the analysis that holds for any mesh.

    `evaluate` fixes the sizes of a dynamic capture; by default they are the sample's.
    """

    stage_axis: int | None = None  # no op is split over this axis

    @without_collecting()
    def __init__(
        self,
        model: torch.nn.Module,
        joint: JointGraph,
        settings: Settings,
        evaluate: Callable[[Any], Any] | None = None,
        savings: Savings = NO_SAVINGS,
    ) -> None:
        self.model, self.joint, self.per_rank = model, joint, settings.per_rank
        dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        evaluate = evaluate or joint.sizes()
        assert evaluate is not None
        with torch.device("cpu"), without_autocast():  # masks are evaluated, whatever the caller has set
            float8 = Float8(settings.cluster if settings.float8 else None, settings.float8_shapes, self.per_rank)
            graph = build_graph(joint, dtypes, evaluate, settings.without, savings, float8)
            self._analyse(with_own_terms(graph) if self.per_rank else graph)

    def _analyse(self, graph: Graph) -> None:
        self.graph, self.segments = graph, find_segments(graph, is_heavy)
        self.bodies = Bodies(graph, self.segments)
        self.analysis = Analysis(graph, self.bodies.shortened(self.bodies.repeats()), self.stage_axis, self.per_rank)
        self._remembered: dict[Hashable, Any] = {}

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave when this key was first asked for. It lives as long as the workload does."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def add_skipped(self, run: Run) -> None:
        """Add the blocks that the trace has skipped. The result can be planned, but not run.

        Raises:
            NotRepeated: If the traced blocks do not show what the skipped ones would have been.
        """
        (start, stop), period, names = (run.skipped.start, run.skipped.stop), run.period, self.segments.names
        traced = list(map(run.name, (*range(start - 2 * period, start), *range(stop, stop + period))))
        first = names.index(traced[0]) if traced[0] in names else 0
        if names[first : first + 3 * period] != traced or run.is_read(self.joint):
            raise NotRepeated
        paths = list(map(run.name, range(start - period - 1, stop + 1)))
        graph = unroll(self.graph, self.bodies, range(first + period, first + 2 * period), paths)
        if graph is None:
            raise NotRepeated
        self._analyse(graph)

    @property
    def whole(self) -> Workload:
        """The workload as it was captured, from which a subclass derives its graph."""
        return self

    @property
    def rows(self) -> int:
        """The batch size, which is the first dimension of the first input that has one."""
        return next((node.result.shape[0] for node in self.graph.of_kind("input") if node.result.ndim), 1)

    @property
    def loss_tangent(self) -> Node | None:
        """The tangent of the returned scalar that is named `loss`, or else of the first scalar, or None."""
        names = output_names(self.joint)
        scalars = [node for node in self.graph.of_kind("tangent") if not node.stored and not node.result.ndim]
        named = [node for node in scalars if names[int(node.key or 0)].endswith((".loss", "['loss']"))]
        return next(iter(named or scalars), None)

    @property
    def has_regions(self) -> bool:
        """Whether the model names the mesh's axes itself."""
        return any(rule.fixed for rule in self.analysis.rules.values())

    @cached_property
    def stacks(self) -> set[Node]:
        """The parameters along whose first dimension an op's rule has its `homes`."""
        return {
            self.graph.weights[value.node]
            for node, rule in self.analysis.rules.items()
            if rule.homes
            for value, dims in zip(node.operands, rule.operands, strict=True)
            if value.node in self.graph.weights and dims[:1] == ((rule.homes,),)
        }

    def op_options(self, mesh: MeshShape, settings: Settings) -> OpOptions:
        is_relayed = self._has_homes and RELAYS not in settings.without
        return OpOptions(settings.compile, neighbours_on(mesh, settings.cluster) if is_relayed else ())

    @cached_property
    def _has_homes(self) -> bool:
        return any(rule.homes for rule in self.analysis.rules.values())

    def share(self, node: Node, settings: Settings) -> float:
        """Return the fraction of the node's time that remains after fusion."""
        return fused_share(node, self.graph, self.analysis.rules) if settings.compile else 1.0

    def seconds(self, node: Node, settings: Settings) -> float:
        """Return the cost model's time for the node, on whole tensors on one device."""
        op = ShardedOp(
            node, StrategySet(self.analysis.rules[node], [(None,)], (1,)), 0, False, OpOptions(settings.compile)
        )
        strides = (value.stride for value in (*node.operands, *node.values))
        key = self.graph.signatures[node], settings.cluster, settings.compile, *strides
        return self.remembered(key, lambda: op_seconds(op, settings.cluster)) * self.share(node, settings)

    @cached_property
    def names(self) -> dict[Node, str]:
        return dict(zip(self.graph.nodes, node_names(self.graph, self.joint), strict=True))

    @cached_property
    def guards(self) -> Guards:
        return self.joint.python.guards({name: self.joint.constants[name] for name in self.graph.evaluated})

    @cached_property
    def idle(self) -> set[Node]:
        """The part of backward that training is not expected to run."""
        return idle_nodes(self.graph, expected_tangents(self.graph))

    @cached_property
    def gradients(self) -> dict[Value, int]:
        """The values that reach parameters' gradients only by sums, casts and views, with those gradients' itemsize."""
        found: dict[Value, int] = {}
        tail = {node: node.operands[0].itemsize for node in self.graph.of_kind("parameter_gradient")}
        for node in reversed(self.graph.nodes):
            if node.differentiates and node.kind != "tangent":
                for value in node.values:
                    if all(user in tail for user in self.graph.users[value]):
                        found[value] = max((tail[user] for user in self.graph.users[value]), default=0)
                linear = node.kind == SCALE or tuple(range(len(node.operands))) in self.analysis.rules[node].linear
                if linear and all(value in found for value in node.values):
                    tail[node] = max(found[value] for value in node.values)
        return found
