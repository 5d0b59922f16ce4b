"""Compare the plans of one job on several numbers of devices."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autoparallel.plans.data import PlanData
from autoparallel.plans.plan_file import plan_json
from autoparallel.plans.report import phrases
from autoparallel.plans.report.reading import details_of
from autoparallel.plans.report.text import columns, printable
from autoparallel.units import format_count, format_nbytes, format_seconds


class Size(NamedTuple):
    """A number of devices with its plan, or with the reason why it has none."""

    gpus: int
    plan: PlanData | None
    reason: str = ""
    smallest_nbytes: float = math.inf  # the least budget that would have had a plan

    @property
    def rate(self) -> float:
        """The predicted tokens or samples per second of all devices, with the optimizer's update."""
        return phrases.ratio(details_of(self.plan)["batch_size"], self.plan.total_time) if self.plan else 0.0

    @property
    def refusal(self) -> str:
        """A few words on why there is no plan."""
        if self.smallest_nbytes < math.inf:
            return f"no plan: does not fit, needs {format_nbytes(self.smallest_nbytes)} per device"
        return f"no plan: {self.reason}"


def fastest(sizes: Sequence[Size]) -> PlanData | None:
    return max(sizes, key=lambda size: (size.plan is not None, size.rate)).plan


def ideal_rate(size: Size, sizes: Sequence[Size]) -> float:
    """Return the rate of a size if each of its devices did as much as one of the smallest size that has a plan."""
    return next((first.rate * size.gpus / first.gpus for first in sizes if first.plan), 0.0)


def efficiency(size: Size, sizes: Sequence[Size]) -> float:
    return phrases.ratio(size.rate, ideal_rate(size, sizes))


def sizes_table(sizes: Sequence[Size]) -> str:
    """Return a table with one row for each size. The sizes are in rising order."""
    if (best := fastest(sizes)) is None:
        return printable(columns([("GPUs", ""), *((str(size.gpus), size.refusal) for size in sizes)]))
    details = details_of(best)
    unit = f"{details['batch_unit']}/s"
    rows: list[tuple[str, ...]] = [("GPUs", "step", unit, "per GPU", "scaling", "utilisation", "peak memory", "mesh")]
    for size in sizes:
        if (plan := size.plan) is None:
            rows.append((str(size.gpus), size.refusal))
            continue
        speed = format_seconds(plan.total_time), format_count(size.rate), format_count(size.rate / size.gpus)
        shares = f"{efficiency(size, sizes):.0%}", f"{details_of(plan)['utilisation']:.0%}"
        mesh = phrases.mesh(plan) + f", {plan.microbatches} microbatches" * (plan.microbatches > 1)
        rows.append((str(size.gpus), *speed, *shares, format_nbytes(plan.peak_memory), mesh))
    batch = f"{details['batch_size']:,} {details['batch_unit']} a step"
    return printable(
        [
            f"{best.model}, {phrases.parameter_count(best)} parameters, on {best.cluster}, {batch}",
            "",
            *columns(rows),
            "",
            "All figures are predicted, and a step includes the optimizer's update.",
            "Scaling is the rate per GPU over that of the smallest size that has a plan.",
        ]
    )


def sizes_json(sizes: Sequence[Size]) -> str:
    """Return a JSON list with one object for each size. Its `plan` is what a plan's file holds, or null."""

    def entry(size: Size) -> dict[str, Any]:
        plan = size.plan
        return {
            "gpus": size.gpus,
            **{
                name: getattr(plan, name, None) for name in ("step_time", "optimizer_time", "peak_memory", "mesh_shape")
            },
            "throughput": size.rate if plan else None,
            "scaling": efficiency(size, sizes) if plan else None,
            "reason": size.reason or None,
            "smallest_nbytes": int(size.smallest_nbytes) if size.smallest_nbytes < math.inf else None,
            "plan": json.loads(plan_json(plan)) if plan else None,
        }

    return "[\n" + ",\n".join(f" {json.dumps(entry(size))}" for size in sizes) + "\n]"
