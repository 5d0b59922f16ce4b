"""The simulator against published training runs, and our plans against their layouts. It needs no GPU.

python benchmarks/published.py [runs] [ours] [scaled] [ideas] [ranking]
"""

from __future__ import annotations

import operator
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from harness import DATA, print_header, print_row, print_table, read, run_parts, spread
from layouts import Job, Layout, our_seconds, step_seconds

from autoparallel import InfeasibleError
from autoparallel.cost.cluster import GIB, PRESETS, Cluster, resolve_cluster
from autoparallel.options import ASYNC_TP, FUSED_KERNELS, RELAYS, REWRITES

Row = dict[str, str]
_A100 = replace(PRESETS["a100"], network_bandwidth=25e9)  # 1,600 Gb/s for a node
CLUSTERS = {
    "h100-80gb": PRESETS["h100"],
    "h100-96gb-hbm2e-500w": resolve_cluster(DATA / "h100-500w.toml"),
    "a100-80gb": _A100,
    "a100-40gb": replace(_A100, memory_nbytes=39 * GIB, memory_bandwidth=1.555e12),
}
# Megatron's "selective" redoes a few light ops, which is nearer to none than to every second matmul.
RECOMPUTE = {"none": "none", "selective": "none", "selective_op": "selective", "full": "full"}
# These run torch's own ops around attention. The others have kernels that fuse what a compiler would.
_PLAIN_TORCH = ("torchtitan", "llm-foundry")
_EVEN_ROUTING = ("forced balance", "padded to capacity 1.0")
ABLATED = ("tt-8b-128-eager", "tt-a100-l2-70b-full", "tt-70b-256-tp", "dgxc-8b-8")


def reason_to_leave_out(row: Row) -> str | None:
    reasons = {
        "its attention is not fused": "no flash attention" in row["note"],
        "its layout is incomplete": not (row["micro_batch"] and row["recompute"]),
        "it gives TFLOP/s alone, by a formula that is not stated": not row["tokens_per_s_per_gpu"],
        "the stock model's attention, which has sinks, is not fused": row["model"].startswith("gpt-oss"),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def priced_rows() -> list[Row]:
    return [row for row in read("published-runs.csv") if not reason_to_leave_out(row)]


def measured_seconds(row: Row) -> float:
    return int(row["global_batch"]) * int(row["seq"]) / (int(row["gpus"]) * float(row["tokens_per_s_per_gpu"]))


def published(row: Row) -> tuple[Job, Layout, Cluster]:
    names = "dp_replicate", "dp_shard", "tp", "pp", "cp", "ep", "global_batch", "micro_batch"
    replicas, shards, tensor, stages, context, experts, batch, rows = (int(row[name]) for name in names)
    data = replicas * shards
    # Experts reuse the fastest ranks, unless those split each expert.
    expert = experts if "TP also splits experts" in row["note"] else max(1, experts // tensor)
    rest = "fsdp" if shards > 1 else "data", data // expert
    axes = ("pipeline", stages), rest, ("expert", expert), ("context", context), ("tensor", tensor)
    overlaps = "async TP" in row["note"] or "; TP overlap" in row["note"]
    has_kernels = row["framework"] not in _PLAIN_TORCH
    rewrites = [ASYNC_TP] * overlaps + [FUSED_KERNELS] * has_kernels + [RELAYS] * ("DeepEP" in row["note"])
    layout = Layout(
        axes,
        batch // (data * rows),
        int(row["virtual_stages"]),
        RECOMPUTE[row["recompute"]],
        row["compiled"] != "false" or has_kernels,
        tuple(idea for idea in REWRITES if idea not in rewrites),
        any(words in row["note"] for words in _EVEN_ROUTING),
    )
    return Job(row["model"], int(row["seq"]), batch), layout, CLUSTERS[row["gpu"]]


def _is_mixture(row: Row) -> bool:
    return row["ep"] != "1"


def _in_fit(rows: list[Row]) -> set[str]:
    """`clock_spread` was fitted to the pairs of runs that differ in their number of GPUs, and hardly otherwise."""
    alike = operator.itemgetter("model", "gpu", "seq", "micro_batch", "tp", "ep", "compiled", "framework")
    sizes = Counter(key for key, _ in {(alike(row), row["gpus"]) for row in rows})
    return {row["id"] for row in rows if sizes[alike(row)] > 1}


def runs() -> None:
    rows, errors = priced_rows(), defaultdict[str, list[float]](list)
    fitted = _in_fit(rows)
    print_header("run", "predicted s", "measured s", "error")
    for row in rows:
        predicted, measured = step_seconds(*published(row)), measured_seconds(row)
        print_row(row["id"], f"{predicted:.2f}", f"{measured:.2f}", f"{predicted / measured - 1:+.1%}")
        kind = "mixtures of experts" if _is_mixture(row) else "dense"
        for group in ("all", "in the fit" if row["id"] in fitted else "out of the fit", kind, row["framework"]):
            errors[group].append(predicted / measured - 1)
    print_header("runs", "count", "median error", "worst error", "from", "to")
    for group, own in errors.items():
        print_row(group, len(own), *spread(own), f"{min(own):+.0%}", f"{max(own):+.0%}")
    reasons = ((row["id"], reason_to_leave_out(row)) for row in read("published-runs.csv"))
    print_table("left out, because", (each for each in reasons if each[1]))


def ours() -> None:
    """Both sides are predicted, and ours is priced as compiled where the run is."""
    _compare(priced_rows(), 8)


def scaled() -> None:
    """We get 9/8 of each dense run's GPUs and batch, so the same time is the same rate on each GPU."""
    _compare([row for row in priced_rows() if not _is_mixture(row)], 9)


def _compare(rows: Iterable[Row], eighths: int) -> None:
    gains = defaultdict[str, list[float]](list)
    print_header("run", "its layout s", "ours s", "times as fast")
    for row in rows:
        job, layout, cluster = published(row)
        theirs, job = step_seconds(job, layout, cluster), replace(job, batch=job.batch * eighths // 8)
        try:
            own = our_seconds(job, layout.devices * eighths // 8, cluster, layout.is_fused, (), layout.is_balanced)
        except InfeasibleError:
            print_row(row["id"], f"{theirs:.2f}", "does not fit", "")
            continue
        print_row(row["id"], f"{theirs:.2f}", f"{own:.2f}", f"{theirs / own:.2f}")
        for group in ("all", "mixtures of experts" if _is_mixture(row) else "dense"):
            gains[group].append(theirs / own)
    print_header("runs", "count", "geometric mean", "least", "most")
    for group, found in gains.items():
        mean = statistics.geometric_mean(found)
        print_row(group, len(found), f"{mean:.3f}", f"{min(found):.2f}", f"{max(found):.2f}")


def ideas() -> None:
    """How many times as fast as the published layout, as each idea joins the search."""
    print_header("run", "the search alone", *REWRITES)
    for row in (row for row in priced_rows() if row["id"] in ABLATED):
        job, layout, cluster = published(row)
        theirs = step_seconds(job, layout, cluster)
        own = (
            our_seconds(job, layout.devices, cluster, layout.is_fused, REWRITES[at:]) for at in range(len(REWRITES) + 1)
        )
        print_row(row["id"], *(f"{theirs / seconds:.2f}" for seconds in own))


def _ultrascale_seconds(rows: Iterable[Row]) -> list[float]:
    """ZeRO's first stage is priced as its absence is."""
    cluster, found = resolve_cluster(DATA / "ultrascale.toml"), []
    for row in rows:
        axes = ("pipeline", int(row["pp"])), ("data", int(row["dp"])), ("tensor", int(row["tp"]))
        job = Job(row["model"], int(row["seq"]), int(row["global_batch"]))
        found.append(step_seconds(job, Layout(axes, int(row["grad_accum"])), cluster))
    return found


def ranking() -> None:
    groups = defaultdict[tuple[str, int], list[Row]](list)
    for row in read("ultrascale.csv"):
        groups[row["model"], int(row["gpus"])].append(row)
    print_header("model", "GPUs", "layouts", "our first over the best", "rank correlation", "over 3 times as slow")
    for group, rows in groups.items():
        predicted, measured = _ultrascale_seconds(rows), list(map(measured_seconds, rows))
        # Of layouts that are priced alike, the slowest counts.
        first = max(real for own, real in zip(predicted, measured, strict=True) if own == min(predicted))
        ranks = [[sum((other < x) + (other <= x) for other in own) for x in own] for own in (predicted, measured)]
        outliers = sum(real > 3 * own for own, real in zip(predicted, measured, strict=True))
        print_row(*group, len(rows), f"{min(measured) / first:.0%}", f"{statistics.correlation(*ranks):.2f}", outliers)


if __name__ == "__main__":
    run_parts(__doc__, runs, ours, scaled, ideas, ranking)
