"""Measure a module's training step, and compare it with the plan's prediction."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from autoparallel.plans.report.phrases import ratio
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.module import plan_of, runner_of
from autoparallel.runtime.regions.model import in_place_of
from autoparallel.units import format_nbytes, format_seconds


@dataclass
class Measurement:
    """This rank's step time in seconds and peak memory in bytes, which are set when `measure`'s block ends.

    `peak_memory` stays None on the CPU, whose allocator records no peak.
    """

    plan: Plan
    step_time: float | None = None
    peak_memory: int | None = None

    def __str__(self) -> str:
        figures = (
            ("Step", self.step_time, self.plan.step_time, format_seconds),
            ("Peak", self.peak_memory, self.plan.peak_memory, format_nbytes),
        )
        return "\n".join(
            f"{name}: predicted {show(planned)}, "
            + ("not measured" if real is None else f"measured {show(real)} ({ratio(real - planned, planned):+.0%})")
            for name, real, planned, show in figures
        )


@contextlib.contextmanager
def measure(module: nn.Module) -> Iterator[Measurement]:
    """Measure the time and the peak memory of the forward and backward that run in a `with` block.

    It waits for the device at both ends, and resets the allocator's peak. Measure after a step or two, since the first
    ones lower and compile.

    Args:
        module: What `parallelize`, `auto_parallel` or `apply_placement` returned.

    Returns:
        A context manager that yields a `Measurement`. After the block, its `step_time` (seconds) and `peak_memory`
        (bytes, or None on a CPU) are this rank's, and printing it shows them beside the plan's predictions.

    Raises:
        TypeError: If `module` is not a parallel module.

    Example:
        >>> with autoparallel.measure(module) as found:
        ...     module(**batch).loss.backward()
        >>> print(found)
    """
    found, device = Measurement(plan_of(module)), (in_place_of(module) or runner_of(module)).state.device
    accelerator, keeps_peak = torch.get_device_module(device), device.type != "cpu"
    accelerator.synchronize(device)
    if keeps_peak:
        accelerator.reset_peak_memory_stats(device)
    began = time.perf_counter()
    yield found
    accelerator.synchronize(device)
    found.step_time, found.plan = time.perf_counter() - began, plan_of(module)
    found.peak_memory = accelerator.max_memory_allocated(device) if keeps_peak else None
