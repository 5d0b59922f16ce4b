"""A plan: plain data that says how one model trains on one mesh."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

from autoparallel.sharding.placements import Codes


@dataclass(frozen=True)
class TensorPlan:
    """A parameter, input or output: its global shape, and its placement on each mesh axis ("S0", "R" or "P")."""

    shape: tuple[int, ...]
    dtype: str
    placements: Codes


@dataclass(frozen=True, repr=False)
class PlanData:
    """`step_time` is the predicted seconds of forward and backward, and `peak_memory` the predicted bytes on one rank.

    `gap` is the proven distance of this plan's cost from the ILP's optimum, as a fraction.
    """

    model: str
    mesh_shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    cluster: str
    step_time: float
    peak_memory: int
    memory_budget: int
    gap: float
    parameters: dict[str, TensorPlan]
    inputs: dict[str, TensorPlan]
    outputs: dict[str, TensorPlan]
    graph_digest: str
    choices: tuple[str, ...]  # one per node of the graph
    recomputed: tuple[int, ...]  # the forward nodes that backward runs again
    prefetch: bool
    bucket_nbytes: int
    details: dict[str, Any] = field(default_factory=dict)  # an `details.Details`; only reports read it
    delivered: dict[str, Codes] = field(default_factory=dict)  # where an output goes once a local caller uses it

    def __repr__(self) -> str:
        return (
            f"Plan({self.model} on {self.mesh_shape}, step_time={self.step_time:.3g}, peak_memory={self.peak_memory})"
        )

    def digest(self) -> str:
        """Equal for plans that lower to the same program."""
        decisions = (self.graph_digest, self.choices, self.recomputed, self.prefetch, self.bucket_nbytes)
        return hashlib.sha256(repr(decisions).encode()).hexdigest()[:12]
