"""Predictions for jobs that fit only by offloading, and the cost model against published costs of offloading.

It needs no GPU. docs/cost-model.md says what is assumed for each published run.

python benchmarks/offload.py [jobs] [published]
"""

from __future__ import annotations

import functools
import math
import re
import time
from dataclasses import replace

import torch
import transformers
from harness import print_header, print_row, read, run_parts
from layouts import Job, settings_for
from llama import BF16, llama, tokens
from planning import SPEED_CASES, Case, deep, export_seconds, isolated

import autoparallel
from autoparallel import driver
from autoparallel.cost.cluster import PRESETS, Cluster
from autoparallel.options import REWRITES
from autoparallel.schedule.placed import Placed
from autoparallel.search.matching import planned_views, read_plan
from autoparallel.search.on_host import ACTIVATIONS, STATE, all_on_host
from autoparallel.search.planner import Planner
from autoparallel.search.settings import Constraints
from autoparallel.search.simulation import Prediction, total_time
from autoparallel.units import format_nbytes

H100 = replace(PRESETS["h100"], host_memory_nbytes=256 * 10**9)
JOBS = {
    "Llama-3-70B, 8 H100s, 128 x 4,096": Case(functools.partial(llama, "70B"), 8, 128, 4096, cluster=H100),
    "Llama-3-8B, one H100, 32 x 2,048": Case(deep(32), 1, 32, 2048, cluster=H100),
}
_NO_BUDGET = Constraints(budget_nbytes=1 << 50)

# The rows do not give these models' sizes.
_COMMON = {"num_key_value_heads": 8, "head_dim": 128, "use_cache": False, "max_position_embeddings": 1 << 15}
_SIZES = ("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
MODELS = {"llama3.2-3b": ("llama", 28, 3072, 8192, 24, 128256), "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 151936)}
# Each run with the one that it is compared with, and what it recomputes. Those all recompute fully.
ACTIVATION_RUNS = {
    "tune-3b-actoff": ("tune-3b-optbwd", "full"),
    "axo-8b-16k-hs": ("axo-8b-16k-gc", "full"),
    "axo-8b-8k-hs": ("axo-8b-8k-gc", "full"),
    "axo-8b-8k-all": ("axo-8b-8k-gc", "none"),
}
UPDATE_BASELINE = "mb-qwen30b-16-off0"


def with_all_on_host(planner: Planner, placed: Placed, *kinds: str) -> Prediction:
    nodes = all_on_host(planner.workload, replace(planner.settings, on_host=kinds), placed.recomputed)
    return planner.simulate(replace(placed, offloaded=nodes))


def host_update_seconds(numel: float, cluster: Cluster, overlaps: bool = False) -> float:
    """Other trainers send the fp32 gradients to the host, update there, and send the fp32 parameters back."""
    update, copy = numel / cluster.host_update_rate, 4 * numel / cluster.host_bandwidth
    return max(update, copy) if overlaps else update + 2 * copy


def timed_job(case: Case) -> tuple[float, autoparallel.Plan]:
    model, inputs, began = case.model(), tokens(case.batch, case.sequence), time.process_time()
    options = {"microbatches": "auto", "outputs": ("loss",), "time_limit": 300}
    plan = autoparallel.plan(model, inputs, case.mesh, case.cluster, BF16, **options)
    return time.process_time() - began, plan


def offloading_everything(case: Case, plan: autoparallel.Plan) -> Prediction:
    """The plan's own layout and microbatches, with all state and all activations on the host, and none recomputed."""
    settings = settings_for(case.cluster, keeps_outputs=True)
    workload = driver.capture_to_plan(case.model(), (), tokens(case.batch, case.sequence).kwargs, settings)
    planner = planned_views(plan, workload, settings)[0].planner(settings, _NO_BUDGET)
    placed = read_plan(plan, workload, settings)
    regathered = placed.recomputed & placed.graph.weights.keys()
    return with_all_on_host(planner, replace(placed, recomputed=regathered), STATE, ACTIVATIONS)


def jobs() -> None:
    """The last two columns are the times of offloading everything over ours, with its update on the GPU or the host."""
    unit = min(isolated(export_seconds, SPEED_CASES["Llama-3-8B"]) for _ in range(2))
    columns = "job", "units", "microbatches", "on the host, for each GPU", "step s", "update s", "utilisation"
    print_header(*columns, "everything offloaded", "and updated by the host")
    for name, case in JOBS.items():
        seconds, plan = isolated(timed_job, case)
        kinds = plan.offload.host_nbytes.items() if plan.offload else ()
        everything = offloading_everything(case, plan)
        numel = sum(math.prod(each.shape) for each in plan.parameters.values()) / case.mesh
        others = total_time(everything), everything.step_time + host_update_seconds(numel, case.cluster)
        print_row(
            name,
            f"{seconds / unit:.1f}",
            plan.microbatches,
            ", ".join(f"{kind} {format_nbytes(nbytes)}" for kind, nbytes in kinds),
            f"{plan.step_time:.3g}",
            f"{plan.optimizer_time:.3g}",
            f"{plan.details['utilisation'] * plan.step_time / plan.total_time:.1%}",
            *(f"{each / plan.total_time:.2f}" for each in others),
        )


def activation_ratio(row: dict[str, str], recompute: str) -> float:
    """The time with all that is saved on the host, over that of full recomputation. Both are in bf16, on an A100."""
    config = transformers.AutoConfig.for_model(**dict(zip(_SIZES, MODELS[row["model"]], strict=True)), **_COMMON)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().train()
    settings = settings_for(PRESETS["a100"], without=REWRITES, compile=row["compiled"] == "true")
    workload = driver.capture_to_plan(
        model, (), tokens(int(row["global_batch"] or 1), int(row["seq"])).kwargs, settings
    )
    plain, own = (Planner(workload, (1,), replace(settings, recompute=x), _NO_BUDGET) for x in ("full", recompute))
    return total_time(with_all_on_host(own, own.best().placed, ACTIVATIONS)) / plain.best().seconds


def _step_seconds(row: dict[str, str]) -> float:
    return float(re.findall(r"step (\d+) ms", row["note"])[0]) / 1000


def published() -> None:
    rows = {row["id"]: row for row in read("offload-runs.csv")}
    print_header("run", "over", "predicted ratio", "measured ratio", "error")

    def show(name: str, baseline: str, predicted: float, measured: float) -> None:
        print_row(name, baseline, f"{predicted:.2f}", f"{measured:.2f}", f"{predicted / measured - 1:+.0%}")

    for name, (baseline, recompute) in ACTIVATION_RUNS.items():
        theirs, own = (float(rows[each]["tokens_per_s_per_gpu"]) for each in (baseline, name))
        show(name, baseline, activation_ratio(rows[name], recompute), theirs / own)
    base = rows[UPDATE_BASELINE]
    numel = sum(each.numel() for each in Job(base["model"], 1, 1).build().parameters()) / int(base["gpus"])
    for name, row in rows.items():
        if share := re.match(r"optimizer_offload_(\d+)pct", row["feature"]):
            added = host_update_seconds(numel * int(share[1]) / 100, PRESETS["h100"], "overlap" in row["feature"])
            show(name, UPDATE_BASELINE, 1 + added / _step_seconds(base), _step_seconds(row) / _step_seconds(base))


if __name__ == "__main__":
    run_parts(__doc__, jobs, published)
