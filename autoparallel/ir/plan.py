"""A plan: plain data that says how one model trains on one mesh."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

from autoparallel.ir.placements import Codes


@dataclass(frozen=True)
class TensorPlan:
    """A parameter, input or output: its global shape, and its placement on each mesh axis ("S0", "R" or "P")."""

    shape: tuple[int, ...]
    dtype: str
    placements: Codes


@dataclass(frozen=True, repr=False)
class Plan:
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
    details: dict[str, Any] = field(default_factory=dict)  # an `ir.details.Details`; only reports read it
    delivered: dict[str, Codes] = field(default_factory=dict)  # where an output goes once a local caller uses it

    def __repr__(self) -> str:
        return (
            f"Plan({self.model} on {self.mesh_shape}, step_time={self.step_time:.3g}, peak_memory={self.peak_memory})"
        )

    def __str__(self) -> str:
        from autoparallel.report.summary import summarise

        return summarise(self)

    def explain(self, name: str) -> str:
        """Why the modules or parameters that match a glob have their layout, and what the next best would cost."""
        from autoparallel.report.explain import explain

        return explain(self, name)

    def digest(self) -> str:
        """Equal for plans that lower to the same program."""
        decisions = (self.graph_digest, self.choices, self.recomputed, self.prefetch, self.bucket_nbytes)
        return hashlib.sha256(repr(decisions).encode()).hexdigest()[:12]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. An existing file is replaced only once the new one is whole."""
        from autoparallel.ir.plan_file import save_plan

        save_plan(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        from autoparallel.ir.plan_file import load_plan

        return load_plan(path)
