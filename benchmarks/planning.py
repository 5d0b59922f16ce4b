"""How long planning takes, and how good its plans are, for stock Llama 3 with its loss on H100s.

Unless a case says otherwise: sequence 8,192, two sequences per GPU, bf16 compute, fp32 parameters with Adam. Times are
CPU seconds, in units of the faster of two `torch.export.export(strict=False)` calls on Llama-3-8B in the same run.

python benchmarks/planning.py [speed] [unreduced] [quality] [masks] [looped] [split]
"""

from __future__ import annotations

import functools
import math
import multiprocessing
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import chosen_parts, print_header, print_row
from llama import BF16, SEQUENCE, llama, tokens
from torch.distributed.device_mesh import init_device_mesh
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

import autoparallel
from autoparallel import driver
from autoparallel.cost.cluster import resolve_cluster
from autoparallel.search.planner import Planner
from autoparallel.search.request import precision
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.solver.ilp import solve_ilp
from autoparallel.search.solver.problem import at_level
from autoparallel.search.solver.search import Search
from autoparallel.search.workload import Workload
from compat.distributed.groups import init_fake_group

SETTINGS = Settings(resolve_cluster("h100"), **precision(BF16))
QUALITY_CASES = [("8B", 8), ("8B", 64), ("70B", 256)]
TOY = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "num_attention_heads": 8}


class Case(NamedTuple):
    model: Callable[[], Any]
    mesh: Any  # a shape, or a count of devices whose shape is searched
    batch: int
    sequence: int = SEQUENCE
    parameter_share: tuple[float | None, float | None] | None = None
    cluster: Any = "h100"
    roles: tuple[str, ...] | None = None
    compile: bool = False


def deep(layers: int, **changes: Any) -> Callable[[], Any]:
    return functools.partial(llama, "8B", num_hidden_layers=layers, **changes)


def deepseek() -> Any:
    with torch.device("meta"):
        return DeepseekV3ForCausalLM(DeepseekV3Config(use_cache=False)).train()


def qwen() -> Any:
    with torch.device("meta"):
        return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, use_cache=False)).train()


SPEED_CASES = {
    "Llama-3-8B": Case(deep(32), (8, 8), 128),
    "Llama-3-8B, 128 layers": Case(deep(128), (16, 8), 256),
    "the same at 1M tokens": Case(deep(128), (16, 8), 16, 1 << 20),
    "1,000 layers, the mesh searched": Case(deep(1000), 1024, 1024, 4096),
    "Llama-3-8B, four axes": Case(deep(32), (2, 2, 2, 8), 128),
    "Llama-3-70B": Case(functools.partial(llama, "70B"), (32, 8), 512),
    "DeepSeek-V3 671B": Case(deepseek, (256, 8), 2048, 4096),
    "two layers, a parameter budget": Case(deep(2, **TOY), (2, 2), 8, 32, (0.3, 0.5)),
}
_405B = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
ETHERNET = replace(resolve_cluster("h100"), network_bandwidth=25e9 / 8 / 8)  # 25 Gb/s for a node of eight
LOOPED_CASES = {
    "70B, 64 A100s, 512 x 8,192": Case(functools.partial(llama, "70B"), (64,), 512, cluster="a100"),
    "405B, 16,384 H100s, 2,048 x 8,192": Case(deep(126, **_405B), (16384,), 2048),
    "8B, 4 nodes on 25 Gb/s, 256 x 4,096": Case(deep(32), (32,), 256, 4096, cluster=ETHERNET),
    "the same as HSDP": Case(deep(32), (4, 8), 256, 4096, cluster=ETHERNET, roles=("data", "fsdp")),
}

SPLIT_CASES = {
    "8B, one sample of 1M tokens, 64 H100s": Case(deep(32), (64,), 1, 1 << 20),
    "Qwen3-30B-A3B, 128 x 4,096, 64 H100s": Case(qwen, (64,), 128, 4096),
    "DeepSeek-V3, 512 x 4,096, 256 H100s, compiled": Case(deepseek, (256,), 512, 4096, compile=True),
    "the same with 2,048 x 4,096": Case(deepseek, (256,), 2048, 4096, compile=True),
}


def isolated(function: Callable[[Case], Any], case: Case) -> Any:
    """In a process of its own, with its own caches and peak memory. A one-layer run first pays for lazy imports."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(function, (Case(deep(1), (1,), 2),))
        return pool.apply(function, (case,))


def export_seconds(case: Case) -> float:
    model, inputs = case.model(), tokens(case.batch)
    began = time.process_time()
    torch.export.export(model, (), dict(inputs.kwargs), strict=False)
    return time.process_time() - began


def timed_plan(case: Case) -> tuple[float, str, float]:
    model, inputs = case.model(), tokens(case.batch, case.sequence)
    if case.parameter_share:
        init_fake_group(math.prod(case.mesh))
    began = time.process_time()
    if case.parameter_share:
        with autoparallel.AutoParallel(model, lambda: inputs, init_device_mesh("cpu", case.mesh), BF16) as autop:
            autop.add_parameter_memory_constraint(*case.parameter_share)
            plan = autop.optimize_placement()
    else:
        budget = "1000TiB" if case.sequence > SEQUENCE else None  # no GPU holds such a sequence whole
        plan = autoparallel.plan(model, inputs, case.mesh, "h100", BF16, budget)
    seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return seconds, f"{plan.step_time:.4g} | {plan.gap:.2%}", peak


def speed() -> None:
    unit = min(isolated(export_seconds, SPEED_CASES["Llama-3-8B"]) for _ in range(2))
    print(f"The unit is {unit:.1f} s.")
    print_header("model", "mesh", "plan s", "units", "predicted step s", "gap", "peak GB")
    for name, case in SPEED_CASES.items():
        seconds, figures, peak = isolated(timed_plan, case)
        print_row(name, case.mesh, f"{seconds:.1f}", f"{seconds / unit:.2f}", figures, f"{peak:.1f}")


def capture(size: str, devices: int) -> Workload:
    return driver.capture(llama(size), (), tokens(2 * devices).kwargs, SETTINGS)


def unreduced() -> None:
    """The same problem, memory rows included, at the amount of recomputation that the planner chose."""
    planner = Planner(capture("8B", 64), (8, 8), SETTINGS, Constraints())
    level = planner.problem.levels[planner.best().solution.level]
    problem, limits = planner.problem.at(level), planner.limits(planner.budget - planner.unmodelled)
    began = time.process_time()
    reduced = Search(problem, 0.0, math.inf).solve(limits)
    middle = time.process_time()
    field = problem.field(0, np.zeros(len(limits)))
    plain = solve_ilp(field, 3600, {u: at_level(rows, 0) for u, rows in enumerate(problem.usage)}, limits)
    assert reduced and plain.candidates
    print_header("(8, 8)", "solve s", "optimum, s per step")
    print_row("reduced", f"{middle - began:.1f}", f"{reduced.cost:.6f}")
    name = f"unreduced, {field.pair_count:,} pair variables"
    print_row(name, f"{time.process_time() - middle:.1f}", f"{field.value(plain.candidates):.6f}")


def quality() -> None:
    styles = ("FSDP", "HSDP", "FSDP with tensor parallelism")
    print_header("model", "mesh", "ours, s", "recompute", *styles)
    for size, devices in QUALITY_CASES:
        workload = capture(size, devices)
        mesh = (devices // 8, 8) if devices > 8 else (2, 4)
        ours = Planner(workload, mesh, SETTINGS, Constraints()).best().simulation.step_time
        for mode in ("none", "selective", "full"):
            planner = Planner(workload, mesh, replace(SETTINGS, recompute=mode), Constraints())
            found = [planner.in_style(style) for style in styles]
            cells = [f"{each.simulation.step_time / ours:.3f}" if each else "does not fit" for each in found]
            print_row(size, mesh, f"{ours:.3f}", mode, *cells)


def masks() -> None:
    """32k tokens for each of 64 GPUs, as one row or as eight, over the same job with no mask."""
    print_header("row", "mask", "predicted step s", "ratio", "predicted peak GiB", "ratio")
    for length in (1 << 15, 1 << 12):
        model, unmasked, plain = llama("8B"), tokens((64 << 15) // length, length).kwargs, None
        for extra in ((), ("attention_mask",), ("position_ids",)):
            inputs = autoparallel.ForwardInputs((), {**unmasked, **{x: unmasked["labels"].clone() for x in extra}})
            plan = autoparallel.plan(model, inputs, (8, 8), "h100", BF16)
            plain = plain or plan
            times = f"{plan.step_time:.3f}", f"{plan.step_time / plain.step_time:.3f}"
            peaks = f"{plan.peak_memory / 2**30:.1f}", f"{plan.peak_memory / plain.peak_memory:.3f}"
            print_row(length, extra[0] if extra else "none", *times, *peaks)


def timed_loops(case: Case) -> tuple[float, autoparallel.Plan]:
    model, inputs, began = case.model(), tokens(case.batch, case.sequence), time.process_time()
    shape = case.mesh if case.roles else math.prod(case.mesh)
    options = {"microbatches": "auto", "roles": case.roles, "outputs": ("loss",), "time_limit": 300}
    plan = autoparallel.plan(model, inputs, shape, case.cluster, BF16, compile=case.compile, **options)
    return time.process_time() - began, plan


def whole_jobs(cases: dict[str, Case]) -> None:
    """With `microbatches="auto"` and `outputs=("loss",)`. The mesh's shape is searched unless roles are given."""
    unit = min(isolated(export_seconds, SPEED_CASES["Llama-3-8B"]) for _ in range(2))
    print_header("job", "units", "mesh", "roles", "microbatches", "predicted step s", "utilisation", "tokens/s/GPU")
    for name, case in cases.items():
        seconds, plan = isolated(timed_loops, case)
        found = plan.mesh_shape, ", ".join(plan.roles), plan.microbatches, f"{plan.step_time:.3g}"
        rate = case.batch * case.sequence / (plan.step_time * math.prod(case.mesh))
        print_row(name, f"{seconds / unit:.1f}", *found, f"{plan.details['utilisation']:.1%}", f"{rate:,.0f}")


def looped() -> None:
    whole_jobs(LOOPED_CASES)


def split() -> None:
    """Long sequences and mixtures of experts."""
    whole_jobs(SPLIT_CASES)


def main() -> None:
    torch.set_num_threads(1)
    for part in chosen_parts(__doc__, speed, unreduced, quality, masks, looped, split):
        part()


if __name__ == "__main__":
    main()
