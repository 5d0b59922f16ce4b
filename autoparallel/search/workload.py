"""A captured model, and everything about it that no mesh changes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from autoparallel.cost.kernels import stream_seconds
from autoparallel.ir.blocks import find_segments
from autoparallel.ir.bodies import Bodies
from autoparallel.ir.kinds import SCALE
from autoparallel.ir.names import node_names, output_names
from autoparallel.ir.nodes import SHARE, Graph, Node, Value
from autoparallel.ir.per_rank import with_own_terms
from autoparallel.ir.tangents import expected_tangents, idle_nodes
from autoparallel.ir.unroll import unroll
from autoparallel.microbatches.build import looped_graph
from autoparallel.microbatches.loop import Loop, NoMicrobatchesError, Parts, batch_rows
from autoparallel.microbatches.one_loss import OneLoss, loss_tangent, with_one_loss
from autoparallel.microbatches.proof import Proof, prove
from autoparallel.microbatches.sums import product_of
from autoparallel.ops.analysis import Analysis
from autoparallel.ops.fusible import fused_share
from autoparallel.ops.registry import is_heavy
from autoparallel.passes.order import build_graph
from autoparallel.search.settings import Settings
from autoparallel.search.skipping import NotRepeated, Run
from compat import JointGraph
from compat.eager.autocast import without_autocast
from compat.patching import without_collecting
from compat.python.guards import Guards

_BESIDE_A_PRODUCT = 0.2


class Workload:
    """A captured model's graph, with its segments and the analysis that holds for any mesh.

    `evaluate` fixes the sizes of a dynamic capture; by default they are the sample's. A workload that `looped` returns
    has the graph of a microbatch, and its `whole` is the workload that it was made from.
    """

    loop: Loop | None = None
    parts: Parts
    _whole: Workload

    @without_collecting()
    def __init__(
        self,
        model: torch.nn.Module,
        joint: JointGraph,
        settings: Settings,
        evaluate: Callable[[Any], Any] | None = None,
    ) -> None:
        self.model, self.joint, self.per_rank = model, joint, settings.per_rank
        dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        evaluate = evaluate or joint.sizes()
        assert evaluate is not None
        with torch.device("cpu"), without_autocast():  # masks are evaluated, whatever the caller has set
            graph = build_graph(joint, dtypes, evaluate, settings.without)
            self._analyse(with_own_terms(graph) if self.per_rank else graph)

    def _analyse(self, graph: Graph) -> None:
        self.graph, self.segments = graph, find_segments(graph, is_heavy)
        self.bodies = Bodies(graph, self.segments)
        stage_axis = self.loop.stage_axis if self.loop else None
        self.analysis = Analysis(graph, self.bodies.shortened(self.bodies.repeats()), stage_axis, self.per_rank)
        self._proofs: dict[tuple[int | None, bool], Proof] = {}
        self._last_looped: Workload | None = None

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
        return self._whole if self.loop else self

    @cached_property
    def one_loss(self) -> OneLoss:
        return with_one_loss(self.graph, self.analysis.rules, loss_tangent(self.graph, output_names(self.joint)))

    @property
    def has_regions(self) -> bool:
        """Whether the model names the mesh's axes itself."""
        return any(rule.fixed for rule in self.analysis.rules.values())

    def require_loss(self) -> None:
        if self.graph.of_kind("tangent") and self.one_loss.loss is None:
            raise NoMicrobatchesError(
                "With microbatches or a pipeline, the model must return its loss, as one scalar that requires grad."
            )

    def proof(self, rows: int | None, estimates: bool) -> Proof:
        if (rows, estimates) not in self._proofs:
            self._proofs[rows, estimates] = prove(self.one_loss.nodes, self.one_loss.rules, rows, estimates)
        return self._proofs[rows, estimates]

    @without_collecting()
    def looped(self, loop: Loop) -> Workload:
        whole = self.whole
        if not (whole._last_looped and whole._last_looped.loop == loop):
            if loop.stage_axis is not None and whole.has_regions:
                raise NoMicrobatchesError("A model with hand-sharded regions or constraints cannot be a pipeline.")
            whole._last_looped = whole._for_microbatch(loop, 0)
        return whole._last_looped

    def smaller(self) -> dict[int, Workload]:
        """Return the workloads of the microbatches that are smaller than this one's, by their number of rows."""
        sizes = self.parts.sizes
        return {sizes[-1]: self.whole._for_microbatch(self.loop, -1)} if self.loop and sizes[-1] < sizes[0] else {}

    def _for_microbatch(self, loop: Loop, at: int) -> Workload:
        other = object.__new__(Workload)
        other.model, other.joint, other.loop, other._whole = self.model, self.joint, loop, self
        other.per_rank = self.per_rank
        other.parts = parts = loop.parts(batch_rows(self.graph))
        proof = self.proof(parts.rows if len(parts.ranges) > 1 else None, loop.estimates)
        other._analyse(looped_graph(self.one_loss, proof, loop, parts, parts.sizes[at], self.graph.evaluated))
        return other

    def share(self, node: Node, settings: Settings) -> float:
        """Return the fraction of the node's time that remains after fusion, by a compiler or into a matrix product."""
        if product_of(node, settings.for_gpu):
            return _BESIDE_A_PRODUCT
        return fused_share(node, self.graph, self.analysis.rules) if settings.compile else 1.0

    def seconds(self, node: Node, settings: Settings) -> float:
        """Return a rough time for the node, on whole tensors on one device."""
        if node.is_view or node.is_boundary or node.kind == SHARE:
            return 0.0
        cluster, flops = settings.cluster, self.analysis.rules[node].flops
        if flops:
            return flops / (cluster.peak_flops(node.working_itemsize) * cluster.matmul_efficiency)
        nbytes = sum(value.nbytes for value in (*node.operands, *node.values))
        return stream_seconds(nbytes, cluster) * self.share(node, settings)

    @cached_property
    def names(self) -> dict[Node, str]:
        return dict(zip(self.graph.nodes, node_names(self.graph, self.joint), strict=True))

    @cached_property
    def guards(self) -> Guards:
        return self.joint.python.guards({name: self.joint.constants[name] for name in self.graph.evaluated})

    @cached_property
    def idle(self) -> set[Node]:
        """The part of backward that training is not expected to run."""
        return set() if self.loop else idle_nodes(self.graph, expected_tangents(self.graph))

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
