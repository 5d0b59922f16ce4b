"""The plan that users hold: its data, and the ways to read and store it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from autoparallel.plans.data import PlanData
from autoparallel.plans.plan_file import load_plan, save_plan
from autoparallel.plans.report.explain import explain
from autoparallel.plans.report.summary import summarise


@dataclass(frozen=True, repr=False)
class Plan(PlanData):
    """How one model trains on one mesh: the layout of each tensor and op, and the predicted time and memory.

    A plan is frozen, plain data, and can be read without its model. `autoparallel.plan` makes one, and `plan_of`
    returns that of a parallel module. `print(plan)` shows a summary. Every time and amount of memory is a prediction.

    Attributes:
        model (str): The name of the model's class.
        cluster (str): The name of the cluster that the plan is priced for.
        mesh_shape (tuple[int, ...]): The size of each mesh axis.
        axis_names (tuple[str, ...]): The name of each mesh axis.
        roles (tuple[str, ...]): The word that best describes the parallelism on each mesh axis.
        step_time (float): The seconds of forward and backward, without the optimizer's update or data loading.
        optimizer_time (float): The seconds of the optimizer's update. The search minimises its sum with `step_time`.
        peak_memory (int): The most bytes that one device holds during the step or the optimizer's update.
        memory_budget (int): The bytes that one device may hold.
        gap (float): The proven distance from the optimum of the solver's costs, as a fraction.
        parameters (dict[str, TensorPlan]): Each parameter's global `shape`, `dtype` and `placements`, by name. There
            is one placement per mesh axis: `"S0"` for `Shard(0)`, `"R"` for `Replicate()`, `"P"` for `Partial()`.
            On a pipeline's axis, `"S0@2"` says that stage 2 holds the parameter.
        inputs (dict[str, TensorPlan]): The shape, dtype and placements of each input, by name.
        outputs (dict[str, TensorPlan]): The shape, dtype and placements of each output, by name.
        microbatches (int): The number of microbatches in one step.
        float8 (tuple[tuple[int, ...], ...]): The shapes of the weights whose layers `float8=True` runs in float8.
        regions (dict[str, PlanData]): The plan of each region by module path, if the model is not planned as a whole.
        python (dict[str, str]): For each module that was tried and runs as Python, the reason, by module path.
        advice (str): What the report suggests, if anything.

    Example:
        >>> plan = autoparallel.plan(model, sample_inputs, mesh_shape=(8,), cluster="h100")
        >>> print(plan)
        >>> plan.peak_memory <= plan.memory_budget
        True
    """

    def __str__(self) -> str:
        return summarise(self)

    def explain(self, name: str) -> str:
        """Explain why some modules have their layouts, and what the next best layouts would cost.

        Args:
            name: The name of a module or a parameter, or a glob. The leading parts of a path may be left out.

        Returns:
            A text with the costs, the layouts and the next best layouts of each module that matches.

        Raises:
            ValueError: If nothing matches `name`, or the plan's details are missing or damaged.

        Example:
            >>> print(plan.explain("layers.*.mlp"))
        """
        return explain(self, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to a JSON file. An existing file is replaced only once the new one is complete.

        Args:
            path: The file to write.

        Raises:
            OSError: If the file cannot be written.

        Example:
            >>> plan.save("plan.json")
        """
        save_plan(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Read a plan from a file that `save` wrote.

        Args:
            path: The JSON file to read.

        Returns:
            A plan equal to the one that was saved.

        Raises:
            ValueError: If the file is not a plan, is damaged, or has a newer format than this release reads.
            OSError: If the file cannot be read.

        Example:
            >>> plan = autoparallel.Plan.load("plan.json")
        """
        return _as_plan(load_plan(path))


def _as_plan(data: PlanData) -> Plan:
    fields: dict[str, Any] = vars(data) | {"regions": {path: _as_plan(each) for path, each in data.regions.items()}}
    return Plan(**fields)
