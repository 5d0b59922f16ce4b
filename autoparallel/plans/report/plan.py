"""The plan that users hold: its data, and the ways to read and store it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from autoparallel.plans.data import PlanData
from autoparallel.plans.plan_file import load_plan, save_plan
from autoparallel.plans.report.explain import explain
from autoparallel.plans.report.summary import summarise


@dataclass(frozen=True, repr=False)
class Plan(PlanData):
    """How one model trains on one mesh. `step_time` and `peak_memory` are predicted."""

    def __str__(self) -> str:
        return summarise(self)

    def explain(self, name: str) -> str:
        """Why the modules or parameters that match a glob have their layout, and what the next best would cost."""
        return explain(self, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. An existing file is replaced only once the new one is whole."""
        save_plan(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        return Plan(**vars(load_plan(path)))
