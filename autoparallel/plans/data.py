"""A plan: plain data that says how one model trains on one mesh."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from autoparallel.ir.sharding.placements import Codes, at_home

# The ranges of the numbers that a plan's file may hold.
_LARGEST = 1 << 62
Whole = Annotated[int, Meta(ge=-_LARGEST, le=_LARGEST)]
Real = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST)]
Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
Positive = Annotated[int, Meta(ge=1, le=_LARGEST)]
Amount = Annotated[float, Meta(ge=0, le=_LARGEST)]


@dataclass(frozen=True)
class TensorPlan:
    """A parameter, input or output: its global shape, and its placement on each mesh axis ("S0", "R" or "P").

    A parameter that stage 2 of a pipeline holds alone has "S0@2" on that axis.
    """

    shape: tuple[Count, ...]
    dtype: str
    placements: Codes


@dataclass(frozen=True)
class LoopPlan:
    """How a batch is divided into microbatches, and how they go through a pipeline."""

    row_ranks: Positive = 1  # how many ranks the inputs' rows are split over
    estimates: bool = False  # whether statistics may be those of a microbatch
    stage_axis: Count | None = None
    cuts: tuple[Count, ...] = ()  # the first op of each chunk but the first; chunks go to the stages in turn
    lead: Positive = 1
    defers: bool = False
    # Whether each microbatch casts the weights again. It is out of the repr so that older plans keep their digests.
    recasts: bool = field(default=False, repr=False)
    folds: bool = field(default=False, repr=False)  # whether each stage's two chunks lie in a V


@dataclass(frozen=True)
class PaddingPlan:
    """The lists of tokens that a graph runs on in place of the padded batch, at the lengths that it is priced for."""

    counts: tuple[Positive, ...]
    losses: tuple[Count, ...]  # the lists that hold a loss's labelled tokens
    given: Positive  # the positions of that batch, padding included
    is_free: bool  # whether a longer padded batch would cost next to nothing


@dataclass(frozen=True)
class OffloadPlan:
    """What waits in the host's memory."""

    # The nodes of saved activations and of frozen parameters, and the trained parameters whose optimizer's state does.
    nodes: tuple[Count, ...]
    host_nbytes: dict[str, Count]  # the predicted pinned memory for one device, by kind


@dataclass(frozen=True, repr=False)
class PlanData:
    """The fields of a plan, as its file stores them. `Plan` adds the methods that users call.

    `step_time` is the predicted seconds of forward and backward, and `peak_memory` the predicted bytes on one rank.
    `gap` is the proven distance of this plan's cost from the ILP's optimum, as a fraction.
    """

    model: str
    mesh_shape: tuple[Positive, ...]
    axis_names: tuple[str, ...]
    cluster: str
    step_time: Amount
    peak_memory: Count
    memory_budget: Positive
    gap: Amount
    parameters: dict[str, TensorPlan]
    inputs: dict[str, TensorPlan]
    outputs: dict[str, TensorPlan]
    graph_digest: str
    choices: tuple[str, ...]  # one per node of the graph
    recomputed: tuple[Count, ...]  # the forward nodes that backward runs again
    prefetch: bool
    bucket_nbytes: Count
    details: dict[str, Any] = field(default_factory=dict)  # a `details.Details`; only reports read it
    delivered: dict[str, Codes] = field(default_factory=dict)  # an output's placements once a local caller uses it
    # Files of format 1 have none of the fields below.
    ops: tuple[str, ...] = ()  # the name of each node that `choices` has an entry for
    solver: str = ""  # "ilp" if the integer program ran, and "reductions" if the problem was settled without it
    # The sizes of each axis's sub-axes, if an axis is divided. Choices are then by sub-axis.
    sub_axes: tuple[tuple[Positive, ...], ...] = ()
    joined_axes: tuple[Count, ...] = ()  # the axes that, in every op, repeat the choice of the axis before
    flattens: bool = False  # whether a move over several axes is one collective
    microbatches: Positive = 1
    roles: tuple[str, ...] = ()  # the word that best describes each axis
    loop: LoopPlan | None = None  # None for a step without microbatches or a pipeline
    overlaps_products: bool = False  # whether products run beside the collectives of activations
    ops_as_traced: bool = True  # up to format 2, the ordinals in `ops` follow the order in which the ops were traced
    # Files of format 2 have none of the fields below.
    compiles: bool = False  # whether it is priced with fused kernels, so that a module that applies it compiles itself
    reduce_dtype: str | None = None  # the dtype in which the reduction of gradients is priced
    rewrites: bool = True  # False for a plan of the model's ops as written, which a module then runs as written
    # These are for `parallelize`. With `per_rank`, the inputs and outputs are those of one rank's own batch.
    per_rank: bool = False
    regions: dict[str, PlanData] = field(default_factory=dict)  # each region's plan by path, if not planned as a whole
    python: dict[str, str] = field(default_factory=dict)  # why each part that was tried runs as Python, by path
    left_out: tuple[str, ...] = ()  # the outputs that nobody reads, and that it does not compute
    padding: PaddingPlan | None = None  # None if it runs on the padded batch
    advice: str = ""  # what the report suggests
    optimizer_time: Amount = 0.0  # the predicted seconds of the optimizer's update
    offload: OffloadPlan | None = None  # None if every tensor stays on the devices
    # For each sub-axis, how many of its ranks share a node. It is empty unless they relay tokens for each other.
    neighbours: tuple[Positive, ...] = ()
    float8: tuple[tuple[Positive, ...], ...] = ()  # the shapes of the weights that `float8=True` has chosen
    loss_chunk_scale: Positive = 1  # how many times as large as the least the chunks of a loss are

    def __repr__(self) -> str:
        return (
            f"Plan({self.model} on {self.mesh_shape}, step_time={self.step_time:.3g}, peak_memory={self.peak_memory})"
        )

    @property
    def total_time(self) -> float:
        """The predicted seconds of forward, backward and the optimizer's update, which the search minimises."""
        return self.step_time + self.optimizer_time

    @property
    def is_in_parts(self) -> bool:
        """Whether the plan stands for a model that is not planned as a whole, and so has no graph of its own."""
        return self.per_rank and not self.choices

    def digest(self) -> str:
        """Return a short hash that is equal for plans that lower to the same program."""
        decisions = (self.graph_digest, self.choices, self.recomputed, self.prefetch, self.bucket_nbytes)
        looped = (self.microbatches, self.loop, *["recasts"] * self.loop.recasts) if self.loop else ()
        later = (self.sub_axes, self.flattens, *looped, *[True] * self.overlaps_products, *["compiles"] * self.compiles)
        later += tuple(sorted((path, each.digest()) for path, each in self.regions.items()))
        later += (self.offload.nodes,) if self.offload else ()
        later += (self.neighbours,) if self.neighbours else ()
        later += (self.loss_chunk_scale,) if self.loss_chunk_scale > 1 else ()
        later += ("folds",) if self.loop and self.loop.folds else ()
        later += tuple(x.placements for x in self.parameters.values() if at_home(x.placements) != x.placements)
        return hashlib.sha256((repr(decisions) + repr(later) * any(later)).encode()).hexdigest()[:12]


def check_loop(plan: PlanData) -> None:
    """Raise ValueError if a plan's microbatches or its pipeline do not fit the rest of it."""
    if (loop := plan.loop) is None:
        if plan.microbatches > 1:
            raise ValueError("it has microbatches, but no loop over them")
        return
    stages = 1 if loop.stage_axis is None else dict(enumerate(plan.mesh_shape)).get(loop.stage_axis)
    if not stages or (len(loop.cuts) + 1) % stages or list(loop.cuts) != sorted(loop.cuts) or plan.sub_axes:
        raise ValueError(f"its pipeline, cut at {loop.cuts}, does not fit the mesh {plan.mesh_shape}")
    if loop.folds and len(loop.cuts) + 1 != 2 * stages:
        raise ValueError("its chunks lie in a V, but it does not have two for each stage")
