"""How long planning takes, and how good its plans are, for stock Llama 3 with its loss on H100s.

Sequence 8,192, two sequences per GPU, bf16 compute, fp32 parameters with Adam. Times are CPU seconds, in units of
one `torch.export.export(strict=False)` of the same model in the same run.

python benchmarks/planning.py [speed] [unreduced] [quality]
"""

from __future__ import annotations

import math
import multiprocessing
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from harness import chosen_parts, print_header, print_row
from llama import BF16, llama, tokens

import autoparallel
from autoparallel.cost.cluster import resolve_cluster
from autoparallel.planner.planner import Planner
from autoparallel.planner.request import precision
from autoparallel.planner.settings import Constraints, Settings
from autoparallel.planner.workload import Workload
from autoparallel.solve.ilp import solve_ilp
from autoparallel.solve.problem import at_rung
from autoparallel.solve.search import Search

SETTINGS = Settings(resolve_cluster("h100"), **precision(BF16))
SPEED_CASES = [("8B", 32, (64,)), ("8B", 32, (8, 8)), ("8B", 32, (4, 2, 8)), ("70B", 80, (32, 8))]
SPEED_CASES += [("8B", 4, (8, 8)), ("8B", 40, (8, 8))]
QUALITY_CASES = [("8B", 8), ("8B", 64), ("70B", 256)]


def isolated(function: Callable[..., Any], size: str, layers: int, last: Any) -> Any:
    """In a process of its own, with its own caches and peak memory. A one-layer run first pays for lazy imports."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(function, (size, 1, (1,) if isinstance(last, tuple) else 2))
        return pool.apply(function, (size, layers, last))


def export_seconds(size: str, layers: int, batch: int) -> float:
    model, inputs = llama(size, num_hidden_layers=layers), tokens(batch)
    began = time.process_time()
    torch.export.export(model, (), dict(inputs.kwargs), strict=False)
    return time.process_time() - began


def timed_plan(size: str, layers: int, mesh: tuple[int, ...]) -> tuple[float, float, float]:
    model, inputs = llama(size, num_hidden_layers=layers), tokens(2 * math.prod(mesh))
    began = time.process_time()
    plan = autoparallel.plan(model, inputs, mesh, "h100", BF16)
    return time.process_time() - began, plan.gap, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def speed() -> None:
    units: dict[tuple[str, int], float] = {}
    print_header("model", "layers", "mesh", "export s", "plan s", "units", "gap", "peak GB")
    for size, layers, mesh in SPEED_CASES:
        if (size, layers) not in units:
            units[size, layers] = isolated(export_seconds, size, layers, 2 * math.prod(mesh))
        unit, (seconds, gap, peak) = units[size, layers], isolated(timed_plan, size, layers, mesh)
        figures = (f"{figure:.1f}" for figure in (unit, seconds, seconds / unit))
        print_row(size, layers, mesh, *figures, f"{gap:.2%}", f"{peak:.1f}")


def capture(size: str, devices: int) -> Workload:
    return Workload.capture(llama(size), (), tokens(2 * devices).kwargs, SETTINGS)


def unreduced() -> None:
    """The same problem, memory rows included, at the amount of recomputation that the planner chose."""
    planner = Planner(capture("8B", 64), (8, 8), SETTINGS, Constraints())
    rung = planner.problem.rungs[planner.best().solution.rung]
    problem, limits = planner.problem.at(rung), planner.limits(planner.budget - planner.unmodelled)
    began = time.process_time()
    reduced = Search(problem, 0.0, math.inf).solve(limits)
    middle = time.process_time()
    field = problem.field(0, np.zeros(len(limits)))
    plain = solve_ilp(field, 3600, {u: at_rung(rows, 0) for u, rows in enumerate(problem.usage)}, limits)
    assert reduced and plain.labels
    print_header("(8, 8)", "solve s", "optimum, s per step")
    print_row("reduced", f"{middle - began:.1f}", f"{reduced.cost:.6f}")
    name = f"unreduced, {field.pair_count:,} pair variables"
    print_row(name, f"{time.process_time() - middle:.1f}", f"{field.value(plain.labels):.6f}")


def quality() -> None:
    styles = ("FSDP", "HSDP", "FSDP with tensor parallelism")
    print_header("model", "mesh", "ours, s", "recompute", *styles)
    for size, devices in QUALITY_CASES:
        workload = capture(size, devices)
        mesh = (devices // 8, 8) if devices > 8 else (2, 4)
        ours = Planner(workload, mesh, SETTINGS, Constraints()).best().simulation.step_time
        for mode in ("none", "selective", "full"):
            planner = Planner(workload, mesh, replace(SETTINGS, recompute=mode), Constraints())
            planner.restart()
            found = [planner.in_style(style) for style in styles]
            cells = [f"{each.simulation.step_time / ours:.3f}" if each else "does not fit" for each in found]
            print_row(size, mesh, f"{ours:.3f}", mode, *cells)


def main() -> None:
    torch.set_num_threads(1)
    for part in chosen_parts(__doc__, speed, unreduced, quality):
        part()


if __name__ == "__main__":
    main()
