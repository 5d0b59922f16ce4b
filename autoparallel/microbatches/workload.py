"""Derive the workload of one microbatch from that of the whole batch."""

from __future__ import annotations

from functools import cached_property

from autoparallel.ir.nodes import Node
from autoparallel.microbatches.build import looped_graph
from autoparallel.microbatches.loop import Loop, NoMicrobatchesError
from autoparallel.microbatches.one_loss import OneLoss, with_one_loss
from autoparallel.microbatches.proof import Proof, prove
from autoparallel.microbatches.sums import product_of
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from compat.patching import without_collecting

# A product that adds straight into its sum hides all but about this share of the addition behind its arithmetic.
_BESIDE_A_PRODUCT = 0.2


def one_loss(whole: Workload) -> OneLoss:
    return whole.remembered(OneLoss, lambda: with_one_loss(whole.graph, whole.analysis.rules, whole.loss_tangent))


def require_loss(whole: Workload) -> None:
    if whole.graph.of_kind("tangent") and one_loss(whole).loss is None:
        raise NoMicrobatchesError(
            "With microbatches or a pipeline, the model must return its loss, as one scalar that requires grad."
        )


def proof_of(whole: Workload, rows: int | None, estimates: bool) -> Proof:
    step = one_loss(whole)
    return whole.remembered((Proof, rows, estimates), lambda: prove(step.nodes, step.rules, rows, estimates))


def looped(workload: Workload, loop: Loop) -> LoopWorkload:
    """Return the workload of the largest microbatch. Only the latest is remembered, since each has a whole graph."""
    latest: list[LoopWorkload] = workload.whole.remembered(LoopWorkload, list)
    if not (latest and latest[0].loop == loop):
        latest[:] = [LoopWorkload(workload.whole, loop)]
    return latest[0]


class LoopWorkload(Workload):
    """A workload whose graph has the microbatch numbered `at` between a prologue and an epilogue."""

    @without_collecting()
    def __init__(self, whole: Workload, loop: Loop, at: int = 0) -> None:
        if loop.stage_axis is not None and whole.has_regions:
            raise NoMicrobatchesError("A model with hand-sharded regions or constraints cannot be a pipeline.")
        self.model, self.joint, self.per_rank = whole.model, whole.joint, whole.per_rank
        self._whole, self.loop, self.stage_axis = whole, loop, loop.stage_axis
        self.parts = parts = loop.parts(whole.rows)
        proof = proof_of(whole, parts.rows if len(parts.ranges) > 1 else None, loop.estimates)
        self._analyse(looped_graph(one_loss(whole), proof, loop, parts, parts.sizes[at], whole.graph.evaluated))

    @property
    def whole(self) -> Workload:
        return self._whole

    @cached_property
    def idle(self) -> set[Node]:
        return set()  # the graph has only the backward of the loss

    def smaller(self) -> dict[int, Workload]:
        """Return the workloads of the microbatches that are smaller than this one's, by their number of rows."""
        sizes = self.parts.sizes
        return {sizes[-1]: LoopWorkload(self.whole, self.loop, -1)} if sizes[-1] < sizes[0] else {}

    def share(self, node: Node, settings: Settings) -> float:
        return _BESIDE_A_PRODUCT if product_of(node, settings.for_gpu) else super().share(node, settings)
